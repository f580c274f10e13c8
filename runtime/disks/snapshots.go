//go:build linux

package disks

import (
	"cmp"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

const scratchPrefix = "scratch"

// Scratch returns an id for a disk that is not yet anyone's. Such disks do not outlive the node.
func Scratch() string { return api.NewID(scratchPrefix) }

// IsScratch reports whether an id came from Scratch.
func IsScratch(id string) bool { return strings.HasPrefix(id, scratchPrefix+"_") }

// CanSnapshot reports whether Snapshot works.
func (s *Store) CanSnapshot() bool { return s.Kind == Btrfs }

// Snapshot makes one disk a copy of another, in constant time once that is flushed, and durably.
func (s *Store) Snapshot(from, to string) error { return makeSubvolume(s.path(to), s.path(from)) }

// Flush writes all that is in memory of the disks' files.
func (s *Store) Flush() error {
	dir, err := os.Open(s.root)
	if err != nil {
		return err
	}
	defer dir.Close()
	return unix.Syncfs(int(dir.Fd()))
}

// Unshared is how many bytes a disk holds that no snapshot does, as of the last flush.
func (s *Store) Unshared(id string) int64 {
	_, exclusive, _ := qgroup(s.path(id))
	return exclusive
}

// Install puts a flushed scratch disk in another's place, atomically and durably. It counts as unused until it is claimed.
func (s *Store) Install(scratch, id string) error {
	if err := os.WriteFile(s.unused(scratch), nil, 0o600); err != nil && !errors.Is(err, unix.EDQUOT) {
		return err
	}
	err := unix.Renameat2(unix.AT_FDCWD, s.path(scratch), unix.AT_FDCWD, s.path(id), unix.RENAME_EXCHANGE)
	if errors.Is(err, unix.ENOENT) {
		err = os.Rename(s.path(scratch), s.path(id))
	}
	if err := cmp.Or(err, layout.SyncDir(s.root)); err != nil {
		return err
	}
	return s.Discard(scratch)
}

// Discard is Remove for a caller who does not need the space yet. Removing a plain directory takes as long as filling it.
func (s *Store) Discard(id string) error {
	trash := Scratch()
	if s.Kind == Btrfs || id == "" || os.Rename(s.path(id), s.path(trash)) != nil {
		return s.Remove(id)
	}
	s.discarding.RLock()
	go func() {
		defer s.discarding.RUnlock()
		if err := s.Remove(trash); err != nil {
			slog.Warn("cannot remove a disk, until the next start", "error", err)
		}
	}()
	return nil
}

// AwaitDiscarded returns when the disks given to Discard are gone.
func (s *Store) AwaitDiscarded() {
	s.discarding.Lock()
	defer s.discarding.Unlock()
}

// personal visits the files of a disk that layout.IsPersonal names. No container may be changing it.
func (s *Store) personal(id string, visit func(root *os.Root, path string) error) error {
	root, err := os.OpenRoot(s.Upper(id))
	if err != nil {
		return err
	}
	defer root.Close()
	// Opening a FIFO in any other way would wait for ever.
	inside := func(path string) (paths []string) {
		if dir, err := root.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0); err == nil {
			defer dir.Close()
			names, _ := dir.Readdirnames(-1)
			for _, name := range names {
				paths = append(paths, path+"/"+name)
			}
		}
		return paths
	}
	paths := inside(layout.Runs[1:])
	for _, home := range append(inside("home"), "root") {
		for _, name := range layout.Logins {
			paths = append(paths, home+"/"+name)
		}
	}
	for _, path := range paths {
		if info, missing := root.Lstat(path); missing == nil && info.Mode().IsRegular() {
			err = errors.Join(err, visit(root, path))
		}
	}
	return err
}

// RemovePersonal takes those out, durably.
func (s *Store) RemovePersonal(id string) error {
	found := false
	err := s.personal(id, func(root *os.Root, path string) error {
		found = true
		return root.Remove(path)
	})
	if err != nil || !found {
		return err
	}
	return s.Flush()
}

// CopyPersonal puts one disk's into another.
func (s *Store) CopyPersonal(from, to string) error {
	const largest = 64 << 20
	target, err := os.OpenRoot(s.Upper(to))
	if err != nil {
		return err
	}
	defer target.Close()
	return s.personal(from, func(root *os.Root, path string) error {
		if info, err := root.Lstat(path); err == nil && info.Size() <= largest {
			data, _ := root.ReadFile(path)
			copyDirs(root, target, filepath.Dir(path))
			if f, err := target.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
				_, err = f.Write(data)
				stat := info.Sys().(*syscall.Stat_t)
				return errors.Join(err, f.Chown(int(stat.Uid), int(stat.Gid)), f.Close())
			}
		}
		return nil
	})
}

// copyDirs makes those of a path's directories that are missing, as far as it can.
func copyDirs(from, to *os.Root, path string) {
	if path == "." {
		return
	}
	copyDirs(from, to, filepath.Dir(path))
	if info, err := from.Stat(path); err == nil && to.Mkdir(path, info.Mode().Perm()) == nil {
		stat := info.Sys().(*syscall.Stat_t)
		_ = to.Lchown(path, int(stat.Uid), int(stat.Gid))
	}
}

// Fits fails unless the host can spare so many more bytes beyond its node's reserve.
func (s *Store) Fits(bytes int64) error {
	fits := func() bool { return bytes <= max(spare(filepath.Dir(s.root)), 0)+s.pooled() }
	if fits() {
		return nil
	}
	if s.AwaitDiscarded(); !fits() {
		return errNoRoom
	}
	return nil
}

// pooled is the space that the pool has taken and not used.
func (s *Store) pooled() int64 {
	if b, ok := s.backend.(*btrfs); ok && b.pool != nil {
		return free(s.root)
	}
	return 0
}

var errNoRoom = fault.New(fault.DiskFull, "the host's disk has no room for it").Fix("free some with `meshctl env delete --purge`, or drop checkpoints")

// FitsOutside reports whether the host can spare so many bytes outside the pool.
func (s *Store) FitsOutside(bytes int64) bool { return bytes < spare(filepath.Dir(s.root)) }

// Room fails when the host has only its node's reserve left outside the pool.
func (s *Store) Room() error {
	if !s.FitsOutside(0) {
		return errNoRoom
	}
	return nil
}

// Tight reports whether live files are about to want the space that checkpoints take.
func (s *Store) Tight() bool {
	return spare(filepath.Dir(s.root))+s.pooled() < step
}

// Free is how many bytes the disks' file system has left.
func (s *Store) Free() int64 { return free(s.root) }
