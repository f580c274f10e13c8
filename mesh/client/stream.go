package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// pollTime is how long one request for output waits.
	pollTime  = 30 * time.Second
	pollBytes = 250 << 10
	// stdinDelay is how long stdin is held back, so that a quick command is over in one round trip.
	stdinDelay = 10 * time.Millisecond
	stdinChunk = 64 << 10
	stdinQueue = 128
)

// Streams connect a task to its client.
type Streams struct {
	// Stdin is nil for none. A read of it may still be pending when the task has ended.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Started, if set, is called before any output.
	Started func(*api.Task)
	// Dropped, if set, is told of output that the task no longer had when it was asked for.
	Dropped func(bytes uint64)
}

// Run starts a task and follows it to its end, with each byte of its output delivered once.
func (w *Workspace) Run(ctx context.Context, r *api.StartRequest, s Streams) (*api.TaskOutput, error) {
	r.Lossless, r.OpenStdin, r.Wait = true, s.Stdin != nil, outputAfter([2]uint64{}, true)
	// A quiet command must not keep its client from learning its id, which Ctrl-C needs.
	r.Wait.Limit = durationpb.New(10 * stdinDelay)
	if s.Stdin != nil {
		r.Wait.Limit = durationpb.New(stdinDelay)
	}
	out, err := w.Tasks.Start(ctx, r)
	if err != nil {
		return nil, err
	}
	return w.follow(ctx, out, s, true)
}

// Attach follows a task that is running or has ended, from the oldest output that it keeps.
func (w *Workspace) Attach(ctx context.Context, task string, s Streams) (*api.TaskOutput, error) {
	out, err := w.Tasks.Read(ctx, &api.ReadRequest{Task: task, Wait: &api.Wait{HeadBytes: pollBytes}})
	if err != nil {
		return nil, err
	}
	return w.follow(ctx, out, s, false)
}

// SoFar writes what a task has written up to now.
func (w *Workspace) SoFar(ctx context.Context, task string, s Streams) (*api.TaskOutput, error) {
	out, err := w.Tasks.Read(ctx, &api.ReadRequest{Task: task, Wait: &api.Wait{HeadBytes: api.LogTail, TailBytes: api.LogTail}})
	if err != nil {
		return nil, err
	}
	var at [2]uint64
	stdout, stderr := out.GetStdout(), out.GetStderr()
	return out, errors.Join(s.write(&at, stdout.GetHead(), stderr.GetHead()), s.write(&at, stdout.GetTail(), stderr.GetTail()))
}

// write passes on a span of each stream, and moves the positions in them.
func (s Streams) write(at *[2]uint64, spans ...*api.Span) error {
	for i, span := range spans {
		if span == nil {
			continue
		}
		if span.GetOffset() > at[i] && s.Dropped != nil {
			s.Dropped(span.GetOffset() - at[i])
		}
		if at[i] = span.End(); len(span.GetData()) > 0 {
			if _, err := []io.Writer{s.Stdout, s.Stderr}[i].Write(span.GetData()); err != nil {
				return err
			}
		}
	}
	return nil
}

// WholeRunes drops a character that the end of data cuts through, as the end of a span may.
func WholeRunes(data []byte) []byte {
	for back := 1; back < utf8.UTFMax && back <= len(data); back++ {
		if rest := data[len(data)-back:]; utf8.RuneStart(rest[0]) {
			if !utf8.FullRune(rest) {
				return data[:len(data)-back]
			}
			break
		}
	}
	return data
}

func outputAfter(at [2]uint64, acknowledge bool) *api.Wait {
	return &api.Wait{
		Limit: durationpb.New(pollTime), Until: api.Wait_UNTIL_OUTPUT, HeadBytes: pollBytes,
		StdoutOffset: at[0], StderrOffset: at[1], Acknowledge: acknowledge,
	}
}

func (w *Workspace) follow(ctx context.Context, out *api.TaskOutput, s Streams, acknowledge bool) (*api.TaskOutput, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	task := out.GetTask()
	if s.Started != nil {
		s.Started(task)
	}
	if s.Stdin != nil && task.GetExit() == nil {
		go w.feed(ctx, fail, task, s.Stdin)
	}
	if acknowledge && task.GetExit() == nil {
		go w.stayKnown(ctx, task.GetId())
	}
	var at [2]uint64
	take := func(next *api.TaskOutput) error {
		// Only the last message of a stream describes the task.
		out, next.Task = next, cmp.Or(next.GetTask(), task)
		err := s.write(&at, out.GetStdout().GetHead(), out.GetStderr().GetHead())
		if err != nil {
			fail(err)
		}
		return err
	}
	// The task is known to exist, so even a node that is away at the first try is waited for.
	for _ = take(out); !out.Final() && ctx.Err() == nil; {
		if err := insist(ctx, func() error {
			return persist(ctx, func() error { return w.readOn(ctx, task.GetId(), &at, acknowledge, take) })
		}); err != nil {
			fail(err)
		}
	}
	return out, context.Cause(ctx)
}

// readOn passes on output until its stream ends. Once some has come a cut is no error, so that each gets a whole reattach window.
func (w *Workspace) readOn(ctx context.Context, task string, at *[2]uint64, acknowledge bool, take func(*api.TaskOutput) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := w.Tasks.Follow(ctx)
	if err != nil {
		return err
	}
	for first := true; ; first = false {
		// When a send fails, the reason comes by Recv.
		_ = stream.Send(&api.ReadRequest{Task: task, Wait: outputAfter(*at, acknowledge)})
		out, err := stream.Recv()
		if err != nil && !first && transient(err) {
			return nil
		} else if err != nil {
			return err
		}
		if err := take(out); err != nil || out.Final() {
			return err
		}
	}
}

// insist is for a call in the middle of some work. It waits for a node that had gone before the call was sent.
func insist(ctx context.Context, try func() error) error {
	began := time.Now()
	err := try()
	if transient(err) && time.Since(began) < api.ReattachWindow {
		return reattach(ctx, try)
	}
	return err
}

// stayKnown tells the task that its reader is there, while that is held up by a slow writer such as a pager.
func (w *Workspace) stayKnown(ctx context.Context, task string) {
	for {
		select {
		case <-time.After(pollTime):
			_, _ = w.Tasks.Read(ctx, &api.ReadRequest{Task: task, Wait: &api.Wait{Acknowledge: true}})
		case <-ctx.Done():
			return
		}
	}
}

// feed sends stdin. What is read while one request is under way goes in the next.
func (w *Workspace) feed(ctx context.Context, fail context.CancelCauseFunc, task *api.Task, stdin io.Reader) {
	chunks := make(chan []byte, stdinQueue)
	go func() {
		defer close(chunks)
		for buffer := make([]byte, stdinChunk); ; {
			n, err := stdin.Read(buffer)
			select {
			case chunks <- append([]byte(nil), buffer[:n]...):
			case <-ctx.Done():
				return
			}
			if err != nil {
				return
			}
		}
	}()
	for open := true; open; {
		r := &api.InputRequest{Task: task.GetId(), Keyboard: true}
		r.Data, open = <-chunks
		for range len(chunks) {
			r.Data = append(r.Data, <-chunks...)
		}
		r.Close = !open
		err := insist(ctx, func() error {
			_, err := w.Tasks.Input(ctx, r)
			return err
		})
		// A command is free not to read its stdin, and a terminal may take more later.
		if fault.Is(err, fault.Conflict) && !task.GetTerminal() {
			return
		} else if err != nil && !fault.Is(err, fault.Conflict) {
			fail(err)
			return
		}
	}
}

// Watch writes the workspace's recent activity to out, and then follows it until ctx ends.
func (w *Workspace) Watch(ctx context.Context, out io.Writer) error {
	for at := uint64(0); ; {
		span, err := w.Tasks.Watch(ctx, &api.WatchRequest{Offset: at, Limit: durationpb.New(pollTime)})
		if err == nil {
			_, err = out.Write(span.GetData())
		}
		if err != nil {
			return err
		}
		at = span.End()
	}
}
