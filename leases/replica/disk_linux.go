package replica

import (
	"os"

	"golang.org/x/sys/unix"
)

// syncData makes each write to a file durable.
const syncData = unix.O_DSYNC

// preallocate gives a file blocks to grow into, without changing its size.
func preallocate(path string, size int64) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size)
}
