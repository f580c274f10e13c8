package filetree

import (
	"os"

	"golang.org/x/sys/unix"
)

// startWriting has the kernel begin to store a file, and drop from its cache what it has stored.
func startWriting(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) }
