//go:build linux

// Package engine runs containers: it supervises a private containerd, and
// starts and removes the containers that workspaces live in.
package engine

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/kernelversion"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/engine/daemon"
)

const (
	namespace    = "meshd"
	restartPause = 200 * time.Millisecond
	stopTime     = 5 * time.Second
	// maxHalting is how many containers are ended at once. When a hundred exit together, their shim stalls for minutes.
	maxHalting = 8
)

// Options place one node's engine on its machine.
type Options struct {
	// Dir persists, and RunDir does not outlive a boot.
	Dir, RunDir string
	// Key tells this node's cgroups from those of other nodes.
	Key string
}

// Engine is a running containerd and a client of it.
type Engine struct {
	Options
	Client   *containerd.Client
	programs programs
	stop     context.CancelFunc
	stopped  chan struct{}
	halting  chan struct{}

	// All containers share a shim, which exits with the last of them. shim is
	// held exclusively while that may be happening, or the first is starting.
	shim       sync.RWMutex
	mu         sync.Mutex
	containers map[string]bool
}

type programs struct{ self, shim, guest, runc string }

// Checks examines whether this machine has what an engine needs.
func Checks() []fault.Finding {
	found, err := findPrograms()
	release, kernelErr := checkKernel()
	cgroups := "v1, with a v2 hierarchy"
	if cgroup.Unified() {
		cgroups = "v2"
	}
	return []fault.Finding{
		fault.Found("programs", found.runc+", meshd-shim and meshd-guest", err), fault.Found("kernel", release, kernelErr),
		fault.Found("cgroups", cgroups, cgroup.Check()),
	}
}

func checkKernel() (release string, _ error) {
	text, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	// Only root can try a mount.
	supported, _ := kernelversion.GreaterEqualThan(kernelversion.KernelVersion{Kernel: 5, Major: 19})
	if os.Geteuid() == 0 {
		supported, _ = overlayutils.SupportsIDMappedMounts()
	}
	if allowed, _ := os.ReadFile("/proc/sys/user/max_user_namespaces"); len(allowed) == 0 || string(allowed) == "0\n" {
		return "", fault.New(fault.Setup, "user namespaces are off").Fix("run `sudo sysctl user.max_user_namespaces=65536`")
	}
	if !supported {
		return "", fault.New(fault.Setup, "this kernel cannot mount id-mapped overlays, which workspaces need").
			Fix("use Linux 5.19 or later, or join with --device")
	}
	return "Linux " + strings.TrimSpace(string(text)) + ", with user namespaces and id-mapped overlays", nil
}

func findPrograms() (p programs, err error) {
	if p.runc, err = exec.LookPath("runc"); err != nil {
		return p, fault.New(fault.Setup, "runc is not installed").Fix("run `sudo apt install runc`")
	}
	if p.self, err = os.Executable(); err != nil {
		return p, err
	}
	dir := filepath.Dir(p.self)
	p.shim, p.guest = filepath.Join(dir, "meshd-shim"), filepath.Join(dir, "meshd-guest")
	for _, path := range []string{p.shim, p.guest} {
		if _, err := os.Stat(path); err != nil {
			return p, fault.New(fault.Setup, "%s is not beside meshd in %s", filepath.Base(path), dir).
				Fix("install all four programs with `make install`")
		}
	}
	return p, nil
}

// Start starts containerd, and returns once it answers.
func Start(o Options) (_ *Engine, err error) {
	e := &Engine{Options: o, stopped: make(chan struct{}), halting: make(chan struct{}, maxHalting), containers: map[string]bool{}}
	if e.programs, err = findPrograms(); err != nil {
		return nil, err
	}
	if err := e.installGuest(); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	e.stop = stop
	first := make(chan error, 1)
	go e.supervise(ctx, first)
	if err = <-first; err == nil {
		e.Client, err = containerd.New(daemon.Socket(o.RunDir), containerd.WithDefaultNamespace(namespace),
			// A call made while containerd restarts waits for it.
			containerd.WithCallOpts([]grpc.CallOption{grpc.WaitForReady(true)}))
	}
	if err != nil {
		stop()
		<-e.stopped
		return nil, err
	}
	return e, nil
}

// installGuest makes the copy that workspaces run, which any user in them can
// read whatever the installed one's mode and file system.
func (e *Engine) installGuest() error {
	data, err := os.ReadFile(e.programs.guest)
	if err != nil {
		return err
	}
	e.programs.guest = filepath.Join(e.Dir, "meshd-guest")
	if old, _ := os.ReadFile(e.programs.guest); string(old) == string(data) {
		return nil
	}
	return renameio.WriteFile(e.programs.guest, data, 0o755, renameio.WithStaticPermissions(0o755))
}

func (e *Engine) supervise(ctx context.Context, first chan<- error) {
	defer close(e.stopped)
	// The child is signalled when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for ctx.Err() == nil {
		cmd, err := e.spawn(ctx)
		if first != nil {
			first <- err
			first = nil
		}
		if err == nil {
			err = cmd.Wait()
		}
		if ctx.Err() == nil {
			slog.Warn("containerd ended, and is being started again", "error", err)
			time.Sleep(restartPause)
		}
	}
}

func (e *Engine) spawn(ctx context.Context) (*exec.Cmd, error) {
	ready, readyEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ready.Close()
	// Through /proc, it is this very program even after an upgrade has replaced the file.
	cmd := exec.CommandContext(ctx, "/proc/self/exe", daemon.Command, filepath.Join(e.Dir, "containerd"), e.RunDir)
	cmd.Args[0], cmd.Dir = e.programs.self, "/"
	// The shim mounts image layers under XDG_RUNTIME_DIR on the way to a root.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "XDG_RUNTIME_DIR=" + filepath.Join(e.RunDir, "mounts")}
	cmd.Stderr, cmd.ExtraFiles = os.Stderr, []*os.File{readyEnd}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setsid: true}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, stopTime
	if err := errors.Join(cmd.Start(), readyEnd.Close()); err != nil {
		return nil, err
	}
	if said, _ := io.ReadAll(ready); len(said) == 0 {
		return nil, fault.New(fault.Setup, "containerd did not start: %v", cmd.Wait()).Fix("the node's log has its reason")
	}
	return cmd, nil
}

// Context prepares a context for calls to containerd.
func Context(ctx context.Context) context.Context { return namespaces.WithNamespace(ctx, namespace) }

// Close stops containerd. Containers keep running.
func (e *Engine) Close() error {
	err := e.Client.Close()
	e.stop()
	<-e.stopped
	return err
}

// Vacate removes the parent of the containers' cgroups, and their shim, once they are all gone.
func (e *Engine) Vacate() error {
	if err := e.cgroup("").Remove(); err != nil {
		return err
	}
	return e.endStrayShim()
}

func (e *Engine) cgroup(container string) cgroup.Path {
	return cgroup.Path(filepath.Join("/meshd-"+e.Key, container))
}
