//go:build linux

package engine

import (
	"fmt"
	"hash/crc32"
	"os/exec"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/runtime/layout"
)

// newUsers makes a container's user namespace, in which no further ones can be made. It is at its path until finish is called.
//
// The kernel charges what a namespace uses of inotify, queued signals and message queues to the user who made it. If that
// were root, as under runc, one workspace could use up the share of the host and of every other. So it is an id that nothing else has.
func (c *Container) newUsers() (path string, finish func() error, _ error) {
	ids := []syscall.SysProcIDMap{{HostID: layout.FirstID, Size: layout.IDCount}}
	// In the container, /proc/sys is read-only and the capability to undo this is lacking.
	first := exec.Command("/bin/sh", "-c", "echo 0 >/proc/sys/user/max_user_namespaces")
	first.Env, first.SysProcAttr = []string{}, &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids, GidMappingsEnableSetgroups: true, Credential: &syscall.Credential{},
	}
	if err := c.AsOwner(first.Start); err != nil {
		return "", nil, fmt.Errorf("make a user namespace: %w", err)
	}
	return fmt.Sprintf("/proc/%d/ns/user", first.Process.Pid), sync.OnceValue(first.Wait), nil
}

// AsOwner runs f on a thread that has root's capabilities and the id that made the container's user namespace.
// In there it has every capability, even one that root lacks on this machine.
func (c *Container) AsOwner(f func() error) error {
	id := uintptr(layout.FirstID + layout.IDCount + crc32.ChecksumIEEE([]byte(c.ID))%layout.IDCount)
	const keepCapabilities, unchanged = 1 << 2, ^uintptr(0)
	become := func(id uintptr) error {
		// Go's own call would change every thread.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, id, unchanged); errno != 0 {
			return errno
		}
		return nil
	}
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		err := unix.Prctl(unix.PR_SET_SECUREBITS, keepCapabilities, 0, 0, 0)
		if err == nil {
			err = become(id)
		}
		if err == nil {
			err = f()
		}
		// A thread that cannot get back stays locked, and so ends with this goroutine.
		if become(0) == nil && unix.Prctl(unix.PR_SET_SECUREBITS, 0, 0, 0, 0) == nil {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}
