//go:build linux

package terminal

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/runtime/cgroup"
)

const (
	ptsMajor = 136
	// maxNesting bounds terminals within terminals.
	maxNesting = 4
)

// state is a terminal as the kernel has it.
type state struct {
	// waiting means that a thread is blocked reading it, with no input queued.
	waiting         bool
	canonical, echo bool
	// stirring means that a foreground process is at work, as the rest of a pipeline is on what its first has read.
	stirring bool
}

// thread is what /proc says of one.
type thread struct {
	id int
	// terminal is the index of its controlling terminal, or -1.
	terminal   int
	foreground bool
	sleeping   bool
}

func readThread(id int) (thread, bool) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/stat", id, id))
	// The command's name comes first, and may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if err != nil || len(fields) < 6 || fields[0] == "Z" {
		return thread{}, false
	}
	device, _ := strconv.ParseUint(fields[4], 10, 32)
	return thread{id: id, terminal: ptsIndex(device), foreground: fields[2] == fields[5], sleeping: fields[0] == "S"}, true
}

func ptsIndex(device uint64) int {
	if unix.Major(device) != ptsMajor {
		return -1
	}
	return int(unix.Minor(device))
}

// probe looks at the threads of the terminal's command.
func (t *Terminal) probe(group cgroup.Dir) state {
	// The order matters. Input that has left the queue by now has woken its
	// reader, so a thread found blocked afterwards has dealt with it.
	s, queued := inspect(t.index)
	if queued {
		return s
	}
	var threads []thread
	for _, id := range group.IDs("cgroup.threads") {
		if th, ok := readThread(id); ok {
			threads = append(threads, th)
		}
	}
	s = waitsOn(t.index, s, threads, maxNesting)
	processes := sync.OnceValue(func() []int { return group.IDs("cgroup.procs") })
	s.stirring = s.waiting && slices.ContainsFunc(threads, func(th thread) bool {
		return th.foreground && !th.sleeping && slices.Contains(processes(), th.id)
	})
	return s
}

// inspect returns a terminal's modes, and whether it holds input that a read would return.
func inspect(index int) (s state, queued bool) {
	fd, err := unix.Open(slavePath(index), unix.O_RDONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return s, true
	}
	defer unix.Close(fd)
	if modes, err := unix.IoctlGetTermios(fd, unix.TCGETS); err == nil {
		s.canonical, s.echo = modes.Lflag&unix.ICANON != 0, modes.Lflag&unix.ECHO != 0
	}
	return s, readable(fd)
}

// readable also makes the kernel deliver what is still on its way from the other end.
func readable(fd int) bool {
	fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	_, err := unix.Poll(fds, 0)
	return err != nil || fds[0].Revents&unix.POLLIN != 0
}

// waitsOn decides for one terminal. A program such as sudo, script or tmux
// always waits on it, but only to pass input to a terminal of its own. Then
// it is the program in there that counts.
func waitsOn(index int, s state, threads []thread, depth int) state {
	inner := map[int]bool{}
	for _, th := range threads {
		if th.terminal >= 0 && th.terminal != index {
			inner[th.terminal] = true
		}
	}
	relayed := false
	for _, th := range threads {
		// A tmux server has no terminal of its own, and is handed its client's.
		own := th.terminal == index && th.foreground
		if !own && (th.terminal >= 0 || len(inner) == 0) {
			continue
		}
		reads := th.sleeping && th.blockedOn(index)
		if len(inner) > 0 && depth > 0 && (own || reads) {
			if nested, relays := th.behind(inner, threads, depth-1); nested.waiting {
				return nested
			} else if relays {
				relayed = true
			}
		}
		// A relay that has only just forked is ahead of its child, which has yet to take the new terminal.
		if reads && len(inner) == 0 && slices.ContainsFunc(threads, func(other thread) bool { return !other.sleeping }) && len(th.masters()) > 0 {
			relayed = true
		}
		s.waiting = s.waiting || reads
	}
	s.waiting = s.waiting && !relayed
	return s
}

// masters returns the index of the terminal behind each of the thread's descriptors that is a master.
func (th thread) masters() map[string]int {
	found := map[string]int{}
	entries, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fdinfo", th.id))
	for _, e := range entries {
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%s", th.id, e.Name()))
		_, value, _ := strings.Cut(string(info), "tty-index:")
		if index, err := strconv.Atoi(strings.TrimSpace(value)); err == nil {
			found[e.Name()] = index
		}
	}
	return found
}

// behind returns the state of a waiting terminal whose master the thread holds, and whether it holds any.
func (th thread) behind(inner map[int]bool, threads []thread, depth int) (s state, relays bool) {
	for descriptor, index := range th.masters() {
		if !inner[index] {
			continue
		}
		relays = true
		// Input goes in and output comes out through the relay, so it has to be at rest before and after.
		if _, ok := th.syscall(); !ok {
			continue
		}
		modes, queued := inspect(index)
		if queued {
			continue
		}
		if s = waitsOn(index, modes, threads, depth); s.waiting && !th.hasOutput(descriptor) {
			if _, ok := th.syscall(); ok {
				return s, true
			}
		}
	}
	return state{}, relays
}

// hasOutput reports whether one of the thread's descriptors has something to read.
func (th thread) hasOutput(descriptor string) bool {
	target, _ := strconv.Atoi(descriptor)
	pidfd, err := unix.PidfdOpen(th.id, 0)
	if err != nil {
		return false
	}
	defer unix.Close(pidfd)
	fd, err := unix.PidfdGetfd(pidfd, target, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return readable(fd)
}
