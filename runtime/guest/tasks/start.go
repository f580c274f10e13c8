//go:build linux

package tasks

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kballard/go-shellquote"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/code"
	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/guest/terminal"
)

const (
	// maxArgument is a little under the kernel's limit on one argument.
	maxArgument = 120 << 10
	// shownCommand is how much of a command lists and watchers get.
	shownCommand = 2000
)

// unattended keeps programs from waiting for a person who is not there.
var unattended = []string{
	"PAGER=cat", "GIT_PAGER=cat", "MANPAGER=cat", "SYSTEMD_PAGER=cat", "GIT_TERMINAL_PROMPT=0", "GIT_EDITOR=false",
	"DEBIAN_FRONTEND=noninteractive", "TERM=dumb",
}

func check(r *api.StartRequest) error {
	given := 0
	for _, has := range []bool{r.GetShell() != "", len(r.GetArgv()) > 0, r.GetCode() != nil} {
		if has {
			given++
		}
	}
	switch {
	case given > 1, given == 0 && r.GetTerminal() == nil, r.GetCode() != nil && r.GetTerminal() != nil:
		return fault.New(fault.Invalid, "there has to be exactly one command to run")
	case len(r.GetShell())+len(r.GetCode().GetSource()) > api.MaxCommand:
		return fault.New(fault.TooLarge, "the command is over the limit of %d MiB", api.MaxCommand>>20).Fix("write it to a file and run that")
	case len(r.GetStdin()) > api.MaxInline:
		return fault.New(fault.TooLarge, "stdin is over the limit of %d MiB", api.MaxInline>>20).Fix("upload it as a file")
	case r.GetTerminal() != nil && len(r.GetStdin()) > 0:
		return fault.New(fault.Invalid, "a terminal takes no stdin").Fix("start it, then send it input")
	case slices.ContainsFunc(slices.Concat(r.GetArgv(), r.GetEnv(), []string{r.GetShell()}), func(s string) bool { return strings.Contains(s, "\x00") }):
		return fault.New(fault.Invalid, "the command has a NUL byte in it").Fix("pass binary data on stdin or in a file")
	}
	for _, pair := range r.GetEnv() {
		if strings.IndexByte(pair, '=') < 1 {
			return fault.New(fault.Invalid, "%.64q is not a variable", pair).Fix("write NAME=VALUE")
		}
	}
	return nil
}

func (s *Service) start(ctx context.Context, r *api.StartRequest) (*task, error) {
	if err := check(r); err != nil {
		return nil, err
	}
	user, err := s.accounts.User(r.GetUser())
	if err != nil {
		return nil, err
	}
	shown := cmp.Or(r.GetShell(), shellquote.Join(r.GetArgv()...), r.GetCode().GetSource(), "shell")
	t := &task{
		id: api.NewID("task"), member: api.HeaderMember.Get(ctx), token: api.HeaderToken.Number(ctx),
		command:   strings.ToValidUTF8(shown[:min(len(shown), shownCommand)], ""),
		startedAt: time.Now(), readAt: time.Now(), background: r.GetBackground(), lossless: r.GetLossless(),
		activity: &s.activity, done: make(chan struct{}),
		logs: [2]*output.Log{output.NewLog(logHead, api.LogTail), output.NewLog(logHead, api.LogTail)},
	}
	command := s.Command(t.member, t.token, user, r)

	s.activity.announce(t.member, t.command)
	wait, err := s.launch(t, r, command)
	if err != nil {
		return nil, err
	}
	s.table.add(t)
	go func() {
		if r.GetTimeout() != nil {
			timer := time.AfterFunc(r.GetTimeout().AsDuration(), func() { t.stop(api.Exit_CAUSE_TIMEOUT, stopGrace) })
			defer timer.Stop()
		}
		wait()
		s.table.retire(t)
	}()
	return t, nil
}

// launch starts the task's work, and returns what waits for it and finishes the task.
func (s *Service) launch(t *task, r *api.StartRequest, c proc.Command) (wait func(), err error) {
	var script *code.Script
	switch {
	case r.GetCode() != nil:
		language, err := code.Find(r.GetCode().GetLanguage())
		if err != nil {
			return nil, err
		}
		if language.Stateful() {
			return s.launchCode(t, language, r.GetCode(), c)
		}
		if script, err = language.Script(r.GetCode().GetSource(), c); err != nil {
			return nil, err
		}
		c.Argv = script.Argv
	case len(c.Argv) == 0:
		shell, err := proc.Shell(c.Env)
		if err != nil {
			return nil, fault.New(fault.FileNotFound, "the workspace's image has no shell").Fix("name a program instead: `meshctl exec -- PROGRAM`")
		}
		switch c.Argv = []string{shell}; {
		case len(r.GetShell()) > maxArgument:
			if script, err = code.WriteScript(c.Argv, "command.sh", r.GetShell(), c.User); err != nil {
				return nil, err
			}
			c.Argv = script.Argv
		case r.GetShell() != "":
			c.Argv, c.Program = append(c.Argv, "-c", "--", r.GetShell()), proc.Quickest(shell)
		}
	}
	finish, err := s.launchProcess(t, r, c)
	if err != nil {
		script.Remove()
		return nil, err
	}
	return func() { finish(); script.Remove() }, nil
}

func (s *Service) launchCode(t *task, language *code.Language, source *api.Code, c proc.Command) (wait func(), err error) {
	kills := s.oomKills()
	run, err := s.interpreters.Run(language, source, c, t.sink(stdout), t.sink(stderr))
	if err != nil {
		return nil, err
	}
	t.work = run
	return func() {
		result, status := run.Wait()
		t.finish(s.exitOf(status, kills), nil, result)
	}, nil
}

func (s *Service) launchProcess(t *task, r *api.StartRequest, c proc.Command) (wait func(), err error) {
	var flush func() *api.Screen
	if r.GetTerminal() != nil {
		if t.terminal, err = terminal.Open(r.GetTerminal(), c.User.UID, t.sink(stdout)); err != nil {
			return nil, err
		}
		c.Terminal, c.Files, flush = true, slices.Repeat([]*os.File{t.terminal.Slave}, 3), t.terminal.Close
	} else {
		c.Files, flush, err = t.openPipes(c.User, r.GetOpenStdin() || len(r.GetStdin()) > 0)
		for _, f := range c.Files {
			defer f.Close()
		}
	}
	kills := s.oomKills()
	var p *proc.Process
	if err == nil {
		p, err = s.accounts.Spawner.Start(c)
	}
	if err != nil {
		flush()
		return nil, err
	}
	t.work, t.group = p, p.Cgroup
	if t.stdin != nil {
		t.feeding.Lock()
		// A command need not read its stdin.
		go func() { _ = t.feed(context.Background(), r.GetStdin(), !r.GetOpenStdin()) }()
	}
	return func() {
		<-p.Done
		t.finish(s.exitOf(p.ExitCode(), kills), flush(), nil)
		p.Release()
	}, nil
}

// openPipes returns the command's ends of its streams, and what collects the last of its output.
func (t *task) openPipes(u *proc.User, withStdin bool) (files []*os.File, flush func() *api.Screen, err error) {
	var in *os.File
	if withStdin {
		t.stdin, in, err = output.Pipe(u.UID, u.GID, false)
	} else {
		in, err = os.Open(os.DevNull)
	}
	files = append(files, in)
	var pumps []*output.Pump
	for stream := range t.logs {
		ours, theirs, pipeErr := output.Pipe(u.UID, u.GID, true)
		if err = errors.Join(err, pipeErr); ours != nil {
			files, pumps = append(files, theirs), append(pumps, output.NewPump(ours, t.sink(stream)))
		}
	}
	return files, func() *api.Screen {
		for _, p := range pumps {
			p.Flush()
		}
		_ = t.stdin.Close()
		return nil
	}, err
}

// exitOf blames memory for a failure during which the kernel killed something
// for it. The victim is often a child, which the command reports in its own way.
func (s *Service) exitOf(status int, killsBefore int64) *api.Exit {
	exit := &api.Exit{Code: int32(status)}
	if status != 0 && s.oomKills() > killsBefore && status != 128+int(unix.SIGINT) {
		exit.Cause = api.Exit_CAUSE_OUT_OF_MEMORY
	}
	return exit
}

// Command is how a request's process starts, for a member under a lease's token.
func (s *Service) Command(member string, token uint64, user *proc.User, r *api.StartRequest) proc.Command {
	own := s.accounts.Env(user)
	env := slices.Concat(own, own.Expand(s.accounts.Project.Load().GetEnv()), *s.Env.Load())
	if token != 0 {
		env = append(env, "MESHD_LEASE_HOLDER="+member, "MESHD_LEASE_TOKEN="+strconv.FormatUint(token, 10))
	}
	if r.GetTerminal() != nil {
		env = append(env, "TERM=xterm-256color")
	} else {
		env = append(env, unattended...)
	}
	return proc.Command{Argv: r.GetArgv(), User: user, Dir: s.accounts.Abs(user, r.GetCwd()), Env: proc.Env(*s.Defaults.Load()).With(append(env, r.GetEnv()...)...)}
}

// StartBackground runs shell text as a task of the workspace's own.
func (s *Service) StartBackground(text string, env ...string) error {
	_, err := s.start(context.Background(), &api.StartRequest{Shell: text, Env: env, Background: true})
	return err
}
