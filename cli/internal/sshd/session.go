package sshd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	// OwnUser is the login name that stands for the workspace's own user.
	OwnUser = "default"
	// exitFailed is ssh's own code for a command that did not run.
	exitFailed = 255
	hangUpTime = 5 * time.Second
)

// session is one command or shell.
type session struct {
	*Server
	channel ssh.Channel
	request api.StartRequest
	// size is the terminal's latest.
	size atomic.Pointer[api.TerminalSize]
	// resized tells followSize to look again.
	resized chan struct{}
}

func (s *Server) session(ctx context.Context, opening ssh.NewChannel, user string) {
	channel, requests, err := opening.Accept()
	if err != nil {
		return
	}
	t := &session{Server: s, channel: channel, resized: make(chan struct{}, 1)}
	if user != OwnUser {
		t.request.User = user
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = channel.Close() })
	begun := false
	for request := range requests {
		ok, begins := false, false
		if request.Type == "window-change" {
			ok = t.resize(request.Payload)
		} else if !begun {
			ok, begins = t.prepare(request)
		}
		if _ = request.Reply(ok, nil); begins {
			begun = true
			running.Go(func() { t.run(ctx) })
		}
	}
}

func terminalSize(columns, rows uint32) *api.TerminalSize {
	if columns == 0 || rows == 0 {
		return client.DefaultTerminal()
	}
	return &api.TerminalSize{Columns: min(columns, api.MaxTerminalSide), Rows: min(rows, api.MaxTerminalSide)}
}

// prepare takes a request that comes before the command runs, and says whether that is to run now.
func (t *session) prepare(request *ssh.Request) (ok, begins bool) {
	var text struct{ Value string }
	var variable struct{ Name, Value string }
	var pty struct {
		Term          string
		Columns, Rows uint32
		Rest          []byte `ssh:"rest"`
	}
	switch kind, r := request.Type, &t.request; {
	case kind == "pty-req" && ssh.Unmarshal(request.Payload, &pty) == nil:
		r.Terminal = terminalSize(pty.Columns, pty.Rows)
		return true, false
	case kind == "env" && ssh.Unmarshal(request.Payload, &variable) == nil:
		// The client's locale, which ssh sends unasked, is seldom installed in an image.
		if variable.Name != "LANG" && !strings.HasPrefix(variable.Name, "LC_") {
			r.Env = append(r.Env, variable.Name+"="+variable.Value)
		}
		return true, false
	case kind == "shell" && r.GetTerminal() == nil:
		r.Shell = `exec "$0"`
	case kind == "shell":
	case kind == "exec" && ssh.Unmarshal(request.Payload, &text) == nil:
		r.Shell = cmp.Or(text.Value, ":")
	case kind == "subsystem" && ssh.Unmarshal(request.Payload, &text) == nil && text.Value == "sftp":
		r.Argv = []string{api.GuestProgram, api.SFTPCommand}
	default:
		return false, false
	}
	return true, true
}

func (t *session) resize(payload []byte) bool {
	var size struct{ Columns, Rows, Width, Height uint32 }
	if ssh.Unmarshal(payload, &size) != nil {
		return false
	}
	t.size.Store(terminalSize(size.Columns, size.Rows))
	select {
	case t.resized <- struct{}{}:
	default:
	}
	return true
}

// followSize skips the sizes that a window has passed through while the program redrew.
func (t *session) followSize(ctx context.Context, task string) {
	for {
		select {
		case <-t.resized:
			_ = t.Workspace.Resize(ctx, task, t.size.Load())
		case <-ctx.Done():
			return
		}
	}
}

func (t *session) run(ctx context.Context) {
	defer t.channel.Close()
	stdout := io.Writer(t.channel)
	if t.request.GetTerminal() != nil {
		stdout = t.Viewer(stdout)
	}
	// A client that leaves at once must not keep the task's id from being learnt.
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	var started *api.Task
	out, err := t.Workspace.Run(running, &t.request, client.Streams{Stdin: t.channel, Stdout: stdout, Stderr: t.channel.Stderr(), Started: func(task *api.Task) {
		started = task
		go t.followSize(ctx, task.GetId())
		context.AfterFunc(ctx, cancel)
	}})
	status, complaint := out.GetTask().GetExit().GetCode(), out.GetTask().GetExit().Explain()
	if err != nil {
		status, complaint = exitFailed, fault.From(err).Error()
		if started != nil && !fault.Is(err, fault.LeaseHeld, fault.LeaseNotHeld) {
			leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), hangUpTime)
			defer cancel()
			_ = t.Workspace.HangUp(leaving, started.GetId())
		}
	}
	if complaint != "" {
		fmt.Fprintf(t.channel.Stderr(), "meshctl: %s\r\n", app.Clean(complaint))
	}
	_ = t.channel.CloseWrite()
	_, _ = t.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(status)}))
}
