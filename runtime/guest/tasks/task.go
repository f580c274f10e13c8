//go:build linux

package tasks

import (
	"context"
	"os"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/guest/terminal"
)

const (
	logHead = 256 << 10
	// window is how far a lossless task may run ahead. What is in its pipe when it exits has to fit as well.
	window = api.LogTail - output.Buffered
	// readerTime is how long a lossless task waits for a reader that has gone quiet.
	readerTime = 2 * api.ReattachWindow
	// stopGrace is the time between SIGTERM and SIGKILL.
	stopGrace = time.Second

	stdout, stderr = 0, 1
)

// work is what a task runs: a process, or a piece of code in an interpreter.
type work interface {
	Interrupt()
	Kill(grace time.Duration)
}

// task is one command, terminal or run of code, and what it wrote.
type task struct {
	id, command, member string
	startedAt           time.Time
	// token is that of the lease under which it started.
	token    uint64
	activity *activity
	work     work
	// These three are set only where they apply.
	stdin    *os.File
	terminal *terminal.Terminal
	group    cgroup.Dir

	// feeding serializes writes to stdin.
	feeding sync.Mutex
	done    chan struct{}

	mu         sync.Mutex
	changed    output.Signal
	logs       [2]*output.Log
	background bool
	lossless   bool
	acked      [2]uint64
	readAt     time.Time
	cause      api.Exit_Cause
	// stopping is set with cause, and closes when every descendant is gone.
	stopping  chan struct{}
	exit      *api.Exit
	endedAt   time.Time
	delivered bool
	screen    *api.Screen
	result    *api.CodeResult
}

func (t *task) sink(stream int) output.Sink {
	return output.Sink{Take: func(data []byte) { t.take(stream, data) }, Pace: func() { t.pace(stream) }}
}

// take adds to one of the task's streams. Once the task has ended, it discards.
func (t *task) take(stream int, data []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.exit == nil {
		t.logs[stream].Append(data)
		t.activity.append(data)
		t.changed.Raise()
	}
}

// pace holds a stream back until its reader has caught up.
func (t *task) pace(stream int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.lossless && t.exit == nil && t.logs[stream].Size()-t.acked[stream] >= window {
		changed, left := t.changed.Next(), readerTime-time.Since(t.readAt)
		if left <= 0 {
			t.lossless = false
			return
		}
		t.mu.Unlock()
		select {
		case <-changed:
		case <-time.After(left):
		}
		t.mu.Lock()
	}
}

// stop ends the task and all that it started, even if its own process has exited.
func (t *task) stop(cause api.Exit_Cause, grace time.Duration) {
	t.mu.Lock()
	if t.stopping == nil && t.exit == nil {
		t.cause, t.stopping = cause, make(chan struct{})
		defer close(t.stopping)
	}
	t.mu.Unlock()
	if t.terminal != nil {
		// An interactive shell ignores SIGTERM.
		grace = 0
	}
	t.work.Kill(grace)
}

// finish publishes the task's end, after all its output.
func (t *task) finish(exit *api.Exit, screen *api.Screen, result *api.CodeResult) {
	t.mu.Lock()
	stopping := t.stopping
	t.mu.Unlock()
	if stopping != nil {
		<-stopping
		exit.Cause = t.cause
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.exit, t.endedAt, t.screen, t.result = exit, time.Now(), screen, result
	t.changed.Raise()
	close(t.done)
}

func (t *task) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

// describe needs the mutex.
func (t *task) describe() *api.Task {
	return &api.Task{
		Id: t.id, Command: t.command, Member: t.member, Background: t.background,
		Terminal: t.terminal != nil, StartedAt: timestamppb.New(t.startedAt), Exit: t.exit, Token: t.token,
	}
}

// await waits as asked, and returns the task's state and output.
func (t *task) await(ctx context.Context, w *api.Wait) (*api.TaskOutput, error) {
	offsets := [2]uint64{w.GetStdoutOffset(), w.GetStderrOffset()}
	t.acknowledge(w)
	limited, cancel := context.WithTimeout(ctx, min(w.GetLimit().AsDuration(), api.ReattachWindow))
	defer cancel()
	var screen *api.Screen
	switch {
	case w.GetUntil() == api.Wait_UNTIL_OUTPUT:
		t.awaitOutput(limited, offsets)
	case w.GetUntil() == api.Wait_UNTIL_INPUT_WAIT && t.terminal != nil:
		screen = t.awaitInput(limited)
	default:
		select {
		case <-t.done:
		case <-limited.Done():
		}
	}
	if ctx.Err() != nil && !t.ended() {
		return nil, context.Cause(ctx)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	out := &api.TaskOutput{Task: t.describe(), Screen: screen, Result: t.result}
	if t.exit != nil && w.GetUntil() == api.Wait_UNTIL_INPUT_WAIT {
		out.Screen = t.screen
	}
	head, tail := int(min(w.GetHeadBytes(), api.LogTail)), int(min(w.GetTailBytes(), api.LogTail))
	out.Stdout, out.Stderr = t.logs[stdout].Page(offsets[stdout], head, tail), t.logs[stderr].Page(offsets[stderr], head, tail)
	t.delivered = t.delivered || out.Final()
	return out, nil
}

func (t *task) acknowledge(w *api.Wait) {
	if !w.GetAcknowledge() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, offset := range []uint64{w.GetStdoutOffset(), w.GetStderrOffset()} {
		t.acked[i] = max(t.acked[i], min(offset, t.logs[i].Size()))
	}
	t.readAt = time.Now()
	t.changed.Raise()
}

func (t *task) awaitOutput(ctx context.Context, offsets [2]uint64) {
	// Most commands end right after their output, and one reply then carries both.
	const linger = 2 * time.Millisecond
	for {
		t.mu.Lock()
		changed, over := t.changed.Next(), t.exit != nil
		has := t.logs[stdout].Size() > offsets[stdout] || t.logs[stderr].Size() > offsets[stderr]
		t.mu.Unlock()
		if has && t.terminal == nil && offsets == [2]uint64{} {
			select {
			case <-t.done:
			case <-time.After(linger):
			}
		}
		if has || over {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// awaitInput looks again after each burst of output, and otherwise ever less
// often: the kernel has no event for a process that blocks.
func (t *task) awaitInput(ctx context.Context) *api.Screen {
	const soonest, latest = 100 * time.Microsecond, 20 * time.Millisecond
	// stirTime is how long the rest of a pipeline gets, once its first program waits again.
	const stirTime = 500 * time.Millisecond
	began, busy := time.Now(), time.Now()
	for pause := soonest; ; pause = min(2*pause, latest) {
		t.mu.Lock()
		changed := t.changed.Next()
		t.mu.Unlock()
		if screen, stirring := t.terminal.Screen(t.group, ctx.Err() != nil); screen == nil {
			busy = time.Now()
		} else if !stirring || ctx.Err() != nil || time.Since(busy) > stirTime {
			return screen
		}
		if time.Since(began) > 10*latest {
			// A program that prints without end must not have every line looked into.
			changed = nil
		}
		select {
		case <-t.done:
			return nil
		case <-changed:
			pause = soonest
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// resize lets a program that waited for input finish redrawing. Vim, for one,
// takes in the keys that come meanwhile and acts on them only after the next.
func (t *task) resize(ctx context.Context, size *api.TerminalSize) error {
	const redrawTime = 2 * time.Second
	waited := t.terminal.Waiting(t.group)
	if err := t.terminal.Resize(size); err != nil || !waited {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, redrawTime)
	defer cancel()
	t.awaitInput(ctx)
	return nil
}
