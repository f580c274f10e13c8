package mcp

import (
	"context"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

// replyTime is how long input waits, by default, for a program that is busy with it.
const replyTime = 10 * time.Second

type (
	sessionArgs struct {
		where
		SessionID text `json:"session_id" help:"Which terminal. Default: the newest that this session opened."`
	}
	inputArgs struct {
		sessionArgs
		Input     text   `json:"input" required:"true" help:"What to type."`
		TimeoutMS number `json:"timeout_ms" help:"Answer after this long even if the program is still busy. Default: 10000."`
	}
	resizeArgs struct {
		sessionArgs
		Columns number `json:"columns" required:"true" help:"The width, from 1 to 1000."`
		Rows    number `json:"rows" required:"true" help:"The height, from 1 to 1000."`
	}
)

func (b *bridge) addTerminalTools() {
	addIn(b, "shell_provide_input", destroys, "Type a line and Enter into a terminal, and return its screen once the program waits again.",
		func(ctx context.Context, w *client.Workspace, a *inputArgs) (*reply, error) {
			return b.input(ctx, w, a, "\r")
		})
	addIn(b, "shell_send_raw", destroys, `Send keys to a terminal with nothing appended: \r is Enter, \u001b Escape, \u0004 Ctrl-D. Empty input only reads the screen.`,
		func(ctx context.Context, w *client.Workspace, a *inputArgs) (*reply, error) {
			return b.input(ctx, w, a, "")
		})
	addIn(b, "shell_resize", adds, "Change a terminal's size.", b.resize)
	addIn(b, "shell_interrupt", destroys, "Press Ctrl-C in a terminal.", b.interrupt)
}

func (b *bridge) openTerminal(ctx context.Context, w *client.Workspace, r *api.StartRequest, limit time.Duration) (*reply, error) {
	r.Terminal, r.Wait = client.DefaultTerminal(), client.UntilInputWait(min(limit, b.Patience))
	out, err := w.Tasks.Start(ctx, r)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.shared {
		b.terminals[w.Ref()] = out.GetTask().GetId()
	}
	return screen(out), nil
}

// session is empty when the bridge knows of no terminal there, and the guest then takes the member's only one.
func (b *bridge) session(ctx context.Context, w *client.Workspace, a sessionArgs) (string, error) {
	if a.SessionID != "" {
		return string(a.SessionID), nil
	}
	b.mu.Lock()
	id, known := b.terminals[w.Ref()]
	b.mu.Unlock()
	if known {
		return id, nil
	}
	s, err := w.Envs.Resolve(ctx, client.Empty)
	b.mu.Lock()
	id = b.terminals[s.GetEnv().GetId()]
	b.mu.Unlock()
	if id == "" && len(others(ctx, w, "")) > 0 {
		return "", fault.New(fault.TaskNotFound, "this session has no terminal here, and those that there are may be another agent's").
			Fix("open one with shell_exec and interactive, or give a session_id from shell_list")
	}
	return id, err
}

func screen(out *api.TaskOutput) *reply {
	s, status := out.GetScreen(), "running"
	if out.GetTask().GetExit() != nil {
		status = "completed"
	} else if s.GetInputWait() {
		status = "awaiting_input"
	}
	r := say("status: %s", status).block("", clipText(s.GetText(), pageBytes)).ending(out)
	if s.GetInputWait() {
		r.line("prompt_type: %s", s.GetPrompt().Word())
	}
	r.line("input_wait: %t", s.GetInputWait())
	if out.GetTask().GetExit() == nil {
		r.line("session_id: %s", out.GetTask().GetId())
	}
	return r
}

func (b *bridge) input(ctx context.Context, w *client.Workspace, a *inputArgs, suffix string) (*reply, error) {
	id, err := b.session(ctx, w, a.sessionArgs)
	if err != nil {
		return nil, err
	}
	out, err := w.Type(ctx, id, []byte(string(a.Input)+suffix), min(a.TimeoutMS.millis(replyTime), b.Patience))
	return screen(out), err
}

func (b *bridge) resize(ctx context.Context, w *client.Workspace, a *resizeArgs) (*reply, error) {
	id, err := b.session(ctx, w, a.sessionArgs)
	if err == nil {
		err = w.Resize(ctx, id, &api.TerminalSize{Columns: a.Columns.small(), Rows: a.Rows.small()})
	}
	return say("resized: %dx%d", a.Columns, a.Rows), err
}

func (b *bridge) interrupt(ctx context.Context, w *client.Workspace, a *sessionArgs) (*reply, error) {
	id, err := b.session(ctx, w, *a)
	if err != nil {
		return nil, err
	}
	out, err := w.Interrupt(ctx, id, 2*time.Second)
	return screen(out), err
}
