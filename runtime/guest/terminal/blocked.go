//go:build linux

package terminal

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxWatched bounds how many of a call's descriptors are looked at.
const maxWatched = 4096

// waitKind is a family of system calls that take the same first arguments.
type waitKind int

const (
	waitRead waitKind = iota + 1
	waitSelect
	waitPoll
	waitEpoll
)

// waitKinds has the calls of every architecture. olderWaitKinds adds those that only some have.
var waitKinds = map[uint64]waitKind{
	unix.SYS_READ: waitRead, unix.SYS_READV: waitRead, unix.SYS_SPLICE: waitRead,
	unix.SYS_PSELECT6: waitSelect, unix.SYS_PPOLL: waitPoll,
	unix.SYS_EPOLL_PWAIT: waitEpoll, unix.SYS_EPOLL_PWAIT2: waitEpoll,
}

// call is a system call's number and its first two arguments.
type call struct{ number, first, second uint64 }

// syscall returns the call that the thread is blocked in, if it is.
func (th thread) syscall() (c call, blocked bool) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/syscall", th.id, th.id))
	_, err := fmt.Sscanf(string(text), "%d 0x%x 0x%x", &c.number, &c.first, &c.second)
	return c, err == nil
}

// blockedOn reports whether the thread is in a call that input on a terminal would end.
func (th thread) blockedOn(index int) bool {
	c, ok := th.syscall()
	return ok && slices.ContainsFunc(th.watched(c), func(fd int) bool {
		var s unix.Stat_t
		if unix.Stat(fmt.Sprintf("/proc/%d/fd/%d", th.id, fd), &s) != nil || s.Mode&unix.S_IFMT != unix.S_IFCHR {
			return false
		}
		devTTY := unix.Mkdev(5, 0)
		return ptsIndex(s.Rdev) == index || s.Rdev == devTTY && th.terminal == index
	})
}

// watched lists the descriptors that a call waits to read.
func (th thread) watched(c call) (fds []int) {
	switch max(waitKinds[c.number], olderWaitKinds[c.number]) {
	case waitRead:
		return []int{int(int32(c.first))}
	case waitSelect:
		count := min(int(int32(c.first)), maxWatched)
		set := th.memory(c.second, (count+7)/8)
		for fd := range min(count, 8*len(set)) {
			if set[fd/8]&(1<<(fd%8)) != 0 {
				fds = append(fds, fd)
			}
		}
	case waitPoll:
		const size = 8
		for entry := range slices.Chunk(th.memory(c.first, size*int(min(c.second, maxWatched))), size) {
			if binary.NativeEndian.Uint16(entry[4:])&(unix.POLLIN|unix.EPOLLRDNORM) != 0 {
				fds = append(fds, int(int32(binary.NativeEndian.Uint32(entry))))
			}
		}
	case waitEpoll:
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%d", th.id, int32(c.first)))
		for line := range strings.Lines(string(info)) {
			if f := strings.Fields(line); len(f) > 3 && f[0] == "tfd:" && len(fds) < maxWatched {
				fd, _ := strconv.Atoi(f[1])
				if events, _ := strconv.ParseUint(f[3], 16, 32); events&unix.EPOLLIN != 0 {
					fds = append(fds, fd)
				}
			}
		}
	}
	return fds
}

// memory reads the thread's, or returns nothing.
func (th thread) memory(address uint64, size int) []byte {
	if size <= 0 {
		return nil
	}
	data := make([]byte, size)
	local := []unix.Iovec{{Base: &data[0], Len: uint64(size)}}
	if n, _ := unix.ProcessVMReadv(th.id, local, []unix.RemoteIovec{{Base: uintptr(address), Len: size}}, 0); n != size {
		return nil
	}
	return data
}
