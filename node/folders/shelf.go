// Package folders is the projects that a member has approved on their machines.
// A folder is only ever read, and only for the member's own nodes.
package folders

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/emptypb"
	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/directory"
)

// File holds the approvals. They are for one mesh's member.
const File = "folders.json"

// shelf is this machine's folders.
type shelf struct {
	api.UnimplementedShelfServer
	dir *directory.Directory
	mu  sync.Mutex
}

// Register registers the services.
func Register(services grpc.ServiceRegistrar, dir *directory.Directory) {
	s := &shelf{dir: dir}
	api.RegisterShelfServer(services, s)
	api.RegisterFoldersServer(services, service{shelf: s})
}

func (s *shelf) approved() (*api.FolderList, error) {
	list := &api.FolderList{}
	data, err := os.ReadFile(s.dir.Dir.Join(File))
	if errors.Is(err, fs.ErrNotExist) {
		return list, nil
	}
	return list, errors.Join(err, protojson.Unmarshal(data, list))
}

func (s *shelf) change(edit func([]*api.Folder) ([]*api.Folder, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	list, err := s.approved()
	if err == nil {
		list.Items, err = edit(list.GetItems())
	}
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(s.dir.Dir.Join(File), []byte(protojson.Format(list)), 0o600)
}

// open checks the owner of what it has opened, whatever the path has come to lead to since it was approved.
func open(f *api.Folder) (*os.Root, error) {
	root, err := os.OpenRoot(f.GetPath())
	if err != nil {
		return nil, err
	}
	if info, err := root.Stat("."); err != nil || uint32(filetree.Owner(info)) != f.GetOwner() {
		return nil, errors.Join(fault.New(fault.NotAllowed, "%s is not yours", f.GetPath()).Fix("only a folder's owner can approve it"), root.Close())
	}
	return root, nil
}

// projects are the folder, or the directories in it.
func (s *shelf) projects(f *api.Folder) (found []*api.Folder) {
	if !f.GetChildren() {
		return []*api.Folder{{Name: f.GetName(), Path: f.GetPath(), Owner: f.GetOwner(), NodeName: s.dir.Self().GetName()}}
	}
	root, err := open(f)
	if err != nil {
		return nil
	}
	defer root.Close()
	entries, _ := fs.ReadDir(root.FS(), ".")
	for _, e := range entries {
		if e.IsDir() && !strings.HasPrefix(e.Name(), ".") && utf8.ValidString(e.Name()) {
			found = append(found, s.projects(&api.Folder{Name: e.Name(), Path: filepath.Join(f.GetPath(), e.Name()), Owner: f.GetOwner()})...)
		}
	}
	return found
}

func (s *shelf) List(context.Context, *emptypb.Empty) (*api.FolderList, error) {
	approved, err := s.approved()
	list := &api.FolderList{}
	for _, f := range approved.GetItems() {
		list.Items = append(list.Items, s.projects(f)...)
	}
	return list, err
}

func (s *shelf) Read(r *api.FolderRequest, stream grpc.ServerStreamingServer[api.FolderPiece]) error {
	list, err := s.List(stream.Context(), nil)
	i := slices.IndexFunc(list.GetItems(), func(f *api.Folder) bool { return f.GetName() == r.GetName() })
	if i < 0 {
		return errors.Join(err, fault.New(fault.NotFound, "%s has no project %.64q", s.dir.Self().GetName(), r.GetName()))
	}
	f := list.GetItems()[i]
	root, err := open(f)
	if err != nil {
		return err
	}
	defer root.Close()
	project := filetree.Project{Root: root}
	if owner, err := user.LookupId(strconv.Itoa(int(f.GetOwner()))); err == nil {
		project.Ignore = filetree.UserIgnore(owner.HomeDir)
	}
	if statedir.Privileged() && f.GetOwner() != 0 {
		project.Readable = func(info fs.FileInfo) bool {
			return uint32(filetree.Owner(info)) == f.GetOwner() || info.Mode()&0o004 != 0
		}
	}
	skipped, err := project.Send(r.GetPosition(), func(b *api.Batch) error { return stream.Send(&api.FolderPiece{Batch: b}) })
	if err != nil {
		return err
	}
	return stream.Send(&api.FolderPiece{Skipped: skipped})
}
