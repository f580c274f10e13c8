//go:build linux

package agents

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/providers"
	"github.com/meshd-project/meshd/runtime/guest/agents/driver"
	"github.com/meshd-project/meshd/runtime/guest/proc"
)

const (
	// warmTime is how long an agent's process waits for the next prompt, and maxWarm how many do.
	warmTime = 10 * time.Minute
	maxWarm  = 4
	openTime = 2 * time.Minute
	// interruptTime is how long an agent has to put its conversation in order before it is killed.
	interruptTime = time.Second
)

// worker is an agent's process. It passes what that does to the run that it is working for.
type worker struct {
	driver.Agent
	process *proc.Piped
	// setup is all that it was started with, except the conversation's id.
	setup string
	token uint64
	run   atomic.Pointer[run]
	idle  *time.Timer
}

func (w *worker) Session(id string)                         { w.run.Load().Session(id) }
func (w *worker) Event(kind api.RunEvent_Kind, text string) { w.run.Load().Event(kind, text) }
func (w *worker) Used(u *api.Usage)                         { w.run.Load().Used(u) }

func (w *worker) Permit(ctx context.Context, effect driver.Effect, what string) (bool, string) {
	return w.run.Load().Permit(ctx, effect, what)
}

func (w *worker) Ask(ctx context.Context, question string, options []string) string {
	return w.run.Load().Ask(ctx, question, options)
}

func providerOf(r *api.RunRequest) (providers.Provider, error) {
	if r.GetAcpCommand() != "" {
		return providers.Provider{Name: "acp", Argv: []string{"sh", "-c", r.GetAcpCommand()}}, nil
	}
	return providers.Find(r.GetProvider())
}

// plan is how a run's agent starts.
func (s *Service) plan(record *api.Run) (driver.Options, proc.Command, error) {
	r := record.GetRequest()
	provider, err := providerOf(r)
	user, userErr := s.accounts.User("")
	if err := cmp.Or(err, userErr); err != nil {
		return driver.Options{}, proc.Command{}, err
	}
	c := s.tasks.Command(record.GetMember(), record.GetToken(), user, &api.StartRequest{Cwd: r.GetDir(), Env: provider.Env})
	o := driver.Options{Provider: provider, Model: r.GetModel(), Effort: r.GetEffort(), Dir: c.Dir, Session: record.GetSession()}
	if provider.Protocol == providers.Codex {
		o.APIKey = c.Env.Get(provider.Keys[0].Name)
	}
	if _, err := c.Env.LookPath(provider.Argv[0], c.Dir); err != nil {
		return o, c, provider.Missing()
	}
	c.Argv = o.Command()
	return o, c, nil
}

// hire returns the conversation's warm process if that is set up as the run needs, and else starts one.
func (s *Service) hire(r *run, record *api.Run) (w *worker, models []string, err error) {
	o, c, err := s.plan(record)
	if err != nil {
		return nil, nil, err
	}
	setup := fmt.Sprint(o.Argv, o.Model, "\n", o.Effort, o.Dir, c.Env)
	if w = s.takeWarm(record.GetConversation()); w != nil {
		select {
		case <-w.process.Done:
		default:
			if w.setup == setup {
				w.run.Store(r)
				return w, nil, nil
			}
		}
		w.process.Dismiss()
	}
	w = &worker{setup: setup, token: record.GetToken()}
	w.run.Store(r)
	if w.process, err = s.accounts.Spawner.StartPiped(c); err != nil {
		return nil, nil, err
	}
	w.Agent = driver.New(o, w.process.Stdin, w.process.Stdout, w)
	go func() {
		// What it has started may hold its output open after it has gone.
		<-w.process.Done
		_ = w.process.Stdout.SetReadDeadline(time.Now().Add(interruptTime))
	}()
	ctx, cancel := context.WithTimeout(r.ctx, openTime)
	defer cancel()
	models, err = w.Open(ctx)
	return w, models, err
}

// explain adds what an agent has said as it ended.
func (w *worker) explain(err error) string {
	if w == nil || !errors.Is(err, driver.ErrEnded) {
		return err.Error()
	}
	select {
	case <-w.process.Done:
		return strings.TrimSuffix(fmt.Sprintf("the agent has exited with %d: %s", w.process.ExitCode(), w.process.Stderr()), ": ")
	case <-time.After(interruptTime):
		return err.Error()
	}
}

// work takes a run from its admission to its end.
func (s *Service) work(r *run, record *api.Run, prompt string) {
	limit, dir := record.GetRequest().GetLimit().AsDuration(), record.GetRequest().GetDir()
	// Without git there is no summary, and the run is as good.
	before, _ := s.project.Record(r.ctx, dir)
	r.mu.Lock()
	r.record.TreeBefore, r.deadline = before, time.Now().Add(limit)
	r.clock = time.AfterFunc(limit, func() {
		r.stop(ending{api.Run_STATE_TIMED_OUT, "it has run for " + limit.String() + ", which is its limit"})
	})
	r.mu.Unlock()
	defer r.clock.Stop()
	w, _, err := s.hire(r, record)
	var text string
	if err == nil {
		r.enter(api.Run_STATE_RUNNING, nil)
		text, err = r.converse(w, prompt)
	}
	result := ending{state: api.Run_STATE_SUCCEEDED}
	if stopped, ok := errors.AsType[ending](context.Cause(r.ctx)); ok {
		result = stopped
	} else if err != nil {
		result = ending{api.Run_STATE_FAILED, w.explain(err)}
	}
	r.stop(result)
	if result.state == api.Run_STATE_SUCCEEDED {
		s.keepWarm(record.GetConversation(), w)
	} else if w != nil {
		w.process.Close()
	}
	var after, summary string
	if before != "" && result.state != api.Run_STATE_INTERRUPTED {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		after, summary, _ = s.project.Summarize(ctx, dir, before)
	}
	r.enter(result.state, func(record *api.Run) {
		record.Text, record.Failure, record.Summary, record.TreeAfter = trim(strings.TrimSpace(text), maxText), trim(result.why, maxEvent), summary, after
	})
}

// converse takes one turn, and another for the notes that could not join it.
func (r *run) converse(w *worker, prompt string) (text string, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(r.ctx, func() {
		time.AfterFunc(interruptTime, cancel)
		// An agent that reads nothing must not hold up its own end.
		_ = w.process.Stdin.SetWriteDeadline(time.Now().Add(interruptTime))
		w.Interrupt(ctx)
	})()
	for prompt != "" {
		r.mu.Lock()
		r.agent = w
		r.mu.Unlock()
		text, err = w.Turn(ctx, prompt)
		r.mu.Lock()
		if prompt = strings.Join(r.notes, "\n\n"); err != nil || r.ctx.Err() != nil {
			prompt = ""
		}
		r.agent, r.notes, r.finishing = nil, nil, prompt == ""
		r.mu.Unlock()
	}
	return text, err
}

func (s *Service) takeWarm(conversation string) *worker {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := s.warm[conversation]
	if delete(s.warm, conversation); w != nil {
		w.idle.Stop()
	}
	return w
}

func (s *Service) keepWarm(conversation string, w *worker) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, other := range s.warm {
		if len(s.warm) >= maxWarm {
			other.idle.Reset(0)
			break
		}
	}
	s.warm[conversation] = w
	w.idle = time.AfterFunc(warmTime, func() {
		if w := s.takeWarm(conversation); w != nil {
			w.process.Dismiss()
		}
	})
}
