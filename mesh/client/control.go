package client

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

// stopTime is how long Stop waits to see the task's exit.
const stopTime = 5 * time.Second

// DefaultTerminal is the size of a terminal that no person looks at.
func DefaultTerminal() *api.TerminalSize { return &api.TerminalSize{Columns: 120, Rows: 40} }

// UntilInputWait asks for a terminal's screen as soon as its program waits, exits, or limit has passed.
func UntilInputWait(limit time.Duration) *api.Wait {
	return &api.Wait{Until: api.Wait_UNTIL_INPUT_WAIT, Limit: durationpb.New(limit)}
}

// Type sends keys to a terminal, and returns its screen as UntilInputWait does.
// With no keys it only looks, which needs no lease. Here and below, the empty
// task is the member's only terminal.
func (w *Workspace) Type(ctx context.Context, task string, keys []byte, limit time.Duration) (*api.TaskOutput, error) {
	if len(keys) == 0 {
		return w.Tasks.Read(ctx, &api.ReadRequest{Task: task, Wait: UntilInputWait(limit)})
	}
	return w.Tasks.Input(ctx, &api.InputRequest{Task: task, Data: keys, Wait: UntilInputWait(limit)})
}

// Interrupt is Ctrl-C. It returns as UntilInputWait does.
func (w *Workspace) Interrupt(ctx context.Context, task string, limit time.Duration) (*api.TaskOutput, error) {
	return w.Tasks.Control(ctx, &api.ControlRequest{Task: task, Action: &api.ControlRequest_Interrupt{Interrupt: true}, Wait: UntilInputWait(limit)})
}

// Resize changes a terminal's size. If its program waited for input, it returns when that has redrawn.
func (w *Workspace) Resize(ctx context.Context, task string, size *api.TerminalSize) error {
	_, err := w.Tasks.Control(ctx, &api.ControlRequest{Task: task, Action: &api.ControlRequest_Resize{Resize: size}})
	return err
}

// Stop ends a task and every process that it started.
func (w *Workspace) Stop(ctx context.Context, task string) (*api.TaskOutput, error) {
	return w.Tasks.Control(ctx, &api.ControlRequest{Task: task, Action: &api.ControlRequest_Stop{Stop: true}, Wait: &api.Wait{Limit: durationpb.New(stopTime)}})
}

// HangUp tells a task that its client has gone, as a dropped line would. What it has detached goes on.
func (w *Workspace) HangUp(ctx context.Context, task string) error {
	_, err := w.Tasks.Control(ctx, &api.ControlRequest{Task: task, Action: &api.ControlRequest_HangUp{HangUp: true}})
	return err
}

// Dial connects to HOST:PORT or a Unix socket from inside the workspace. The host "localhost" is either loopback address.
func (w *Workspace) Dial(ctx context.Context, address string) (conn *tunnel.Conn, err error) {
	err = pursue(ctx, func() (err error) {
		conn, err = tunnel.Dial(ctx, api.NewPortsClient(bound{w}).Forward, address)
		return err
	})
	return conn, err
}
