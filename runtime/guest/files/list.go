//go:build linux

package files

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
)

// maxPage bounds the entries or matches of one reply.
const maxPage = 10000

func pageSize(asked uint32) int {
	if asked == 0 {
		return maxPage
	}
	return int(min(asked, maxPage))
}

func checkGlob(pattern string) error {
	if !doublestar.ValidatePattern(pattern) {
		return fault.New(fault.Invalid, "%.200q is not a valid glob", pattern).Fix(`close each [ and {, or put \ before it`)
	}
	return nil
}

// List implements api.FilesServer.
func (s *Service) List(ctx context.Context, r *api.ListFilesRequest) (*api.FileList, error) {
	_, dir, err := s.locate(r.GetPath())
	if err != nil {
		return nil, err
	}
	pattern := "*"
	// A path that exists is no glob, whatever its characters: app/[id] is a common directory.
	switch info, err := os.Stat(dir); {
	case err == nil && !info.IsDir():
		return &api.FileList{Directory: printable(filepath.Dir(dir)), Items: []*api.FileInfo{filetree.Describe(info.Name(), info)}}, nil
	case err != nil && !strings.ContainsAny(dir, "*?[{"):
		return nil, err
	case err != nil:
		dir, pattern = doublestar.SplitPattern(filepath.Clean(dir))
		if _, err := os.Stat(dir); err != nil {
			return nil, err
		}
	}
	if err := checkGlob(pattern); err != nil {
		return nil, err
	}
	list, skip := &api.FileList{Directory: printable(filepath.Clean(dir))}, r.GetSkip()
	descend := func(rel string) bool {
		return strings.Contains(pattern, "**") || strings.Count(rel, "/") < strings.Count(pattern, "/")
	}
	for rel, entry := range (walker{ctx, filepath.Clean(dir), r.GetIncludeIgnored(), descend}).entries() {
		if !doublestar.MatchUnvalidated(pattern, rel) {
			continue
		}
		if skip > 0 {
			skip--
			continue
		}
		if list.More = len(list.Items) == pageSize(r.GetLimit()); list.More {
			break
		}
		if info, err := entry.Info(); err == nil {
			item := filetree.Describe(rel, info)
			if item.GetType() == api.FileInfo_TYPE_SYMLINK {
				link, _ := os.Readlink(filepath.Join(dir, rel))
				item.LinkTarget = []byte(link)
			}
			list.Items = append(list.Items, item)
		}
	}
	return list, ctx.Err()
}
