package mcp

import (
	"context"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	defaultTimeout = 30 * time.Second
	// firstWait is short so that a call which the client cancels knows which task to stop.
	firstWait = time.Second
)

type (
	execArgs struct {
		where
		Command     text   `json:"command" required:"true" help:"The shell command to run."`
		TimeoutMS   number `json:"timeout_ms" help:"End it and all that it started after this long. Default: 30000, and no limit in the background. An interactive one is not ended, only answered."`
		Interactive flag   `json:"interactive" help:"Run it on a terminal, and return as soon as it waits for input."`
		Background  flag   `json:"run_in_background" help:"Return a task_id at once. For servers and long builds."`
		HeadLines   number `json:"head_lines" help:"Show only this many lines from the start."`
		TailLines   number `json:"tail_lines" help:"Show only this many lines from the end."`
		Cwd         text   `json:"cwd" help:"The directory to run in. Default: the project's, else the user's home."`
		Stdin       text   `json:"stdin" help:"Text for its standard input, which is otherwise closed."`
	}
	taskArgs struct {
		where
		TaskID text `json:"task_id" required:"true" help:"The task's id."`
	}
	outputArgs struct {
		taskArgs
		Cursor text   `json:"cursor" help:"Read on from here: the cursor of an earlier result, or 0 for the start. Default: show both ends."`
		WaitMS number `json:"wait_ms" help:"Wait up to this long for it to end or, with a cursor, for new output."`
	}
	codeArgs struct {
		where
		Language  text   `json:"language" required:"true" help:"python, javascript, bash, typescript, r or java."`
		Code      text   `json:"code" required:"true" help:"The source to run."`
		Reset     flag   `json:"reset" help:"Discard the interpreter's state first."`
		TimeoutMS number `json:"timeout_ms" help:"Interrupt it after this long. Default: 30000."`
	}
)

func (b *bridge) addShellTools() {
	addIn(b, "shell_exec", destroys, "Run a command in the workspace, in a fresh shell. A non-zero exit is a result, not an error.", b.exec)
	add(b, "shell_task_output", reads, "Read a task's output and status, or wait for it.", b.taskOutput)
	add(b, "shell_task_stop", destroys, "End a task or a terminal, and every process that it started.", b.taskStop)
	addIn(b, "shell_list", reads, "List the workspace's background tasks and terminals.", listTasks)
	addIn(b, "code_run", destroys, "Run code. Python and JavaScript keep their variables between runs and return the last value; matplotlib figures come back as images.", b.runCode)
}

func (b *bridge) exec(ctx context.Context, w *client.Workspace, a *execArgs) (*reply, error) {
	r := &api.StartRequest{Shell: string(a.Command), Cwd: string(a.Cwd), Stdin: []byte(a.Stdin), Background: bool(a.Background)}
	switch {
	case a.Command == "":
		return nil, fault.New(fault.Invalid, "command is empty").Fix("give a shell command")
	case bool(a.Interactive && a.Background):
		return nil, fault.New(fault.Invalid, "interactive and run_in_background conflict").Fix("set one: an interactive command goes on between calls anyway")
	case bool(a.Interactive):
		return b.openTerminal(ctx, w, r, a.TimeoutMS.millis(defaultTimeout))
	case bool(a.Background):
		if a.TimeoutMS > 0 {
			r.Timeout = durationpb.New(a.TimeoutMS.millis(0))
		}
		out, err := w.Tasks.Start(ctx, r)
		return say("task_id: %s", out.GetTask().GetId()), err
	}
	r.Timeout = durationpb.New(a.TimeoutMS.millis(defaultTimeout))
	var asked window
	if a.HeadLines+a.TailLines > 0 {
		asked = window{askedBytes, int(a.HeadLines.small()), askedBytes, int(a.TailLines.small())}
	}
	return b.runToEnd(ctx, w, r, asked)
}

func (b *bridge) runCode(ctx context.Context, w *client.Workspace, a *codeArgs) (*reply, error) {
	return b.runToEnd(ctx, w, &api.StartRequest{
		Code:    &api.Code{Language: string(a.Language), Source: string(a.Code), Fresh: bool(a.Reset)},
		Timeout: durationpb.New(a.TimeoutMS.millis(defaultTimeout)),
	}, window{})
}

// bothEnds asks for a little more of each end than a window can show.
func bothEnds(limit time.Duration, w window) *api.Wait {
	bytes := uint32(max(pageBytes, w.headBytes) + 8)
	return &api.Wait{Limit: durationpb.New(limit), HeadBytes: bytes, TailBytes: bytes}
}

// runToEnd hands a command that outlasts the client's patience over as a background task.
func (b *bridge) runToEnd(ctx context.Context, w *client.Workspace, r *api.StartRequest, asked window) (*reply, error) {
	deadline := time.Now().Add(b.Patience)
	r.Wait = bothEnds(min(firstWait, b.Patience), asked)
	out, err := w.Tasks.Start(context.WithoutCancel(ctx), r)
	if err != nil {
		return nil, err
	}
	id := out.GetTask().GetId()
	if out.GetTask().GetExit() == nil {
		out, err = w.Tasks.Read(ctx, &api.ReadRequest{Task: id, Wait: bothEnds(time.Until(deadline), asked)})
	}
	if err != nil && ctx.Err() != nil {
		// The client has cancelled the call, as a person would press Ctrl-C.
		_, _ = w.Tasks.Control(context.WithoutCancel(ctx), &api.ControlRequest{Task: id, Action: &api.ControlRequest_Stop{Stop: true}})
	}
	if err == nil && out.GetTask().GetExit() == nil {
		out, err = w.Tasks.Control(ctx, &api.ControlRequest{Task: id, Action: &api.ControlRequest_Detach{Detach: true}, Wait: bothEnds(0, asked)})
	}
	if err != nil {
		return nil, err
	}
	result := say("status: completed")
	if exit := out.GetTask().GetExit(); exit == nil {
		result = stillRunning(id)
	} else if exit.GetCause() == api.Exit_CAUSE_TIMEOUT {
		result = say("status: timeout")
	}
	truncated := result.overview(out, asked, outputBudget(out))
	return result.ending(out).block("", truncated), nil
}

// outputBudget leaves room for a value or a traceback.
func outputBudget(out *api.TaskOutput) int {
	return pageBytes - min(pageBytes/2, len(out.GetResult().GetValue())+len(out.GetResult().GetError().GetTraceback()))
}

// ending adds how a task ended, if it has.
func (r *reply) ending(out *api.TaskOutput) *reply {
	result, exit := out.GetResult(), out.GetTask().GetExit()
	r.block("result: ", clipText(result.GetValue(), pageBytes/2))
	if e := result.GetError(); e != nil {
		r.line("error: %s: %s", e.GetName(), clipText(e.GetMessage(), 500)).block("traceback: ", clipText(e.GetTraceback(), pageBytes/2))
	}
	for _, png := range result.GetFigures() {
		r.images = append(r.images, &sdk.ImageContent{MIMEType: "image/png", Data: png})
	}
	if n := len(result.GetFigures()); n > 0 {
		r.line("figures: %d, attached as images", n)
	}
	if exit != nil {
		r.line("exit_code: %d", exit.GetCode()).block("ended: ", exit.Explain())
	}
	if result.GetStateLost() {
		r.line("note: the interpreter ended, so what earlier runs defined is gone")
	}
	return r
}

func (b *bridge) taskOutput(ctx context.Context, a *outputArgs) (*reply, error) {
	limit := min(a.WaitMS.millis(0), b.Patience)
	if isJob(a.TaskID) {
		return b.jobs.output(ctx, a.TaskID, limit)
	}
	w, err := b.workspace(ctx, a.environment())
	if err != nil {
		return nil, err
	}
	wait := bothEnds(limit, window{})
	var from cursor
	if a.Cursor != "" {
		if from, err = parseCursor(a.Cursor); err != nil {
			return nil, err
		}
		wait.Until, wait.TailBytes, wait.StdoutOffset, wait.StderrOffset = api.Wait_UNTIL_OUTPUT, 0, from.stdout, from.stderr
	}
	out, err := w.Tasks.Read(ctx, &api.ReadRequest{Task: string(a.TaskID), Wait: wait})
	if err != nil {
		return nil, err
	}
	r, running := say("status: completed"), out.GetTask().GetExit() == nil
	if running {
		r = say("status: running")
	}
	if a.Cursor == "" {
		truncated := r.overview(out, window{}, outputBudget(out))
		if r.ending(out).block("", truncated); running {
			r.line("cursor: %s", cursor{out.GetStdout().GetSize(), out.GetStderr().GetSize()})
		}
		return r, nil
	}
	next, more := r.onward(out, from)
	if more {
		return r.line("cursor: %s", next).line("next: there is more; call again with this cursor"), nil
	}
	return r.ending(out).line("cursor: %s", next), nil
}

func (b *bridge) taskStop(ctx context.Context, a *taskArgs) (*reply, error) {
	stopped := say("task stopped")
	if isJob(a.TaskID) {
		j, err := b.jobs.find(a.TaskID)
		if err == nil {
			j.cancel()
		}
		return stopped, err
	}
	w, err := b.workspace(ctx, a.environment())
	if err != nil {
		return nil, err
	}
	if a.TaskID == "" {
		return nil, fault.New(fault.Invalid, "task_id is empty").Fix("shell_list shows the tasks")
	}
	_, err = w.Stop(ctx, string(a.TaskID))
	return stopped, err
}

func listTasks(ctx context.Context, w *client.Workspace, _ *where) (*reply, error) {
	list, err := w.Tasks.List(ctx, client.Empty)
	items, r := list.GetItems(), &reply{}
	if len(items) == 0 {
		r.line("no tasks or terminals")
	}
	// What runs comes first, and the newest first within each part.
	for _, running := range []bool{true, false} {
		for i := len(items) - 1; i >= 0; i-- {
			t := items[i]
			if running != (t.GetExit() == nil || t.GetLingers()) {
				continue
			}
			if len(r.text) > pageBytes {
				return r.line("truncated: older ones are left out"), err
			}
			r.line("%s  %s  %s  member=%s  command=%.100q", t.GetId(), t.Kind(), t.State(), t.GetMember(), t.GetCommand())
		}
	}
	return r, err
}
