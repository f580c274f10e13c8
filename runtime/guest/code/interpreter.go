//go:build linux

package code

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/guest/proc"
)

// Interpreters holds one interpreter for each language and user.
type Interpreters struct {
	Spawner *proc.Spawner
	slots   sync.Map
}

type slotKey struct {
	language *Language
	uid      int
}

// slot has one token, so runs take turns. It is the interpreter, or nil.
type slot chan *interpreter

// interpreter is a process that runs a driver. A driver reads a JSON string a
// line on descriptor 3, and answers each with a CodeResult a line on descriptor 4.
type interpreter struct {
	process  *proc.Process
	requests *os.File
	replies  *os.File
	lines    *bufio.Scanner
	pumps    []*output.Pump
	// run is where output goes. Between runs it is dropped.
	run atomic.Pointer[Run]
}

// Run is one piece of code, waiting for its turn or running.
type Run struct {
	sinks  [2]output.Sink
	cancel context.CancelFunc
	done   chan struct{}
	result *api.CodeResult
	status int

	mu sync.Mutex
	in *interpreter
}

// Run queues code for the language's interpreter, which starts as c says if it is not running.
func (all *Interpreters) Run(l *Language, code *api.Code, c proc.Command, stdout, stderr output.Sink) (*Run, error) {
	argv, err := l.command(c)
	if err != nil {
		return nil, err
	}
	argv = append(argv, l.driver)
	c.Argv, c.Env = argv, c.Env.With("MPLBACKEND=Agg")
	fresh := make(slot, 1)
	fresh <- nil
	entry, _ := all.slots.LoadOrStore(slotKey{l, c.User.UID}, fresh)
	turn := entry.(slot)

	ctx, cancel := context.WithCancel(context.Background())
	r := &Run{sinks: [2]output.Sink{stdout, stderr}, cancel: cancel, done: make(chan struct{}), status: 1}
	go func() {
		defer close(r.done)
		defer cancel()
		select {
		case in := <-turn:
			turn <- r.execute(ctx, all.Spawner, in, code, c)
		case <-ctx.Done():
		}
	}()
	return r, nil
}

// execute returns the interpreter for the next run, or nil if it has ended.
func (r *Run) execute(ctx context.Context, spawner *proc.Spawner, in *interpreter, code *api.Code, c proc.Command) *interpreter {
	lost := in != nil && in.ended() && !code.GetFresh()
	if in != nil && (code.GetFresh() || in.ended()) {
		in.close()
		in = nil
	}
	if in == nil {
		var err error
		if in, err = startInterpreter(spawner, c); err != nil {
			r.result = &api.CodeResult{Error: &api.CodeResult_Error{Name: "InterpreterError", Message: err.Error()}}
			return nil
		}
	}
	r.mu.Lock()
	if ctx.Err() != nil {
		r.mu.Unlock()
		return in
	}
	r.in = in
	r.mu.Unlock()

	in.run.Store(r)
	result, err := in.ask(code.GetSource())
	for _, p := range in.pumps {
		p.Flush()
	}
	in.run.Store(nil)
	r.mu.Lock()
	r.in = nil
	r.mu.Unlock()
	if err != nil {
		in.close()
		r.result, r.status = &api.CodeResult{StateLost: true}, max(1, in.process.ExitCode())
		return nil
	}
	if r.result, result.StateLost = result, lost; result.GetError() == nil {
		r.status = 0
	}
	return in
}

// Wait returns the result, and an exit code: zero unless the code raised an error or its interpreter ended.
func (r *Run) Wait() (*api.CodeResult, int) {
	<-r.done
	return r.result, r.status
}

func (r *Run) running() *interpreter {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cancel()
	return r.in
}

// Interrupt is Ctrl-C, which Python survives with its state.
func (r *Run) Interrupt() {
	if in := r.running(); in != nil {
		in.process.Interrupt()
	}
}

// Kill ends the run: by an interrupt if that does it within the grace period, else with the interpreter.
func (r *Run) Kill(grace time.Duration) {
	if grace > 0 {
		r.Interrupt()
		select {
		case <-r.done:
		case <-time.After(grace):
		}
	}
	if in := r.running(); in != nil {
		in.process.Kill(0)
	}
}

func startInterpreter(spawner *proc.Spawner, c proc.Command) (*interpreter, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	c.Files = []*os.File{null}
	var ours []*os.File
	for _, processWrites := range []bool{true, true, false, true} {
		our, their, pipeErr := output.Pipe(c.User.UID, c.User.GID, processWrites)
		ours, c.Files, err = append(ours, our), append(c.Files, their), errors.Join(err, pipeErr)
	}
	defer closeAll(c.Files)
	in := &interpreter{requests: ours[2], replies: ours[3], lines: bufio.NewScanner(ours[3])}
	if err == nil {
		in.process, err = spawner.Start(c)
	}
	if err != nil {
		closeAll(ours)
		return nil, err
	}
	in.lines.Buffer(nil, api.MaxInline)
	for stream, pipe := range ours[:2] {
		in.pumps = append(in.pumps, output.NewPump(pipe, output.Sink{
			Take: func(data []byte) {
				if r := in.run.Load(); r != nil {
					r.sinks[stream].Take(data)
				}
			},
			Pace: func() {
				if r := in.run.Load(); r != nil {
					r.sinks[stream].Pace()
				}
			},
		}))
	}
	go func() {
		// A child that it forked may hold the pipes open.
		<-in.process.Done
		closeAll(ours[2:])
	}()
	return in, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

func (in *interpreter) ask(source string) (*api.CodeResult, error) {
	if err := json.NewEncoder(in.requests).Encode(source); err != nil {
		return nil, err
	}
	if !in.lines.Scan() {
		return nil, errors.New("the interpreter ended")
	}
	result := &api.CodeResult{}
	return result, protojson.Unmarshal(in.lines.Bytes(), result)
}

func (in *interpreter) ended() bool {
	select {
	case <-in.process.Done:
		return true
	default:
		return false
	}
}

func (in *interpreter) close() {
	in.process.Kill(0)
	<-in.process.Done
	in.process.Release()
}
