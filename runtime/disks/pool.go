//go:build linux

package disks

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	// headroom is the free space that the pool keeps: seconds of the fastest writer.
	headroom = 3 << 30
	step     = 1 << 30
	minPool  = 512 << 20
	// hostReserve is what the pool leaves free on the host, for the node's log and everything else.
	hostReserve = 1 << 30
	// manifestRoom is left besides, since no workspace can be sent away without storing its manifest.
	manifestRoom = 256 << 20
	tendPause    = 250 * time.Millisecond
)

// pool is a btrfs file system in a file. The file is never sparse: on a full
// host disk, a write into a hole would fail every workspace at once. It grows
// and shrinks with what it holds.
type pool struct {
	image, dir, loop string
	stop             context.CancelFunc
	stopped          chan struct{}
}

func openPool(image, dir string, mounted bool) (*pool, error) {
	if _, err := os.Stat(image); errors.Is(err, fs.ErrNotExist) {
		if err := format(image); err != nil {
			return nil, err
		}
	}
	if !mounted {
		// Discards would punch holes in the file.
		m := mount.Mount{Type: "btrfs", Source: image, Options: []string{"loop", "direct-io", "nodiscard", "noatime"}}
		if err := m.Mount(dir); err != nil {
			return nil, fault.New(fault.Setup, "cannot mount the pool %s: %v", image, err)
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(dir))
	if err != nil || len(mounts) == 0 {
		return nil, errors.Join(errors.New("the pool's mount is not listed"), err)
	}
	ctx, stop := context.WithCancel(context.Background())
	p := &pool{image: image, dir: dir, loop: mounts[0].Source, stop: stop, stopped: make(chan struct{})}
	go p.tend(ctx)
	return p, nil
}

func format(image string) error {
	size := min(headroom+step, spare(filepath.Dir(image))-manifestRoom)
	if size < minPool {
		return fault.New(fault.DiskFull, "%s has too little free space for workspaces", filepath.Dir(image)).
			Fix("free 2 GiB there, or choose another --state-dir")
	}
	fresh := image + ".new"
	if err := allocate(fresh, size); err != nil {
		return err
	}
	if _, err := run("mkfs.btrfs", "--quiet", "--force", "--nodiscard", "--metadata", "single", fresh); err != nil {
		return err
	}
	return errors.Join(os.Rename(fresh, image), layout.SyncDir(filepath.Dir(image)))
}

// spare is how much of the host's disk may still be taken, in whole MiB.
func spare(path string) int64 { return (free(path) - hostReserve) &^ (1<<20 - 1) }

func free(path string) int64 {
	s := statfs(path)
	return int64(s.Bavail) * s.Bsize
}

// allocate sets a file's size, with every block of it reserved.
func allocate(path string, size int64) error {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.Fallocate(int(f.Fd()), 0, 0, size); err != nil {
		return &fs.PathError{Op: "allocate", Path: path, Err: err}
	}
	return errors.Join(f.Truncate(size), f.Sync())
}

func (p *pool) tend(ctx context.Context) {
	defer close(p.stopped)
	for {
		pause := tendPause
		if err := p.fit(); err != nil {
			slog.Warn("cannot resize the pool", "error", err)
			pause = 10 * time.Second
		}
		select {
		case <-beat.Next(pause):
		case <-ctx.Done():
			return
		}
	}
}

// fit moves the pool's free space one step towards its headroom.
func (p *pool) fit() error {
	s := statfs(p.dir)
	size, available := int64(s.Blocks)*s.Bsize, int64(s.Bavail)*s.Bsize
	switch room := spare(p.image) - manifestRoom; {
	case available < headroom && room >= step/16:
		size += min(2*step, room)
		if err := errors.Join(allocate(p.image, size), p.rescan()); err != nil {
			return err
		}
		return p.resize(size)
	case available > headroom+3*step:
		size -= step
		// The file may shrink only once the file system's new size is on disk.
		if err := p.resize(size); err != nil {
			return err
		}
		if _, err := run("btrfs", "filesystem", "sync", p.dir); err != nil {
			return err
		}
		return errors.Join(allocate(p.image, size), p.rescan())
	}
	return nil
}

func (p *pool) resize(size int64) error {
	_, err := run("btrfs", "filesystem", "resize", strconv.FormatInt(size, 10), p.dir)
	return err
}

// rescan tells the loop device that its file has another size.
func (p *pool) rescan() error {
	f, err := os.Open(p.loop)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.IoctlSetInt(int(f.Fd()), unix.LOOP_SET_CAPACITY, 0)
}

func (p *pool) close(release bool) error {
	p.stop()
	<-p.stopped
	if !release {
		return nil
	}
	if err := mount.UnmountAll(p.dir, 0); err != nil {
		return err
	}
	// The loop device detaches by itself, a moment after its last use.
	backing := filepath.Join("/sys/block", filepath.Base(p.loop), "loop/backing_file")
	for range 500 {
		if file, _ := os.ReadFile(backing); strings.TrimSpace(string(file)) != p.image {
			return nil
		}
		time.Sleep(10 * time.Millisecond)
	}
	return fault.New(fault.Conflict, "%s is still in use", p.loop).Fix("another mount namespace holds the pool; it is freed when that ends")
}
