package daemon

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

const (
	// detachedVar marks the copy of meshd that -d starts.
	detachedVar = "MESHD_DETACHED"
	logFile     = "meshd.log"
	logMiB      = 10
)

func isDetached() bool { return os.Getenv(detachedVar) != "" }

// message is one line from a detached node to the command that started it.
type message struct {
	Tell    string       `json:",omitempty"`
	Serving *serving     `json:",omitempty"`
	Failure *fault.Error `json:",omitempty"`
}

// detach starts the node in the background, and relays what it says until it serves.
func detach(c *app.Call, dir statedir.Dir, invite string) (app.Result, error) {
	self, err := os.Executable()
	if err != nil {
		return app.Result{}, err
	}
	// The invite goes by the environment, which other users cannot read.
	args := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(arg string) bool { return arg == invite && strings.Contains(arg, "_") })
	cmd := exec.Command(self, args...)
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), detachedVar+"=1", inviteVar+"="+invite), detached()
	messages, err := cmd.StdoutPipe()
	if err != nil {
		return app.Result{}, err
	}
	if err := cmd.Start(); err != nil {
		return app.Result{}, err
	}
	// Ctrl-C while it starts means that it is not to.
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt)
	go func() { _ = cmd.Process.Signal(<-interrupted) }()
	for lines := json.NewDecoder(messages); ; {
		var m message
		switch err := lines.Decode(&m); {
		case err != nil:
			return app.Result{}, fault.New(fault.Setup, "the node ended as it started (%v)", cmd.Wait()).Fix("see %s", dir.Join(logFile))
		case m.Failure != nil:
			_ = cmd.Wait()
			return app.Result{}, m.Failure
		case m.Serving != nil:
			return m.Serving.result(), nil
		}
		c.Progress(m.Tell)
	}
}

// parent is whoever started the node: a person at a terminal, or the command that detached it.
type parent struct {
	call *app.Call
	// pipe is nil for a person, and once the node serves.
	pipe *json.Encoder
}

func newParent(c *app.Call) *parent {
	if !isDetached() {
		return &parent{call: c}
	}
	c.Stdout = io.Discard
	return &parent{c, json.NewEncoder(os.Stdout)}
}

// send loses nothing that matters if the command has gone.
func (p *parent) send(m message) { _ = p.pipe.Encode(m) } //nolint:errchkjson

func (p *parent) tell(line string) {
	if p.pipe != nil {
		p.send(message{Tell: line})
	} else {
		p.call.Progress(line)
	}
}

func (p *parent) ready(s serving) {
	if p.pipe == nil {
		p.call.Progress(strings.TrimSpace(s.result().Text))
		return
	}
	p.send(message{Serving: &s})
	p.pipe = nil
}

func (p *parent) fail(err error) error {
	if err != nil && p.pipe != nil {
		p.send(message{Failure: fault.From(err)})
	}
	return err
}

// logWriter is stderr, or for a node in the background a file of bounded size.
func logWriter(dir statedir.Dir, background bool) io.Writer {
	if !background {
		return os.Stderr
	}
	log := rotating{&lumberjack.Logger{Filename: dir.Join(logFile), MaxSize: logMiB, MaxBackups: 2}}
	log.takeStderr()
	return log
}

// rotating keeps stderr, where panics and containerd write, on whichever file is the log.
type rotating struct{ *lumberjack.Logger }

func (r rotating) Write(line []byte) (int, error) {
	defer r.takeStderr()
	before, _ := os.Stat(r.Filename)
	n, err := r.Logger.Write(line)
	// The logger appends only to a file that it has reopened. In a new one it would write over what comes by stderr.
	if now, _ := os.Stat(r.Filename); !os.SameFile(before, now) {
		_ = r.Close()
	}
	return n, err
}

func (r rotating) takeStderr() {
	if f, err := os.OpenFile(r.Filename, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		_ = errors.Join(redirectStderr(f), f.Close())
	}
}
