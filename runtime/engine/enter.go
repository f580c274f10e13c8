//go:build linux

package engine

import (
	"context"
	"errors"
	"net"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/socket"
	"github.com/meshd-project/meshd/runtime/layout"
)

const guestStartTime = 20 * time.Second

// inside runs f on a thread that is in one of the container's namespaces.
func (c *Container) inside(kind int, name string, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := unix.Open("/proc/thread-self/ns/"+name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			runtime.UnlockOSThread()
			done <- err
			return
		}
		defer unix.Close(home)
		if err = c.withInit(func(pidfd int) error { return unix.Setns(pidfd, kind) }); err == nil {
			err = f()
		}
		// A thread that cannot get back stays locked, and so ends with this goroutine.
		if unix.Setns(home, kind) == nil {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}

// InNetwork runs f, which must start no goroutine that opens sockets, in the container's network namespace.
func (c *Container) InNetwork(f func() error) error { return c.inside(unix.CLONE_NEWNET, "net", f) }

// SetHostname names the container's host.
func (c *Container) SetHostname(name string) error {
	return c.inside(unix.CLONE_NEWUTS, "uts", func() error { return unix.Sethostname([]byte(name)) })
}

// DialGuest connects to the guest, waiting for one that has only just started.
func (c *Container) DialGuest(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, guestStartTime)
	defer cancel()
	for ctx.Err() == nil && c.Alive() {
		var conn *net.UnixConn
		err := c.InNetwork(func() (err error) {
			conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: layout.Socket})
			return err
		})
		if err == nil {
			if pid, err := layout.PeerPID(conn); err != nil || pid != c.pid {
				return nil, errors.Join(errors.New("a process other than the guest has its socket"), err, conn.Close())
			}
			return socket.Tune(conn), nil
		}
		time.Sleep(500 * time.Microsecond)
	}
	return nil, fault.New(fault.StartFailed, "the workspace's guest has ended or does not answer").
		Fix("`meshctl env cold-reset` starts it again")
}
