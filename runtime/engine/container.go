//go:build linux

package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/layout"
)

const operationTime = time.Minute

// Container is one boot of a disk. Using it takes nothing of containerd, so
// calls go on while that restarts.
type Container struct {
	ID     string
	Cgroup cgroup.Path
	engine *Engine
	pid    int
	// init is a pidfd of PID 1, or nil if it had ended when the container was found.
	init *os.File
}

// Disk is the id of the disk that it runs on.
func (c *Container) Disk() string {
	disk, _, _ := strings.Cut(c.ID, ".")
	return disk
}

// PID is the guest's, on the host.
func (c *Container) PID() int { return c.pid }

// Run starts a container, with the guest as its PID 1.
func (e *Engine) Run(ctx context.Context, s Spec) (*Container, error) {
	ctx, cancel := context.WithTimeout(Context(ctx), operationTime)
	defer cancel()
	id := s.Disk + "." + api.NewID("boot")
	c := &Container{ID: id, Cgroup: e.cgroup(id), engine: e}
	err := c.run(ctx, s)
	if err == nil && c.Cgroup.MemoryLimit() == 0 {
		err = errors.New("the kernel does not enforce memory limits; boot with cgroup_enable=memory")
	}
	if err != nil {
		err = errors.Join(err, c.Remove(context.WithoutCancel(ctx)))
		if fault.Is(err, fault.DiskFull) {
			return nil, err
		}
		return nil, fault.New(fault.StartFailed, "the workspace's container did not start: %v", err)
	}
	return c, nil
}

func (c *Container) run(ctx context.Context, s Spec) error {
	e := c.engine
	commands, err := c.Cgroup.Delegate(layout.FirstID)
	if err != nil {
		return err
	}
	users, finish, err := c.newUsers()
	if err != nil {
		return err
	}
	defer func() { _ = finish() }()
	container, err := e.Client.NewContainer(ctx, c.ID, containerd.WithNewSpec(e.specOptions(c.ID, s, commands, users)...),
		containerd.WithRuntime(e.programs.shim, &options.Options{
			BinaryName: e.programs.runc, Root: filepath.Join(e.RunDir, "runc"),
			// All workspaces have one root, to whom the kernel allows 200 keys. Seccomp keeps them from any keyring.
			NoNewKeyring: true,
		}))
	if err != nil {
		return err
	}
	unlock := e.lockShim(c.ID, true)
	task, err := container.NewTask(ctx, cio.NullIO, containerd.WithRootFS([]mount.Mount{s.root()}))
	unlock()
	if err != nil {
		return errors.Join(err, e.unmountLayers())
	}
	if err := errors.Join(finish(), c.track(task.Pid())); err != nil {
		return err
	}
	return task.Start(ctx)
}

// lockShim is held while a container joins or leaves the shim.
func (e *Engine) lockShim(id string, joins bool) (unlock func()) {
	e.shim.RLock()
	e.mu.Lock()
	delete(e.containers, id)
	shared := len(e.containers) > 0
	if shared && joins {
		e.containers[id] = true
	}
	e.mu.Unlock()
	if shared {
		return e.shim.RUnlock
	}
	e.shim.RUnlock()
	e.shim.Lock()
	return func() {
		defer e.shim.Unlock()
		e.mu.Lock()
		defer e.mu.Unlock()
		if joins {
			e.containers[id] = true
		} else if len(e.containers) == 0 {
			e.awaitShimExit()
		}
	}
}

// awaitShimExit waits for the shim to remove its socket, which is the last thing that it does.
func (e *Engine) awaitShimExit() {
	for range 200 {
		if sockets, _ := os.ReadDir(filepath.Join(e.RunDir, "s")); len(sockets) == 0 {
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (c *Container) track(pid uint32) error {
	fd, err := unix.PidfdOpen(int(pid), 0)
	if err != nil {
		return fmt.Errorf("watch process %d: %w", pid, err)
	}
	c.pid, c.init = int(pid), os.NewFile(uintptr(fd), "pidfd")
	return nil
}

// Containers finds the containers that an earlier run left, alive or not.
func (e *Engine) Containers(ctx context.Context) ([]*Container, error) {
	ctx = Context(ctx)
	known, err := e.Client.Containers(ctx)
	if err != nil {
		return nil, err
	}
	var found []*Container
	for _, container := range known {
		c := &Container{ID: container.ID(), Cgroup: e.cgroup(container.ID()), engine: e}
		found = append(found, c)
		task, err := container.Task(ctx, nil)
		if errdefs.IsNotFound(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		status, err := task.Status(ctx)
		if err != nil {
			return nil, err
		}
		e.containers[c.ID] = true
		if status.Status != containerd.Created && status.Status != containerd.Stopped {
			// If it ends just now, the container counts as dead, which it is.
			_ = c.track(task.Pid())
		}
	}
	// A container's cgroup is made before its entry.
	cgroups, _ := os.ReadDir(string(e.cgroup("").V2()))
	for _, dir := range cgroups {
		if id := dir.Name(); dir.IsDir() && !slices.ContainsFunc(found, func(c *Container) bool { return c.ID == id }) {
			found = append(found, &Container{ID: id, Cgroup: e.cgroup(id), engine: e})
		}
	}
	return found, nil
}

// Alive reports whether the guest is still there.
func (c *Container) Alive() bool {
	alive := false
	_ = c.withInit(func(fd int) error {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		alive = n <= 0
		return nil
	})
	return alive
}

func (c *Container) withInit(use func(pidfd int) error) error {
	raw, err := c.init.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

// SetLimits changes the limits of a running container.
func (c *Container) SetLimits(ctx context.Context, l *api.Limits) error {
	ctx, cancel := context.WithTimeout(Context(ctx), operationTime)
	defer cancel()
	container, err := c.engine.Client.LoadContainer(ctx, c.ID)
	if err != nil {
		return err
	}
	task, err := container.Task(ctx, nil)
	if err != nil {
		return err
	}
	return task.Update(ctx, containerd.WithResources(resources(l)))
}

// Remove ends every process and leaves only the disk. It can be repeated after a failure.
func (c *Container) Remove(ctx context.Context) error {
	if err := c.Halt(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(Context(ctx), operationTime)
	defer cancel()
	defer c.engine.removeStrayBundles(ctx)
	if err := c.engine.Client.ContainerService().Delete(ctx, c.ID); !errdefs.IsNotFound(err) {
		return err
	}
	return nil
}

// Halt is the part of Remove that writes nothing to the host's disk.
func (c *Container) Halt(ctx context.Context) error {
	c.engine.halting <- struct{}{}
	defer func() { <-c.engine.halting }()
	ctx, cancel := context.WithTimeout(Context(ctx), operationTime)
	defer cancel()
	if err := c.Cgroup.V2().Kill(ctx); err != nil {
		return err
	}
	_ = c.Cgroup.V2().Thaw()
	if err := c.deleteTask(ctx); err != nil && !errdefs.IsNotFound(err) {
		return err
	}
	if c.init != nil {
		_ = c.init.Close()
	}
	return c.Cgroup.Remove()
}

func (c *Container) deleteTask(ctx context.Context) error {
	e := c.engine
	e.mu.Lock()
	joined := e.containers[c.ID]
	e.mu.Unlock()
	if joined {
		defer e.lockShim(c.ID, false)()
	}
	container, err := e.Client.LoadContainer(ctx, c.ID)
	if err != nil {
		return err
	}
	task, err := container.Task(ctx, nil)
	if err != nil {
		return err
	}
	// The processes are dead, but the shim has to have noticed.
	exited, err := task.Wait(ctx)
	if err != nil {
		return err
	}
	<-exited
	_, err = task.Delete(ctx)
	return err
}
