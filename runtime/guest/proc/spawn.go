//go:build linux

// Package proc starts processes inside a workspace, each command in a cgroup
// of its own, and reaps for PID 1.
package proc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/layout"
)

// Commands is the parent of every command's cgroup.
const Commands = cgroup.Dir(layout.Cgroup)

// Spawner is the one place in the guest that forks or waits.
type Spawner struct {
	// forking keeps the reaper from looking for a child that is not yet in waiting.
	forking sync.RWMutex
	waiting sync.Map
	serial  atomic.Uint64

	mu sync.Mutex
	// lingering cgroups outlived their command, and go when they are empty.
	lingering []cgroup.Dir
}

// NewSpawner starts reaping every child of this process, orphans included.
func NewSpawner() *Spawner {
	s := &Spawner{}
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	go func() {
		for range ended {
			s.reap()
		}
	}()
	return s
}

func (s *Spawner) reap() {
	orphans := false
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if pid <= 0 {
			break
		}
		p, ok := s.waiting.LoadAndDelete(pid)
		if !ok {
			s.forking.Lock()
			p, ok = s.waiting.LoadAndDelete(pid)
			s.forking.Unlock()
		}
		if orphans = orphans || !ok; ok {
			p.(*Process).status = status
			close(p.(*Process).Done)
		}
	}
	if orphans {
		s.sweep()
	}
}

func (s *Spawner) sweep(more ...cgroup.Dir) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A few at a time, so that a thousand servers left running cost each exit little.
	const batch = 8
	n := min(len(s.lingering), batch)
	more, s.lingering = append(more, s.lingering[:n]...), s.lingering[n:]
	for _, dir := range more {
		if errors.Is(unix.Rmdir(string(dir)), unix.EBUSY) {
			s.lingering = append(s.lingering, dir)
		}
	}
}

// Command is what to run and as whom.
type Command struct {
	Argv []string
	// Program, if set, runs under the name in Argv.
	Program string
	Env     Env
	Dir     string
	User    *User
	// Files become descriptors 0, 1, 2 and so on.
	Files []*os.File
	// Terminal makes descriptor 0 the controlling terminal.
	Terminal bool
}

// Process is a command that was started.
type Process struct {
	PID    int
	Cgroup cgroup.Dir
	// Done closes when the process itself has ended. Its children may live on.
	Done    chan struct{}
	status  unix.WaitStatus
	spawner *Spawner
}

// Start runs a command in a new session and a new cgroup. The caller must Release it once it is done.
func (s *Spawner) Start(c Command) (*Process, error) {
	path, err := c.Env.LookPath(cmp.Or(c.Program, c.Argv[0]), c.Dir)
	if err != nil {
		return nil, err
	}
	p := &Process{Cgroup: Commands.Child(strconv.FormatUint(s.serial.Add(1), 10)), Done: make(chan struct{}), spawner: s}
	if err := os.Mkdir(string(p.Cgroup), 0o755); err != nil {
		return nil, fmt.Errorf("make the command's cgroup: %w", err)
	}
	if err := s.fork(p, path, c); err != nil {
		p.Release()
		return nil, explain(err, c)
	}
	// Commands go before the guest when memory runs out.
	_ = os.WriteFile("/proc/"+strconv.Itoa(p.PID)+"/oom_score_adj", []byte("500"), 0)
	return p, nil
}

func (s *Spawner) fork(p *Process, path string, c Command) error {
	group, err := unix.Open(string(p.Cgroup), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(group)
	attr := &syscall.ProcAttr{Dir: c.Dir, Env: c.Env, Sys: &syscall.SysProcAttr{
		Setsid: true, Setctty: c.Terminal, UseCgroupFD: true, CgroupFD: group,
		Credential: &syscall.Credential{Uid: uint32(c.User.UID), Gid: uint32(c.User.GID), Groups: c.User.Groups},
	}}
	for _, f := range c.Files {
		attr.Files = append(attr.Files, f.Fd())
	}
	s.forking.RLock()
	defer s.forking.RUnlock()
	if p.PID, err = syscall.ForkExec(path, c.Argv, attr); err == nil {
		s.waiting.Store(p.PID, p)
	}
	return err
}

func explain(err error, c Command) error {
	switch info, statErr := os.Stat(c.Dir); {
	case statErr != nil || !info.IsDir():
		return fault.New(fault.FileNotFound, "there is no directory %s to run in", c.Dir).Fix("create it, or give another")
	case errors.Is(err, unix.EAGAIN):
		return fault.New(fault.QuotaExceeded, "the workspace has as many processes as its profile allows").
			Fix("stop a task, or cold-reset the workspace")
	case errors.Is(err, unix.E2BIG):
		return fault.New(fault.TooLarge, "an argument or a variable is over the kernel's limit of 128 KiB").Fix("pass it in a file or on stdin")
	}
	return &fs.PathError{Op: "run", Path: c.Argv[0], Err: err}
}

// ExitCode is as a shell reports it. It is valid once Done has closed.
func (p *Process) ExitCode() int {
	if p.status.Signaled() {
		return 128 + int(p.status.Signal())
	}
	return p.status.ExitStatus()
}

// Interrupt is Ctrl-C for a command with no terminal.
func (p *Process) Interrupt() { p.Signal(unix.SIGINT) }

// Signal reaches the process's group, while the process itself lives.
func (p *Process) Signal(s unix.Signal) {
	select {
	case <-p.Done:
	default:
		_ = unix.Kill(-p.PID, s)
	}
}

// Kill ends the process and every descendant, however they detached, and
// returns when they are gone. With a grace period they get SIGTERM first.
func (p *Process) Kill(grace time.Duration) { KillAll(p.Cgroup, grace) }

// KillAll is Kill for any cgroup.
func KillAll(group cgroup.Dir, grace time.Duration) {
	if grace > 0 {
		group.Walk(func(d cgroup.Dir) {
			for _, pid := range d.IDs("cgroup.procs") {
				_ = unix.Kill(pid, unix.SIGTERM)
			}
		})
		ctx, cancel := context.WithTimeout(context.Background(), grace)
		defer cancel()
		if group.Empty(ctx) == nil {
			return
		}
	}
	group.Walk(func(d cgroup.Dir) {
		if d != Commands {
			// Only a process stuck in the kernel outlasts this, and it runs no more of its own code.
			ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
			defer cancel()
			_ = d.Kill(ctx)
		}
	})
}

// Release removes the cgroup once the command's reply is on its way, or when the last descendant has ended.
func (p *Process) Release() { time.AfterFunc(5*time.Millisecond, func() { p.spawner.sweep(p.Cgroup) }) }
