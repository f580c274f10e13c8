//go:build linux

package workspaces

import (
	"context"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// gateTime is how long a call waits for a move or a restore.
const gateTime = 10 * time.Minute

// ErrMoved is the answer to a call that has not begun, for a workspace that another host runs.
var ErrMoved = fault.New(fault.Moved, "the workspace has moved to another host").Fix("try again")

var errBusy = fault.New(fault.Conflict, "the workspace is being moved or restored").Fix("try again when that is over")

// Shut makes calls wait, and keeps the workspace from starting, until reopen is called.
func (w *Workspace) Shut() (reopen func(), _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.gate != nil {
		return nil, errBusy
	}
	w.gate = make(chan struct{})
	return w.reopen, nil
}

func (w *Workspace) reopen() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.gate != nil {
		close(w.gate)
	}
	w.gate = nil
}

func await(ctx context.Context, gate <-chan struct{}) error {
	select {
	case <-gate:
		return nil
	case <-time.After(gateTime):
		return errBusy
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Leave stops the workspace for a move, durably: after a crash too, it is not served until Stay or GiveUp.
func (w *Workspace) Leave(ctx context.Context, move string) error {
	if _, err := w.Shut(); err != nil {
		return err
	}
	if err := w.change(func(r *api.HostedEnv) { r.Leaving = move }); err != nil {
		w.reopen()
		return err
	}
	return w.Stop(ctx)
}

// Stay undoes Leave, once the move is known to have been called off.
func (w *Workspace) Stay() error {
	if w.Record().GetLeaving() == "" {
		return nil
	}
	err := w.change(func(r *api.HostedEnv) { r.Leaving = "" })
	if err == nil {
		w.reopen()
	}
	return err
}

func (w *Workspace) isShut() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.gate != nil
}
