//go:build linux

package disks

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"github.com/google/uuid"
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
		if err != nil && !errors.Is(err, fs.ErrPermission) {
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
	if _, err = run("btrfs", "quota", "enable", root); err == nil {
		err = keepCounting(root)
	}
	return b, err
}

func (*btrfs) create(path string) error { return makeSubvolume(path, "") }

func (b *btrfs) remove(path string) error {
	if _, err := run("btrfs", "subvolume", "delete", path); err != nil {
		return err
	}
	// This wakes the cleaner, which otherwise frees the space half a minute later.
	_, err := run("btrfs", "filesystem", "sync", b.root)
	return err
}

func (*btrfs) setQuota(path string, bytes int64) error {
	// struct btrfs_ioctl_qgroup_limit_args, for the subvolume's own group.
	const maxReferenced = 1
	return ioctl(path, "limit", iocQgroupLimit, unsafe.Pointer(&[6]uint64{1: maxReferenced, 2: uint64(bytes)}))
}

func (b *btrfs) usage(path string) (int64, error) {
	referenced, _, err := qgroup(path, "--sync")
	return referenced, err
}

func qgroup(path string, flags ...string) (referenced, exclusive int64, _ error) {
	table, err := run("btrfs", slices.Concat([]string{"qgroup", "show", "-f", "--raw"}, flags, []string{path})...)
	if err != nil {
		return 0, 0, err
	}
	for line := range strings.Lines(table) {
		var subvolume int64
		if _, err := fmt.Sscanf(line, "0/%d %d %d", &subvolume, &referenced, &exclusive); err == nil {
			return referenced, exclusive, nil
		}
	}
	return 0, 0, fmt.Errorf("btrfs reports no usage for %s", path)
}

// keepCounting tells a kernel that would give up on quotas, rather than count a large snapshot's removal, to count it.
func keepCounting(root string) error {
	// struct btrfs_ioctl_fs_info_args, in which the file system's id follows two numbers.
	var info [1024]byte
	err := ioctl(root, "identify", iocInfo, unsafe.Pointer(&info))
	settings := filepath.Join("/sys/fs/btrfs", uuid.UUID(info[16:32]).String(), "qgroups")
	_ = os.WriteFile(filepath.Join(settings, "drop_subtree_threshold"), []byte("8"), 0)
	if lost, _ := os.ReadFile(filepath.Join(settings, "inconsistent")); bytes.HasPrefix(lost, []byte("1")) {
		// It fails if one is under way.
		_, _ = run("btrfs", "quota", "rescan", root)
	}
	return err
}

func (b *btrfs) close(release bool) error {
	if b.pool == nil {
		return nil
	}
	return b.pool.close(release)
}
