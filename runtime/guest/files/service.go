//go:build linux

// Package files works on a workspace's files from inside it, where a symlink
// can lead nowhere but to the workspace's own.
package files

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/layout"
)

const maxSymlinks = 40

// Service implements api.FilesServer. It acts as the workspace's root, and what it creates is the user's.
type Service struct {
	api.UnimplementedFilesServer
	Accounts *proc.Accounts
	Ledger   *calls.Ledger

	mu sync.Mutex
	// busy holds the paths that are being written. Each channel closes when that is done.
	busy    map[string]chan struct{}
	resumes resumes
}

// locate returns the workspace's user and the absolute form of a path.
func (s *Service) locate(path string) (*proc.User, string, error) {
	if strings.Contains(path, "\x00") || len(path) > unix.PathMax {
		return nil, "", fault.New(fault.Invalid, "the path has a NUL byte, or is over %d bytes long", unix.PathMax)
	}
	u, err := s.Accounts.User("")
	if err != nil {
		return nil, "", err
	}
	return u, s.Accounts.Abs(u, path), nil
}

// lock makes writers of one path take turns, so that no edit is lost.
func (s *Service) lock(ctx context.Context, path string) (unlock func(), err error) {
	for {
		s.mu.Lock()
		other := s.busy[path]
		if other == nil {
			break
		}
		s.mu.Unlock()
		select {
		case <-other:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	defer s.mu.Unlock()
	if s.busy == nil {
		s.busy = map[string]chan struct{}{}
	}
	done := make(chan struct{})
	s.busy[path] = done
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.busy, path)
		close(done)
	}, nil
}

// target follows symlinks to the file that writing to path would write, which need not exist.
func target(path string, u *proc.User, createDirs bool) (string, error) {
	for range maxSymlinks {
		dir, name := filepath.Split(strings.TrimRight(path, "/"))
		if createDirs {
			if err := makeDirs(dir, u); err != nil {
				return "", err
			}
		}
		resolved, err := filepath.EvalSymlinks("/" + dir)
		if errors.Is(err, fs.ErrNotExist) {
			return "", fault.New(fault.FileNotFound, "there is no directory %s", filepath.Clean(dir)).Fix("create it first, or set create_dirs (--create-dirs)")
		} else if err != nil {
			return "", &fs.PathError{Op: "resolve", Path: dir, Err: err}
		}
		path = filepath.Join(resolved, name)
		link, err := os.Readlink(path)
		if err != nil {
			return path, nil //nolint:nilerr // Whatever it is, it is not a link.
		}
		if path = link; !filepath.IsAbs(link) {
			path = resolved + "/" + link
		}
	}
	return "", &fs.PathError{Op: "resolve", Path: path, Err: unix.ELOOP}
}

func makeDirs(dir string, u *proc.User) error {
	dir = strings.TrimRight(dir, "/")
	if _, err := os.Stat(dir + "/"); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent, _ := filepath.Split(dir)
	if err := makeDirs(parent, u); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Lchown(dir, u.UID, u.GID), layout.SyncDir(parent))
}

// SyncAll flushes the workspace's whole disk.
func SyncAll() error {
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(root.Fd())))
}

// openRegular opens a file without hanging on a pipe or reading a device without end.
func openRegular(path string) (*os.File, fs.FileInfo, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil {
		err = checkRegular(path, info)
	}
	if err != nil {
		return nil, nil, errors.Join(err, f.Close())
	}
	return f, info, nil
}

func checkRegular(path string, info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return fault.New(fault.Invalid, "%s is a directory", path).Fix("name a file in it")
	case !info.Mode().IsRegular():
		return fault.New(fault.Invalid, "%s is a pipe, a socket or a device", path).Fix("use a command for it")
	}
	return nil
}

// Stat implements api.FilesServer. It follows symlinks.
func (s *Service) Stat(_ context.Context, r *api.StatRequest) (*api.FileInfo, error) {
	_, path, err := s.locate(r.GetPath())
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return filetree.Describe(filepath.Clean(path), info), nil
}

// printable makes a path fit for a protobuf string.
func printable(path string) string { return strings.ToValidUTF8(path, "\uFFFD") }
