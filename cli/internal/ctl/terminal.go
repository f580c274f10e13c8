package ctl

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/term"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	// replyTime is how long a command waits for a terminal's program to want input again.
	replyTime = 10 * time.Second
	// detachKey is Ctrl-].
	detachKey = 0x1d
	// sizePause is how often the window's size is looked at. Windows has no signal for it.
	sizePause = 100 * time.Millisecond
)

func terminalCommands() []*command {
	session := func() flags {
		return flags{envFlag(), text("session", "the terminal `ID`, if you have more than one")}
	}
	return []*command{
		{
			Name: "connect", Usage: "open a terminal in a workspace; Ctrl-] leaves it running", Example: "meshctl connect -e api", Run: online(connect),
			Flags: append(startFlags(), text("shell", "run `COMMAND` instead of a shell"), text("session", "attach to the terminal `ID`, such as an agent's")),
		},
		{
			Name: "watch", Usage: "replay and follow all that runs in a workspace, read-only", Example: "meshctl watch -e api --typing-delay 20ms", Run: online(watch),
			Flags: flags{envFlag(), text("session", "only the task or terminal `ID`"), duration("typing-delay", "show commands as if typed, a key each `DURATION`", "0s")},
		},
		{
			Name: "input", Args: "TEXT", Usage: "type a line into a terminal, and print its screen once it waits again", Example: "meshctl input 'print(6 * 7)'",
			Flags: append(session(), toggle("raw", "append no Enter; empty text then only reads the screen")),
			Run: online(func(c *call) (result, error) {
				out, err := c.inside().Type(c.Ctx(), c.String("session"), []byte(c.Arg(0)+when(!c.Bool("raw"), "\r")), replyTime)
				return c.screen(out), err
			}),
		},
		{Name: "resize", Args: "COLUMNS ROWS", Usage: "change a terminal's size", Example: "meshctl resize 200 50", Flags: session(), Run: online(resize)},
		{
			Name: "interrupt", Usage: "press Ctrl-C in a terminal", Example: "meshctl interrupt", Flags: session(),
			Run: online(func(c *call) (result, error) {
				out, err := c.inside().Interrupt(c.Ctx(), c.String("session"), 2*time.Second)
				return c.screen(out), err
			}),
		},
	}
}

func (c *call) screen(out *api.TaskOutput) result {
	s := out.GetScreen()
	v := struct {
		TaskId, Screen, Prompt string
		InputWait              bool
		ExitCode               *int32
	}{out.GetTask().GetId(), s.GetText(), when(s.GetInputWait(), s.GetPrompt().Word()), s.GetInputWait(), exitCode(out.GetTask())}
	state := when(v.InputWait, "waits for input") + when(!v.InputWait, "is busy")
	if v.ExitCode != nil {
		state = fmt.Sprint("has exited with ", *v.ExitCode)
	}
	var text bytes.Buffer
	for line := range bytes.Lines([]byte(v.Screen)) {
		text.WriteString(app.Clean(string(bytes.TrimSuffix(line, []byte("\n")))) + "\n")
	}
	return result{Data: v, Text: text.String() + app.Say(nil, "[%s %s]", v.TaskId, state).Text}
}

func resize(c *call) (result, error) {
	columns, badColumns := strconv.ParseUint(c.Arg(0), 10, 32)
	rows, badRows := strconv.ParseUint(c.Arg(1), 10, 32)
	if badColumns != nil || badRows != nil {
		return result{}, fault.New(fault.Usage, "the size is not two numbers").Fix("write `meshctl resize 200 50`")
	}
	err := c.inside().Resize(c.Ctx(), c.String("session"), &api.TerminalSize{Columns: uint32(columns), Rows: uint32(rows)})
	return app.Say(struct{ Columns, Rows uint64 }{columns, rows}, "resized: %dx%d", columns, rows), err
}

func windowSize() (columns, rows uint32) {
	width, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || width < 1 || height < 1 {
		return 80, 24
	}
	return uint32(min(width, api.MaxTerminalSide)), uint32(min(height, api.MaxTerminalSide))
}

var errDetached = errors.New("detached")

// keyboard is stdin until the detach key.
type keyboard struct{ detach func(error) }

func (k keyboard) Read(buffer []byte) (int, error) {
	n, err := os.Stdin.Read(buffer)
	if err != nil || bytes.IndexByte(buffer[:n], detachKey) >= 0 {
		k.detach(errDetached)
		return 0, io.EOF
	}
	return n, nil
}

func connect(c *call) (result, error) {
	if !app.IsTerminal(os.Stdin) || c.Format() != app.Text {
		return result{}, fault.New(fault.Usage, "connect needs a terminal").Fix("in a script, use `meshctl exec`")
	}
	w, task := c.inside(), c.String("session")
	if task == "" {
		r := c.startRequest()
		r.Shell, r.Terminal = c.String("shell"), &api.TerminalSize{}
		r.Terminal.Columns, r.Terminal.Rows = windowSize()
		out, err := w.Tasks.Start(c.Ctx(), r)
		if err != nil {
			return result{}, err
		}
		task = out.GetTask().GetId()
	}
	// This also takes the lease, so that a refusal comes before the screen is taken over.
	size := &api.TerminalSize{}
	size.Columns, size.Rows = windowSize()
	if err := w.Resize(c.Ctx(), task, size); err != nil && c.IsSet("session") {
		return result{}, err
	}
	c.warnOfTasks(w.Inherited(c.Ctx()))
	out, err := c.takeOver(w, task, size)
	if errors.Is(err, errDetached) {
		return app.Say(nil, "left it running; `meshctl connect -e %s --session %s` goes back", w.Ref(), task), nil
	} else if err != nil {
		return result{}, err
	}
	return result{}, exitError(out.GetTask().GetExit())
}

// takeOver gives this terminal to a task, and restores it afterwards.
func (c *call) takeOver(w *client.Workspace, task string, size *api.TerminalSize) (*api.TaskOutput, error) {
	interruptible, stop := c.interruptible()
	defer stop()
	ctx, detach := context.WithCancelCause(interruptible)
	defer detach(nil)
	cooked, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return nil, err
	}
	defer func() { _ = term.Restore(int(os.Stdin.Fd()), cooked) }()
	go func() {
		for ; ctx.Err() == nil; time.Sleep(sizePause) {
			if columns, rows := windowSize(); columns != size.GetColumns() || rows != size.GetRows() {
				size = &api.TerminalSize{Columns: columns, Rows: rows}
				_ = w.Resize(ctx, task, size)
			}
		}
	}()
	view := &viewer{out: c.Stdout}
	out, err := w.Attach(ctx, task, client.Streams{Stdin: keyboard{detach}, Stdout: view, Stderr: view})
	if err != nil {
		view.restore()
	}
	return out, err
}

func watch(c *call) (result, error) {
	if c.Format() != app.Text {
		return result{}, fault.New(fault.Usage, "watch is for people").Fix("in a script, use `meshctl task output --follow -o ndjson`")
	}
	ctx, stop := c.interruptible()
	defer stop()
	w, view := c.inside(), &viewer{out: c.Stdout, readOnly: true, typingDelay: c.Duration("typing-delay"), stop: ctx.Done()}
	var err error
	if c.IsSet("session") {
		_, err = w.Attach(ctx, c.String("session"), client.Streams{Stdout: view, Stderr: view})
	} else {
		err = w.Watch(ctx, view)
	}
	if app.IsTerminal(os.Stdout) {
		view.restore()
	}
	if ctx.Err() != nil {
		err = nil
	}
	return result{}, err
}
