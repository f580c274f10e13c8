//go:build unix

package daemon

import (
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

func detached() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

// prepareProcess gives files the modes that they are created with, and makes a closed stdout harmless.
func prepareProcess() {
	unix.Umask(0o022)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
}

func redirectStderr(f *os.File) error { return unix.Dup2(int(f.Fd()), unix.Stderr) }
