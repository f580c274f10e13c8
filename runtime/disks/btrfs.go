//go:build linux

package disks

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// btrfs keeps each disk as a subvolume.
type btrfs struct {
	root string
	// pool is nil when the state directory is on btrfs itself.
	pool *pool
}

func checkBtrfs(root string) error {
	if _, err := exec.LookPath("mkfs.btrfs"); err != nil {
		return fault.New(fault.Setup, "btrfs-progs is not installed").Fix("run `sudo apt install btrfs-progs`, or use --storage dir")
	}
	if statfs(root).Type == unix.BTRFS_SUPER_MAGIC {
		return nil
	}
	// Opening these loads their modules.
	for _, device := range []string{"/dev/btrfs-control", "/dev/loop-control"} {
		f, err := os.Open(device)
		if err != nil {
			return fault.New(fault.Setup, "this kernel lacks btrfs or loop devices: %v", err).Fix("use --storage dir")
		}
		_ = f.Close()
	}
	return nil
}

func openBtrfs(root, image string) (_ *btrfs, err error) {
	if err := checkBtrfs(root); err != nil {
		return nil, err
	}
	b := &btrfs{root: root}
	mounted, err := mountinfo.Mounted(root)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(image); err == nil || statfs(root).Type != unix.BTRFS_SUPER_MAGIC {
		if b.pool, err = openPool(image, root, mounted); err != nil {
			return nil, err
		}
	}
	_, err = run("btrfs", "quota", "enable", root)
	return b, err
}

func (b *btrfs) create(path string) error {
	_, err := run("btrfs", "subvolume", "create", path)
	return err
}

func (b *btrfs) remove(path string) error {
	if _, err := run("btrfs", "subvolume", "delete", path); err != nil {
		return err
	}
	// This wakes the cleaner, which otherwise frees the space half a minute later.
	_, err := run("btrfs", "filesystem", "sync", b.root)
	return err
}

func (b *btrfs) setQuota(path string, bytes int64) error {
	_, err := run("btrfs", "qgroup", "limit", strconv.FormatInt(bytes, 10), path)
	return err
}

func (b *btrfs) usage(path string) (int64, error) {
	table, err := run("btrfs", "qgroup", "show", "-f", "--raw", "--sync", path)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(table) {
		var subvolume, referenced int64
		if _, err := fmt.Sscanf(line, "0/%d %d", &subvolume, &referenced); err == nil {
			return referenced, nil
		}
	}
	return 0, fmt.Errorf("btrfs reports no usage for %s", path)
}

func (b *btrfs) close(release bool) error {
	if b.pool == nil {
		return nil
	}
	return b.pool.close(release)
}
