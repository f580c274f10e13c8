//go:build linux

package disks

import (
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These three are on the path of a workspace's start or its pause, where running the btrfs program would cost more than the work.
const (
	iocSnapshot    = 0x50009401
	iocSubvolume   = 0x5000940e
	iocQgroupLimit = 0x8030942b
)

// iocInfo works on any directory, where the program wants a mount point.
const iocInfo = 0x8400941f

func ioctl(dir, op string, request uintptr, args unsafe.Pointer) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(args)); errno != 0 {
		return &fs.PathError{Op: op, Path: dir, Err: errno}
	}
	return nil
}

// makeSubvolume makes an empty one or, given another, a snapshot of that.
func makeSubvolume(path, of string) error {
	// struct btrfs_ioctl_vol_args.
	var args struct {
		fd   int64
		name [4088]byte
	}
	copy(args.name[:], filepath.Base(path))
	if of == "" {
		return ioctl(filepath.Dir(path), "make a subvolume in", iocSubvolume, unsafe.Pointer(&args))
	}
	source, err := os.Open(of)
	if err != nil {
		return err
	}
	defer source.Close()
	args.fd = int64(source.Fd())
	return ioctl(filepath.Dir(path), "make a snapshot in", iocSnapshot, unsafe.Pointer(&args))
}
