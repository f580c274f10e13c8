package mcp

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	jobPrefix = "job"
	// jobMemory is how long a finished job's result is kept.
	jobMemory = time.Hour
)

// jobs are the calls that outlasted the client's patience, such as a large
// upload or a first image build. They go on in the bridge, under a task id.
type jobs struct{ byID sync.Map }

type job struct {
	done   chan struct{}
	cancel context.CancelFunc
	reply  *reply
	err    error
}

func isJob(id text) bool { return strings.HasPrefix(string(id), jobPrefix+"_") }

func (all *jobs) run(ctx context.Context, patience time.Duration, work func(context.Context) (*reply, error)) (*reply, error) {
	own, cancel := context.WithCancel(context.WithoutCancel(ctx))
	j := &job{done: make(chan struct{}), cancel: cancel}
	go func() {
		defer cancel()
		defer close(j.done)
		j.reply, j.err = work(own)
	}()
	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-j.done:
		return j.reply, j.err
	case <-ctx.Done():
		cancel()
		return nil, ctx.Err()
	case <-timer.C:
	}
	id := api.NewID(jobPrefix)
	all.byID.Store(id, j)
	context.AfterFunc(own, func() { time.AfterFunc(jobMemory, func() { all.byID.Delete(id) }) })
	return stillRunning(id), nil
}

func stillRunning(id string) *reply {
	return say("status: running").line("task_id: %s", id).line("next: it goes on; call shell_task_output with this task_id and wait_ms")
}

func (all *jobs) find(id text) (*job, error) {
	if j, ok := all.byID.Load(string(id)); ok {
		return j.(*job), nil
	}
	return nil, fault.New(fault.TaskNotFound, "this session has no task %.64q", id).Fix("check what was done, and repeat the call if need be")
}

func (all *jobs) output(ctx context.Context, id text, wait time.Duration) (*reply, error) {
	j, err := all.find(id)
	if err != nil {
		return nil, err
	}
	select {
	case <-j.done:
	case <-time.After(max(wait, time.Millisecond)):
		return stillRunning(string(id)), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if j.err != nil || strings.HasPrefix(string(j.reply.text), "status: ") {
		return j.reply, j.err
	}
	r := say("status: completed").block("", string(j.reply.text))
	r.images = j.reply.images
	return r, nil
}
