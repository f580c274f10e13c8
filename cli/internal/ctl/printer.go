package ctl

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

// maxCollected bounds the output that is held in memory, for JSON or for --tail.
const maxCollected = 256 << 20

// printer shows a task's output in the format that was asked for.
type printer struct {
	c *call
	// writers take stdout and stderr. Closing one flushes it.
	writers   [2]io.WriteCloser
	collected [2]collector
	dropped   uint64
}

func (c *call) newPrinter() *printer {
	p := &printer{c: c}
	if c.Bool("stream") {
		c.StreamJSON()
	}
	for i, name := range []string{"stdout", "stderr"} {
		switch c.Format() {
		case app.NDJSON:
			p.writers[i] = &chunker{out: c.Output, kind: name}
		case app.JSON:
			p.writers[i] = &p.collected[i]
		default:
			p.writers[i] = direct{[]io.Writer{c.Stdout, c.Stderr}[i]}
		}
		if c.IsSet("head") || c.IsSet("tail") {
			p.writers[i] = &ends{next: p.writers[i], head: c.Uint("head"), tail: c.Uint("tail")}
		}
	}
	return p
}

func (p *printer) streams() client.Streams {
	return client.Streams{Stdout: p.writers[0], Stderr: p.writers[1], Started: p.started, Dropped: func(n uint64) {
		p.dropped += n
		p.c.Warn("%d bytes of output are missing here: a task keeps its first 256 KiB and its last %d MiB", n, api.LogTail>>20)
	}}
}

func (p *printer) started(t *api.Task) {
	if p.c.Format() == app.NDJSON {
		_ = p.c.Event("started", struct{ TaskId string }{t.GetId()})
	}
}

type outputView struct {
	TaskId         string
	Stdout, Stderr string
	// These two are the exact bytes, when they are not UTF-8.
	StdoutBase64 []byte `json:",omitempty"`
	StderrBase64 []byte `json:",omitempty"`
	// ExitCode is null while the task runs. Cause is why it ended, if it did not simply exit.
	ExitCode     *int32
	Cause        string     `json:",omitempty"`
	DroppedBytes uint64     `json:",omitempty"`
	Value        *string    `json:",omitempty"`
	Error        *errorView `json:",omitempty"`
	Figures      [][]byte   `json:",omitempty"`
}

type errorView struct{ Name, Message, Traceback string }

func exactly(data []byte) []byte {
	if utf8.Valid(data) {
		return nil
	}
	return data
}

// finish returns the task as a result and, if its exit is to be passed on, as an error.
func (p *printer) finish(out *api.TaskOutput, passExit bool) (result, error) {
	if err := errors.Join(p.writers[0].Close(), p.writers[1].Close()); err != nil {
		return result{}, err
	}
	stdout, stderr, exit, code := p.collected[0].Bytes(), p.collected[1].Bytes(), out.GetTask().GetExit(), out.GetResult()
	v := outputView{
		TaskId: out.GetTask().GetId(), Stdout: string(stdout), Stderr: string(stderr), StdoutBase64: exactly(stdout), StderrBase64: exactly(stderr),
		ExitCode: exitCode(out.GetTask()), Cause: when(exit.Explain() != "", exit.GetCause().Word()), DroppedBytes: p.dropped, Figures: code.GetFigures(),
	}
	var text string
	if code != nil && code.Value != nil {
		v.Value, text = code.Value, code.GetValue()+"\n"
	}
	if e := code.GetError(); e != nil {
		v.Error = &errorView{e.GetName(), e.GetMessage(), e.GetTraceback()}
		if p.c.Format() == app.Text {
			fmt.Fprintln(p.c.Stderr, strings.TrimRight(cmp.Or(e.GetTraceback(), e.GetName()+": "+e.GetMessage()), "\n"))
		}
	}
	if code.GetStateLost() {
		p.c.Warn("the interpreter ended, so what earlier runs defined is gone")
	}
	if !passExit {
		return result{Data: v, Text: text}, nil
	}
	return result{Data: v, Text: text}, exitError(exit)
}

// exitError passes a task's exit code on as meshctl's.
func exitError(exit *api.Exit) error {
	if exit.GetCode() == 0 && exit.Explain() == "" {
		return nil
	}
	failure := app.RemoteFailed("the command exited with %d", exit.GetCode())
	failure.Code, failure.Quiet = max(1, int(exit.GetCode())&0xff), true
	if exit.Explain() != "" {
		failure.Error, failure.Quiet = fault.New(fault.RemoteFailed, "the command did not finish: %s", exit.Explain()), false
	}
	if exit.GetCause() == api.Exit_CAUSE_TIMEOUT {
		failure.Code = exitTimeout
	}
	return failure.Err()
}

type direct struct{ io.Writer }

func (direct) Close() error { return nil }

var errTooMuch = fault.New(fault.TooLarge, "the output is over the limit of %d MiB for -o json and --tail", maxCollected>>20).
	Fix("use text output, or --stream -o ndjson")

type collector struct{ bytes.Buffer }

func (*collector) Close() error { return nil }

func (c *collector) Write(data []byte) (int, error) {
	if c.Len()+len(data) > maxCollected {
		return 0, errTooMuch
	}
	return c.Buffer.Write(data)
}

// chunker prints events. It holds back a character that a read has cut through.
type chunker struct {
	out  *app.Output
	kind string
	held []byte
}

func (c *chunker) Write(data []byte) (int, error) {
	c.held = append(c.held, data...)
	whole := client.WholeRunes(c.held)
	err := c.emit(whole)
	c.held = bytes.Clone(c.held[len(whole):])
	return len(data), err
}

func (c *chunker) Close() error { return c.emit(c.held) }

func (c *chunker) emit(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	return c.out.Event(c.kind, struct {
		Chunk       string
		ChunkBase64 []byte `json:",omitempty"`
	}{string(data), exactly(data)})
}

// ends passes on the first lines as they come, and the last when it is closed.
type ends struct {
	next       io.WriteCloser
	head, tail uint
	kept       []byte
	// trimAt is the size at which kept is next cut down, so that each byte is looked at a bounded number of times.
	trimAt int
}

func (e *ends) Write(data []byte) (int, error) {
	split := 0
	for line := range bytes.Lines(data) {
		if e.head == 0 {
			break
		}
		if split += len(line); line[len(line)-1] == '\n' {
			e.head--
		}
	}
	if e.tail > 0 {
		e.kept = append(e.kept, data[split:]...)
	}
	if len(e.kept) > e.trimAt {
		e.kept = bytes.Clone(e.last())
		if e.trimAt = 2*len(e.kept) + 1<<16; len(e.kept) > maxCollected {
			return 0, errTooMuch
		}
	}
	_, err := e.next.Write(data[:split])
	return len(data), err
}

func (e *ends) last() []byte {
	start := len(e.kept)
	for n := e.tail; n > 0 && start > 0; n-- {
		start = bytes.LastIndexByte(e.kept[:start-1], '\n') + 1
	}
	return e.kept[start:]
}

func (e *ends) Close() error {
	_, err := e.next.Write(e.last())
	return errors.Join(err, e.next.Close())
}
