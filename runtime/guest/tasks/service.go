//go:build linux

// Package tasks runs a workspace's commands, terminals and code, and keeps
// their output. They are the guest's, so they outlive any client and meshd.
package tasks

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/code"
	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/guest/proc"
)

// Service implements api.TasksServer.
type Service struct {
	api.UnimplementedTasksServer
	accounts     *proc.Accounts
	ledger       *calls.Ledger
	interpreters *code.Interpreters
	table        table
	activity     activity
	oomKills     func() int64
	// Env is added to every command's environment, and Defaults where the image and the user have set nothing.
	Env, Defaults atomic.Pointer[[]string]
}

// New returns a service with no tasks.
func New(accounts *proc.Accounts, ledger *calls.Ledger) *Service {
	s := &Service{accounts: accounts, ledger: ledger, interpreters: &code.Interpreters{Spawner: accounts.Spawner}}
	s.table.byID, s.activity.log = map[string]*task{}, output.NewLog(0, activityBytes)
	// In its cgroup namespace, the root is the workspace's own.
	s.oomKills = cgroup.Path("/").OOMKills()
	s.Env.Store(new([]string))
	s.Defaults.Store(new([]string))
	return s
}

// Start implements api.TasksServer.
func (s *Service) Start(ctx context.Context, r *api.StartRequest) (*api.TaskOutput, error) {
	var t *task
	id, err := calls.Once(ctx, s.ledger, func() (_ string, err error) {
		if t, err = s.start(ctx, r); err != nil {
			return "", err
		}
		return t.id, nil
	})
	if err == nil && t == nil {
		t, err = s.table.find(id, "")
	}
	if err != nil {
		return nil, err
	}
	return t.await(ctx, r.GetWait())
}

// Read implements api.TasksServer.
func (s *Service) Read(ctx context.Context, r *api.ReadRequest) (*api.TaskOutput, error) {
	t, err := s.table.find(r.GetTask(), api.HeaderMember.Get(ctx))
	if err != nil {
		return nil, err
	}
	return t.await(ctx, r.GetWait())
}

// act does something to a task, once, and then waits as asked.
func (s *Service) act(ctx context.Context, id string, w *api.Wait, effect func(*task) error) (*api.TaskOutput, error) {
	id, err := calls.Once(ctx, s.ledger, func() (string, error) {
		t, err := s.table.find(id, api.HeaderMember.Get(ctx))
		if err != nil {
			return "", err
		}
		return t.id, effect(t)
	})
	if err != nil {
		return nil, err
	}
	return s.Read(ctx, &api.ReadRequest{Task: id, Wait: w})
}

// Input implements api.TasksServer.
func (s *Service) Input(ctx context.Context, r *api.InputRequest) (*api.TaskOutput, error) {
	return s.act(ctx, r.GetTask(), r.GetWait(), func(t *task) error {
		switch {
		case t.ended() && len(r.GetData()) > 0:
			return fault.New(fault.Conflict, "%s has ended, so it takes no input", t.id).Fix("start another")
		case t.ended():
			return nil
		case t.terminal != nil:
			return t.terminal.Type(calls.Lease(ctx), t.group, r.GetData(), r.GetKeyboard())
		case t.stdin == nil:
			return fault.New(fault.Conflict, "%s has no terminal and its stdin is closed", t.id).Fix("start it as interactive to type to it")
		}
		t.feeding.Lock()
		return t.feed(calls.Lease(ctx), r.GetData(), r.GetClose())
	})
}

// feed writes to stdin, for as long as the command takes to read it. It releases feeding.
func (t *task) feed(ctx context.Context, data []byte, thenClose bool) error {
	defer t.feeding.Unlock()
	if thenClose {
		defer t.stdin.Close()
	}
	_ = t.stdin.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = t.stdin.SetWriteDeadline(time.Now()) })()
	switch _, err := t.stdin.Write(data); {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return calls.ErrFenced
	case errors.Is(err, syscall.EPIPE), errors.Is(err, os.ErrClosed):
		return fault.New(fault.Conflict, "%s has closed its stdin", t.id)
	default:
		return err
	}
}

// Control implements api.TasksServer.
func (s *Service) Control(ctx context.Context, r *api.ControlRequest) (*api.TaskOutput, error) {
	return s.act(ctx, r.GetTask(), r.GetWait(), func(t *task) error {
		switch {
		case r.GetStop():
			t.stop(api.Exit_CAUSE_STOPPED, stopGrace)
		case r.GetDetach():
			t.mu.Lock()
			defer t.mu.Unlock()
			t.background, t.lossless = true, false
			t.changed.Raise()
		case r.GetResize() != nil && t.terminal == nil:
			return fault.New(fault.Conflict, "%s has no terminal to resize", t.id)
		case r.GetResize() != nil:
			return t.resize(ctx, r.GetResize())
		case t.ended():
		case r.GetHangUp():
			if p, ok := t.work.(*proc.Process); ok {
				p.Signal(syscall.SIGHUP)
			}
		case t.terminal != nil:
			return t.terminal.Type(calls.Lease(ctx), t.group, []byte{'C' & 0x1f}, true)
		default:
			t.work.Interrupt()
		}
		return nil
	})
}

// List implements api.TasksServer. It leaves out plain commands of which nothing runs.
func (s *Service) List(context.Context, *emptypb.Empty) (*api.TaskList, error) {
	list := &api.TaskList{}
	for _, t := range s.table.all() {
		t.mu.Lock()
		item := t.describe()
		t.mu.Unlock()
		item.Lingers = item.GetExit() != nil && t.group != "" && t.group.Populated()
		if item.GetExit() == nil || item.GetBackground() || item.GetTerminal() || item.GetLingers() {
			list.Items = append(list.Items, item)
		}
	}
	return list, nil
}

// Watch implements api.TasksServer.
func (s *Service) Watch(ctx context.Context, r *api.WatchRequest) (*api.Span, error) {
	ctx, cancel := context.WithTimeout(ctx, min(r.GetLimit().AsDuration(), api.ReattachWindow))
	defer cancel()
	return s.activity.read(ctx, r.GetOffset()), nil
}

// Busy reports whether a command runs, or a terminal does anything but wait.
func (s *Service) Busy() bool {
	return slices.ContainsFunc(s.table.all(), func(t *task) bool {
		return !t.ended() && (t.terminal == nil || !t.terminal.Waiting(t.group))
	})
}

// Awaited reports whether a foreground command runs, or has just ended and its client has yet to read how.
func (s *Service) Awaited() bool {
	const collectTime = 5 * time.Second
	return slices.ContainsFunc(s.table.all(), func(t *task) bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return !t.background && t.terminal == nil && !t.delivered && (t.exit == nil || time.Since(t.endedAt) < collectTime)
	})
}

// EndForeground ends the foreground commands that earlier leases started. Terminals
// stay for the next holder to look at: it is their input that is fenced.
func (s *Service) EndForeground(below uint64) {
	var ending sync.WaitGroup
	for _, t := range s.table.all() {
		t.mu.Lock()
		if t.exit == nil && t.token < below && !t.background && t.terminal == nil {
			ending.Go(func() {
				t.stop(api.Exit_CAUSE_LEASE_LOST, 0)
				select {
				case <-t.done:
				case <-time.After(stopGrace):
				}
			})
		}
		t.mu.Unlock()
	}
	ending.Wait()
}
