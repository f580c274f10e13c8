//go:build linux

package disks

import (
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// plain keeps each disk as a directory on the state directory's file system.
type plain struct{}

func checkPlain(root string) error {
	if kind := statfs(root).Type; kind == unix.OVERLAYFS_SUPER_MAGIC || kind == unix.NFS_SUPER_MAGIC {
		return fault.New(fault.Setup, "%s is on overlayfs or NFS, which cannot hold workspaces", root).
			Fix("choose a --state-dir on a local disk")
	}
	return nil
}

func (plain) create(path string) error     { return os.Mkdir(path, 0o700) }
func (plain) remove(path string) error     { return os.RemoveAll(path) }
func (plain) setQuota(string, int64) error { return nil }
func (plain) close(bool) error             { return nil }

func (plain) usage(path string) (int64, error) {
	// A Root, because the workspace can swap a directory for a symlink during the walk.
	root, err := os.OpenRoot(path)
	if err != nil {
		return 0, err
	}
	defer root.Close()
	return usageOf(root, map[uint64]bool{}, 0), nil
}

// Each level of a walk costs a descriptor and a path, so a disk with a deeper tree than this counts as full.
const maxDepth, unmeasured = 1000, 1 << 50

func usageOf(root *os.Root, linked map[uint64]bool, depth int) (total int64) {
	if depth > maxDepth {
		return unmeasured
	}
	// What vanishes meanwhile counts as nothing.
	entries, _ := fs.ReadDir(root.FS(), ".")
	for _, e := range entries {
		info, err := e.Info()
		if err != nil {
			continue
		}
		if s := info.Sys().(*syscall.Stat_t); !linked[s.Ino] {
			total += s.Blocks * 512
			if s.Nlink > 1 && !e.IsDir() {
				linked[s.Ino] = true
			}
		}
		if !e.IsDir() {
			continue
		}
		// With the dot it fails, rather than waits, if a FIFO has taken the directory's place.
		if sub, err := root.OpenRoot(e.Name() + "/."); err == nil {
			total = min(total+usageOf(sub, linked, depth+1), unmeasured)
			_ = sub.Close()
		}
	}
	return total
}
