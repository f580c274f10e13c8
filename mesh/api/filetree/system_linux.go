package filetree

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// startWriting has the kernel begin to store a file, and drop from its cache what it has stored.
func startWriting(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) }

// createAs makes the files that this goroutine creates a user's, until undo is called.
func createAs(uid, gid int) (undo func()) {
	runtime.LockOSThread()
	group, _ := unix.SetfsgidRetGid(gid)
	user, _ := unix.SetfsuidRetUid(uid)
	return func() {
		_, _ = unix.Setfsuid(user), unix.Setfsgid(group)
		runtime.UnlockOSThread()
	}
}
