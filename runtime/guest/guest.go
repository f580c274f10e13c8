//go:build linux

// Package guest is PID 1 of a workspace. It owns the processes, terminals and
// logs in there, and serves the workspace's part of the API to its host.
package guest

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/pkg/sftp"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/socket"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/runtime/guest/agents"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/files"
	"github.com/meshd-project/meshd/runtime/guest/network"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/guest/project"
	"github.com/meshd-project/meshd/runtime/guest/tasks"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	// haltGrace is how long processes get to save their work when the workspace stops.
	haltGrace = 2 * time.Second
	restTime  = 3 * time.Second
	maxProcs  = 4
	openFiles = 65536
)

type guest struct {
	api.UnimplementedGuestServer
	ledger  *calls.Ledger
	fence   calls.Fence
	tasks   *tasks.Service
	project *project.Service
	agents  *agents.Service
	// rest gives memory back once calls have stopped.
	rest *time.Timer
}

// Serve runs the guest until the workspace is killed. The user and the directory are the image's.
func Serve(user, dir string) error {
	if os.Getpid() != 1 {
		return errors.New("meshd-guest runs only as PID 1 of a workspace, which meshd starts")
	}
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), maxProcs))
	unix.Umask(0o022)
	debug.SetGCPercent(300)
	if files := (unix.Rlimit{}); unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: min(files.Max, openFiles), Max: min(files.Max, 16*openFiles)})
	}
	// Nothing reads the guest's stderr, and the host would not trust it.
	if log, err := os.OpenFile(layout.Dir+"/crash.log", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); err == nil {
		_ = errors.Join(unix.Dup3(int(log.Fd()), 2, 0), log.Close())
	}
	// A stray `kill 1` must not end the workspace. Ignoring the signals would pass that on to every command.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGABRT, unix.SIGPIPE)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: layout.Socket})
	if err != nil {
		return err
	}
	network.UseGateway()
	accounts := &proc.Accounts{Spawner: proc.NewSpawner(), ImageUser: user, ImageDir: dir, ImageEnv: os.Environ()}
	g := &guest{ledger: calls.NewLedger(), rest: time.AfterFunc(restTime, shrink)}
	g.tasks = tasks.New(accounts, g.ledger)
	g.project = project.New(accounts, g.ledger, g.tasks.StartBackground)
	g.agents = agents.New(accounts, g.ledger, g.tasks, g.project)
	g.project.RunTrees = g.agents.Trees
	g.fence.End = func(below uint64) {
		g.agents.EndBefore(below)
		g.tasks.EndForeground(below)
	}
	go func() {
		// So that the first command finds it ready.
		if u, err := accounts.User(""); err == nil {
			accounts.Env(u)
		}
	}()
	server := grpc.NewServer(api.ServerOptions(grpc.UnaryInterceptor(g.unary), grpc.StreamInterceptor(g.stream), grpc.NumStreamWorkers(1))...)
	api.RegisterGuestServer(server, g)
	api.RegisterTasksServer(server, g.tasks)
	api.RegisterFilesServer(server, &files.Service{Accounts: accounts, Ledger: g.ledger})
	api.RegisterProjectsServer(server, g.project)
	api.RegisterAgentsServer(server, g.agents)
	api.RegisterPortsServer(server, network.Ports{})
	return server.Serve(hostOnly{listener})
}

// shrink collects twice, since a sync.Pool outlasts one collection.
func shrink() {
	runtime.GC()
	debug.FreeOSMemory()
}

// hostOnly refuses the workspace's own processes, which would otherwise get root and pass the fence.
type hostOnly struct{ *net.UnixListener }

func (l hostOnly) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if pid, err := layout.PeerPID(conn); err == nil && pid == 0 {
			return socket.Tune(conn), nil
		}
		_ = conn.Close()
	}
}

func (g *guest) Boot(context.Context, *emptypb.Empty) (*api.BootInfo, error) {
	return &api.BootInfo{BootId: g.ledger.BootID, Remembers: durationpb.New(g.ledger.Remembers()), Busy: g.tasks.Busy(), Awaited: g.tasks.Awaited()}, nil
}

func (g *guest) Configure(_ context.Context, c *api.GuestConfig) (*emptypb.Empty, error) {
	g.tasks.Env.Store(new(append(c.GetEnv(), project.GitVariable, "MESHD_ENV_ID="+c.GetEnvId(), "MESHD_ENV_NAME="+c.GetEnvName())))
	// This limit counts by user, so a fork bomb stops short of the cgroup's and leaves the guest its threads.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NPROC, &limit) == nil {
		limit.Cur = min(limit.Max, uint64(c.GetLimits().GetProcesses()))
		_ = unix.Setrlimit(unix.RLIMIT_NPROC, &limit)
	}
	network.NameHost(c.GetEnvName())
	g.project.Configure(c)
	g.agents.Configure(c)
	return &emptypb.Empty{}, nil
}

func (g *guest) Trust(_ context.Context, a *api.Authorities) (*emptypb.Empty, error) {
	g.tasks.Defaults.Store(new(network.Trust(a.GetPem())))
	return &emptypb.Empty{}, nil
}

// Fence has nothing to do itself: admitting the call has ended the former holder's work.
func (*guest) Fence(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, nil
}

func (g *guest) Halt(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	g.agents.Halt()
	proc.KillAll(proc.Commands, haltGrace)
	return &emptypb.Empty{}, files.SyncAll()
}

// PrintEnviron is how a login shell reports its environment to the guest.
func PrintEnviron() error {
	_, err := os.Stdout.WriteString(strings.Join(os.Environ(), "\x00"))
	return err
}

// ServeSFTP serves the files of whoever runs it, on stdin and stdout.
func ServeSFTP() error {
	server, err := sftp.NewServer(tunnel.Over(os.Stdin, os.Stdout))
	if err != nil {
		return err
	}
	if err := server.Serve(); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}
