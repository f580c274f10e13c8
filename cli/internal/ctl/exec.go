package ctl

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

// The exit codes that a shell or timeout(1) would give.
const (
	exitTimeout     = 124
	exitInterrupted = 130
)

func startFlags() flags {
	return flags{
		envFlag(), text("cwd", "run in `DIR`"), text("user", "run as `USER`"),
		&cli.StringSliceFlag{Name: "env-var", Usage: "set `NAME=VALUE`; may be repeated"},
	}
}

func outputFlags() flags {
	return flags{count("head", "print only the first `N` lines", "all"), count("tail", "print only the last `N` lines", "all")}
}

func execCommands() []*command {
	return []*command{
		{
			Name: "exec", Args: "COMMAND...", Usage: "run shell text, or after -- a program and its arguments, in a workspace", Run: online(execute),
			Example: "meshctl exec 'make test | tail'\ntar c src | meshctl exec -e api -- tar x",
			Flags: slices.Concat(startFlags(), outputFlags(), flags{
				duration("timeout", "end it and all that it started after `DURATION`", "none"),
				toggle("background", "print a task id and return at once"),
				toggle("interactive", "run it on a terminal, print the screen once it waits, and leave it for `meshctl input`"),
				toggle("no-stdin", "give it no input", "n"), toggle("stream", "print events as they come; implies -o ndjson when JSON is asked for"),
				toggle("temp", "run it in a new workspace, and purge that afterwards"), text("cleanup", "with --temp, purge `WHEN`: always, success or never"),
			}, placementFlags()),
		},
		{Name: "task", Usage: "follow and stop what runs in the background", Sub: []*command{
			{Name: "list", Usage: "list tasks and terminals", Example: "meshctl task list", Flags: flags{envFlag()}, Run: online(listTasks)},
			{
				Name: "output", Args: "TASK", Usage: "print a task's output so far", Example: "meshctl task output TASK --follow", Run: online(taskOutput),
				Flags: append(outputFlags(), envFlag(), toggle("follow", "go on until it ends, and pass on its exit code", "f")),
			},
			{
				Name: "stop", Args: "TASK", Usage: "end a task and every process that it started", Example: "meshctl task stop TASK", Flags: flags{envFlag()},
				Run: online(func(c *call) (result, error) {
					out, err := c.inside().Stop(c.Ctx(), c.Arg(0))
					return app.Say(viewTask(out.GetTask()), "task stopped"), err
				}),
			},
		}},
		{Name: "code", Usage: "run source code", Sub: []*command{{
			Name: "run", Usage: "run code; Python and JavaScript keep their state between runs", Example: "meshctl code run -l python -c 'x = 6; x * 7'", Run: online(runCode),
			Flags: flags{
				envFlag(), text("language", "it is in `LANG`: python, javascript, bash, typescript, r or java", "l"),
				text("code", "run `CODE`", "c"), text("file", "run the local `FILE`; - is stdin", "f"),
				toggle("reset", "discard the interpreter's state first"), duration("timeout", "interrupt it after `DURATION`", "none"),
				text("figures", "save matplotlib's figures in `DIR`"),
			},
		}}},
	}
}

func (c *call) startRequest() *api.StartRequest {
	return &api.StartRequest{Cwd: c.String("cwd"), User: c.String("user"), Env: c.StringSlice("env-var"), Timeout: c.span("timeout")}
}

func execute(c *call) (result, error) {
	r := c.startRequest()
	if c.Dashed {
		r.Argv = c.Args().Slice()
	} else {
		r.Shell = strings.Join(c.Args().Slice(), " ")
	}
	modes := when(c.Bool("background"), "b") + when(c.Bool("interactive"), "i") + when(c.Bool("temp"), "t")
	switch {
	case len(modes) > 1:
		return result{}, fault.New(fault.Usage, "--background, --interactive and --temp conflict").Fix("give one of them")
	case modes != "t" && slices.ContainsFunc([]string{"cleanup", "profile", "image", "node"}, c.IsSet):
		return result{}, fault.New(fault.Usage, "--cleanup, --profile, --image and --node are for a temporary workspace").Fix("add --temp")
	case c.IsSet("timeout") && c.Duration("timeout") <= 0:
		return result{}, fault.New(fault.Usage, "--timeout has to be more than zero").Fix("leave it out for no limit")
	case modes == "b":
		r.Background = true
		out, err := c.inside().Tasks.Start(c.Ctx(), r)
		return app.Say(struct{ TaskId string }{out.GetTask().GetId()}, "%s", out.GetTask().GetId()), err
	case modes == "i":
		r.Terminal, r.Wait = client.DefaultTerminal(), client.UntilInputWait(replyTime)
		out, err := c.inside().Tasks.Start(c.Ctx(), r)
		return c.screen(out), err
	case modes == "t":
		return executeTemp(c, r)
	}
	return c.attend(c.inside(), r, c.stdin())
}

// stdin is nil when there is none to forward.
func (c *call) stdin() io.Reader {
	given, err := os.Stdin.Stat()
	if null, _ := os.Stat(os.DevNull); err != nil || os.SameFile(given, null) || c.Bool("no-stdin") {
		return nil
	}
	return os.Stdin
}

func executeTemp(c *call, r *api.StartRequest) (res result, err error) {
	policies, policy := []string{"always", "success", "never"}, c.String("cleanup")
	if policy != "" && !slices.Contains(policies, policy) {
		return result{}, fault.Unknown(fault.Usage, "cleanup policy", policy, policies, "use always, success or never")
	}
	// From here on, Ctrl-C must not end this process before it has cleaned up.
	ctx, stop := c.interruptible()
	defer stop()
	name := "temp-" + api.NewID("")[1:9]
	w := c.client.Workspace(name)
	_, err = c.create(ctx, &api.CreateRequest{Name: name, Description: "made by exec --temp"})
	created := err == nil
	if created && ctx.Err() == nil {
		res, err = c.attend(w, r, c.stdin())
	} else if ctx.Err() != nil {
		err = app.Exit{Error: fault.From(ctx.Err()), Code: exitInterrupted, Quiet: true}.Err()
	}
	if created && (policy == "never" || policy == "success" && err != nil) {
		c.Warn("kept the workspace %s", name)
	} else if _, failure := w.Envs.Delete(c.Ctx(), &api.DeleteRequest{Purge: true}); failure != nil && created {
		c.Warn("could not purge the workspace %s: %v", name, fault.From(failure))
	}
	return res, err
}

// attend runs a task as ssh would: streams go both ways, Ctrl-C goes to the task, and its exit code comes back.
func (c *call) attend(w *client.Workspace, r *api.StartRequest, stdin io.Reader) (result, error) {
	signals := make(chan os.Signal, 4)
	// With SIGPIPE caught, a closed stdout is an error, and the task can be stopped.
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	// Stop waits for another thread, once for each signal.
	defer func() { go signal.Stop(signals) }()
	ctx, abandon := context.WithCancel(c.Ctx())
	defer abandon()
	started := make(chan string, 1)
	go relaySignals(ctx, abandon, w, signals, started)

	p := c.newPrinter()
	streams := p.streams()
	streams.Stdin, streams.Started = stdin, func(t *api.Task) {
		started <- t.GetId()
		c.warnOfTasks(w.Inherited(ctx))
		p.started(t)
	}
	out, err := w.Run(ctx, r, streams)
	switch {
	case err == nil:
		return p.finish(out, true)
	case ctx.Err() != nil:
		return result{}, app.Exit{Error: fault.From(ctx.Err()), Code: exitInterrupted, Quiet: true}.Err()
	case errors.Is(err, syscall.EPIPE), fault.Is(err, fault.TooLarge) && out != nil:
		if _, _ = w.Stop(ctx, out.GetTask().GetId()); errors.Is(err, syscall.EPIPE) {
			err = app.Exit{Error: fault.From(err), Code: app.ExitBrokenPipe, Quiet: true}.Err()
		}
	}
	return result{}, err
}

// relaySignals passes Ctrl-C on. A second one, or any other signal, stops the task, and a third gives up on it.
func relaySignals(ctx context.Context, abandon func(), w *client.Workspace, signals <-chan os.Signal, started <-chan string) {
	var task string
	for count, sent := 0, 0; count < 3; {
		select {
		case task = <-started:
		case s := <-signals:
			if s == os.Interrupt {
				count++
			} else if s != syscall.SIGPIPE {
				count = max(2, count+1)
			}
		case <-ctx.Done():
			return
		}
		if task == "" || sent == count {
			continue
		}
		if sent = count; count == 1 {
			go func() { _, _ = w.Interrupt(ctx, task, 0) }()
		} else {
			go func() { _, _ = w.Stop(ctx, task) }()
		}
	}
	abandon()
}
