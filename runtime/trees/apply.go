//go:build linux

package trees

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/layout"
	"github.com/meshd-project/meshd/runtime/vault"
)

// Apply makes a directory that nothing else uses into the tree of a manifest
// from Load or Scan. It is that of the manifest before, or empty if that is nil.
func Apply(ctx context.Context, dir string, before, m Manifest, chunks Chunks) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	a := &applier{root: root, chunks: chunks}
	if err := a.clear(before, m); err != nil {
		return err
	}
	a.work, ctx = errgroup.WithContext(ctx)
	a.work.SetLimit(2 * runtime.GOMAXPROCS(0))
	for i := 0; i < len(m) && err == nil; i++ {
		if err = context.Cause(ctx); err == nil {
			err = failure(m[i], a.entry(ctx, dir, m[i]))
		}
	}
	a.leave(nil, true)
	return cmp.Or(a.work.Wait(), err)
}

func failure(e *api.TreeEntry, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: "write", Path: "/" + string(e.GetPath()), Err: err}
}

type applier struct {
	root   *os.Root
	chunks Chunks
	// kept has what each path that is still there was made from.
	kept map[string]*api.TreeEntry
	// open are the directories around the present entry.
	open []*openDir
	// work writes files and finishes directories, while the walk goes on. Hard links wait for all the files.
	work  *errgroup.Group
	files sync.WaitGroup
}

type openDir struct {
	fd    int
	entry *api.TreeEntry
	files sync.WaitGroup
}

// clear removes what cannot be brought up to date where it is.
func (a *applier) clear(before, m Manifest) error {
	wanted := m.byPath()
	a.kept = map[string]*api.TreeEntry{}
	for _, e := range slices.Backward(before) {
		path, kind := string(e.GetPath()), e.GetKind()
		now := wanted[path]
		// Links are made again, since the file behind one may have been replaced.
		if now != nil && now.GetKind() == kind && kind != api.TreeEntry_KIND_HARD_LINK && (kind == api.TreeEntry_KIND_DIRECTORY || kind == api.TreeEntry_KIND_FILE || proto.Equal(now, e)) {
			a.kept[path] = e
		} else if err := a.root.Remove(path); err != nil {
			return err
		}
	}
	return nil
}

// leave finishes the open directories until the innermost is parent. Their own attributes
// come last, so that filling them neither changes their times nor inherits from them.
func (a *applier) leave(parent []byte, all bool) {
	for len(a.open) > 0 && (all || !bytes.Equal(a.open[len(a.open)-1].entry.GetPath(), parent)) {
		d := a.open[len(a.open)-1]
		a.open = a.open[:len(a.open)-1]
		a.work.Go(func() error {
			d.files.Wait()
			return failure(d.entry, errors.Join(finish(d.fd, d.entry), setTime(d.fd, ".", d.entry), unix.Close(d.fd)))
		})
	}
}

func (a *applier) entry(ctx context.Context, top string, e *api.TreeEntry) (err error) {
	parentPath, base := split(e.GetPath())
	a.leave(parentPath, false)
	parent, name, before := unix.AT_FDCWD, top, a.kept[string(e.GetPath())]
	if len(a.open) > 0 {
		parent, name = a.open[len(a.open)-1].fd, string(base)
	}
	switch kind := e.GetKind(); {
	case kind == api.TreeEntry_KIND_DIRECTORY:
		return a.directory(parent, name, e, before == nil && len(a.open) > 0)
	case before != nil && proto.Equal(before, e):
		return nil
	case kind == api.TreeEntry_KIND_HARD_LINK:
		a.files.Wait()
		return a.root.Link(string(e.GetTarget()), string(e.GetPath()))
	case kind == api.TreeEntry_KIND_WHITEOUT:
		return unix.Mknodat(parent, name, unix.S_IFCHR, 0)
	case kind == api.TreeEntry_KIND_FILE:
		d := a.open[len(a.open)-1]
		d.files.Add(1)
		a.files.Add(1)
		a.work.Go(func() error {
			defer a.files.Done()
			defer d.files.Done()
			return failure(e, cmp.Or(a.file(ctx, parent, name, before, e), setTime(parent, name, e)))
		})
		return nil
	case kind == api.TreeEntry_KIND_SYMLINK:
		err = cmp.Or(unix.Symlinkat(string(e.GetTarget()), parent, name), own(parent, name, e))
	default:
		if err = unix.Mknodat(parent, name, unix.S_IFIFO, 0); err == nil {
			err = cmp.Or(own(parent, name, e), unix.Fchmodat(parent, name, e.GetMode()&0o7777, 0))
		}
	}
	return cmp.Or(err, setTime(parent, name, e))
}

func (a *applier) directory(parent int, name string, e *api.TreeEntry, create bool) error {
	if create {
		if err := unix.Mkdirat(parent, name, 0o700); err != nil {
			return err
		}
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		a.open = append(a.open, &openDir{fd: fd, entry: e})
	}
	return err
}

// file writes only the chunks that are not in their places already, so a small change to a large file is quick.
func (a *applier) file(ctx context.Context, parent int, name string, before, e *api.TreeEntry) error {
	fd, err := unix.Openat(parent, name, unix.O_WRONLY|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), name)
	defer f.Close()
	there := map[int64]vault.Hash{}
	Manifest{before}.Chunks(func(h vault.Hash, _ *api.TreeEntry, offset, _ int64) { there[offset] = h })
	var offset int64
	for _, x := range e.GetExtents() {
		var data []byte
		switch h := vault.HashOf(x.GetHash()); {
		case len(x.GetHash()) == 0 && before != nil:
			err = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, x.GetSize())
		case len(x.GetHash()) == 0, before != nil && there[offset] == h:
		default:
			if data, err = a.chunks.Get(h); err == nil && int64(len(data)) != x.GetSize() {
				err = malformed(e.GetPath(), "has a piece of the wrong size")
			} else if err == nil {
				_, err = f.WriteAt(data, offset)
			}
		}
		if offset += x.GetSize(); err != nil || ctx.Err() != nil {
			return cmp.Or(err, ctx.Err())
		}
	}
	if n := len(e.GetExtents()); before != nil || n > 0 && len(e.GetExtents()[n-1].GetHash()) == 0 {
		err = f.Truncate(offset)
	}
	return cmp.Or(err, finish(fd, e))
}

func own(parent int, name string, e *api.TreeEntry) error {
	return unix.Fchownat(parent, name, int(layout.FirstID+e.GetUid()), int(layout.FirstID+e.GetGid()), unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH)
}

// finish goes in this order because a change of owner clears capabilities and set-id bits.
func finish(fd int, e *api.TreeEntry) error {
	if err := own(fd, "", e); err != nil {
		return err
	}
	return cmp.Or(writeAttributes(fd, e), unix.Fchmod(fd, e.GetMode()&0o7777))
}

func setTime(parent int, name string, e *api.TreeEntry) error {
	at := unix.Timespec{Sec: e.GetMtimeSeconds(), Nsec: int64(e.GetMtimeNanos() % 1e9)}
	return unix.UtimesNanoAt(parent, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}
