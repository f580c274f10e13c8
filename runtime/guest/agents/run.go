//go:build linux

package agents

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/agents/driver"
	"github.com/meshd-project/meshd/runtime/guest/output"
)

// ending is why a run was stopped from outside.
type ending struct {
	state api.Run_State
	why   string
}

func (e ending) Error() string { return e.why }

// run is one run, and the driver's Listener while it goes on.
type run struct {
	s       *Service
	journal journal
	// ctx ends, with an ending as its cause, when the run is to stop. done closes when it has.
	ctx  context.Context
	stop context.CancelCauseFunc
	done chan struct{}
	// claimed is set by whoever takes it out of the queue.
	claimed atomic.Bool
	// turn is held by the one question that is open.
	turn chan struct{}

	mu      sync.Mutex
	record  *api.Run
	size    func() uint64
	changed output.Signal
	replies chan *api.RunReply
	// agent is set while a turn is under way, and notes are for the next.
	agent driver.Agent
	notes []string
	// finishing is true from when no further turn will be taken.
	finishing bool
	// clock ends the run at its deadline, and is stopped while it waits.
	clock    *time.Timer
	deadline time.Time
}

func (s *Service) newRun(record *api.Run) *run {
	r := &run{s: s, journal: journalOf(record.GetId()), record: record, done: make(chan struct{}), turn: make(chan struct{}, 1)}
	r.size = sync.OnceValue(r.journal.size)
	r.ctx, r.stop = context.WithCancelCause(context.Background())
	if record.Ended() {
		close(r.done)
	}
	return r
}

// snapshot is the record with no more of the prompt than a list shows.
func (r *run) snapshot() *api.Run {
	const shownPrompt = 200
	r.mu.Lock()
	defer r.mu.Unlock()
	record := proto.CloneOf(r.record)
	record.Request.Prompt = strings.ToValidUTF8(record.GetRequest().GetPrompt()[:min(shownPrompt, len(record.GetRequest().GetPrompt()))], "")
	return record
}

// log needs the mutex.
func (r *run) log(e *api.RunEvent) {
	size := r.size()
	if size > maxEvents && e.GetKind() < api.RunEvent_KIND_QUESTION {
		return
	}
	after := r.journal.append(size, e)
	if size <= maxEvents && after > maxEvents {
		after = r.journal.append(after, &api.RunEvent{Kind: api.RunEvent_KIND_WARNING, Text: "the journal is full, so only questions and the result follow"})
	}
	r.size = func() uint64 { return after }
	r.changed.Raise()
}

// enter changes the state, unless the run has ended. edit runs with the mutex held.
func (r *run) enter(state api.Run_State, edit func(*api.Run)) {
	r.mu.Lock()
	if r.record.Ended() {
		r.mu.Unlock()
		return
	}
	if r.record.State, r.record.Question = state, nil; edit != nil {
		edit(r.record)
	}
	r.log(&api.RunEvent{Kind: api.RunEvent_KIND_STATE, Text: state.Word()})
	ended, notify := r.record.Ended(), r.record.GetRequest().GetNotify()
	if ended {
		r.record.EndedAt = timestamppb.Now()
		defer close(r.done)
	}
	// On a full disk the run goes on in memory, and a restart finds it interrupted.
	_ = r.journal.save(r.record)
	env := []string{"MESHD_RUN_ID=" + r.record.GetId(), "MESHD_RUN_STATE=" + state.Word(), "MESHD_RUN_QUESTION=" + strings.ReplaceAll(r.record.GetQuestion().GetText(), "\x00", "")}
	r.mu.Unlock()
	if notify != "" && state >= api.Run_STATE_WAITING && state != api.Run_STATE_INTERRUPTED {
		_ = r.s.tasks.StartBackground(notify, env...)
	}
	r.s.raise()
}

// end stops the run, and returns once its processes are gone.
func (r *run) end(e ending) {
	r.stop(e)
	if r.claimed.CompareAndSwap(false, true) {
		r.enter(e.state, func(record *api.Run) { record.Failure = e.why })
	}
	<-r.done
}

func (r *run) Session(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if id != r.record.GetSession() {
		r.record.Session = id
		_ = r.journal.save(r.record)
	}
}

func (r *run) Event(kind api.RunEvent_Kind, text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if text != "" && !r.record.Ended() {
		r.log(&api.RunEvent{Kind: kind, Text: text})
	}
}

func (r *run) Used(u *api.Usage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.record.Ended() {
		r.record.Usage = r.record.GetUsage().Add(u)
		r.log(&api.RunEvent{Kind: api.RunEvent_KIND_USAGE, Usage: u, Text: u.Words()})
	}
}

// Permit is the approval modes, the same for every provider.
func (r *run) Permit(ctx context.Context, effect driver.Effect, what string) (bool, string) {
	free := map[api.Approval]driver.Effect{api.Approval_APPROVAL_READ_ONLY: driver.Reads, api.Approval_APPROVAL_DEFAULT: driver.Changes, api.Approval_APPROVAL_FULL: driver.Reaches}
	if record := r.snapshot(); r.ctx.Err() != nil || record.Ended() {
		return false, "the run is over"
	} else if effect <= free[record.GetRequest().GetApproval()] {
		return true, ""
	}
	reply := r.await(ctx, &api.Question{Text: what, Approval: true})
	return reply.GetAllow(), cmp.Or(reply.GetText(), "the user has refused this")
}

func (r *run) Ask(ctx context.Context, question string, options []string) string {
	return r.await(ctx, &api.Question{Text: question, Options: options}).GetText()
}

// await stops the clock until a person replies. With nobody there it goes on waiting, and if the run ends it returns nil.
func (r *run) await(ctx context.Context, q *api.Question) (reply *api.RunReply) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return nil
	}
	replies, left := make(chan *api.RunReply, 1), time.Duration(0)
	q.Id, q.Text = api.NewID("ask"), trim(q.GetText(), maxText)
	r.enter(api.Run_STATE_WAITING, func(record *api.Run) {
		r.clock.Stop()
		record.Question, r.replies, left = q, replies, time.Until(r.deadline)
		r.log(&api.RunEvent{Kind: api.RunEvent_KIND_QUESTION, Text: q.GetText()})
	})
	select {
	case reply = <-replies:
	case <-ctx.Done():
	}
	r.enter(api.Run_STATE_RUNNING, func(*api.Run) {
		r.replies, r.deadline = nil, time.Now().Add(left)
		r.clock.Reset(left)
	})
	return reply
}

// reply answers the open question, or passes on a note.
func (r *run) reply(ctx context.Context, reply *api.RunReply) error {
	r.mu.Lock()
	q, agent, changed := r.record.GetQuestion(), r.agent, r.changed.Next()
	err := r.checkReply(reply)
	if err == nil {
		verdict := ""
		if q.GetApproval() && reply.GetAllow() {
			verdict = "allowed "
		} else if q.GetApproval() {
			verdict = "denied "
		}
		r.log(&api.RunEvent{Kind: api.RunEvent_KIND_REPLY, Text: strings.TrimSpace(verdict + reply.GetText())})
		if q != nil {
			r.replies <- reply
			r.replies, changed = nil, r.changed.Next()
		}
	}
	r.mu.Unlock()
	switch {
	case err != nil:
	case q != nil:
		// The caller's next look must not find the same question.
		<-changed
	case agent == nil || !agent.Steer(ctx, reply.GetText()):
		r.mu.Lock()
		defer r.mu.Unlock()
		r.notes = append(r.notes, reply.GetText())
	}
	return err
}

// checkReply needs the mutex.
func (r *run) checkReply(reply *api.RunReply) error {
	switch q := r.record.GetQuestion(); {
	case r.record.Ended() || r.finishing:
		return fault.New(fault.Conflict, "the run has ended").Fix("start another in the conversation %s", r.record.GetConversation())
	case q != nil && r.replies == nil, reply.GetQuestion() != "" && reply.GetQuestion() != q.GetId(), q == nil && reply.Allow != nil:
		return fault.New(fault.Conflict, "the run does not wait for that").Fix("look at its output")
	case q.GetApproval() && reply.Allow == nil:
		return fault.New(fault.Invalid, "the run asks whether it may %.200s", q.GetText()).Fix("answer allow or deny")
	case !q.GetApproval() && reply.GetText() == "":
		return fault.New(fault.Invalid, "the reply has no text")
	}
	return nil
}

// page waits as asked, and returns the run with some of its events.
func (r *run) page(ctx context.Context, c *api.RunCursor) *api.RunPage {
	ctx, cancel := context.WithTimeout(ctx, min(c.GetWait().AsDuration(), api.ReattachWindow))
	defer cancel()
	for {
		r.mu.Lock()
		changed, size, state := r.changed.Next(), r.size(), r.record.GetState()
		r.mu.Unlock()
		ready := size > c.GetCursor()
		if c.GetUntilSettled() {
			ready = state == api.Run_STATE_WAITING
		}
		if record := r.snapshot(); record.GetState() == state && (ready || record.Ended() || ctx.Err() != nil) {
			page := &api.RunPage{Run: record}
			page.Events, page.Cursor = r.journal.read(c.GetCursor(), size, int(min(cmp.Or(c.GetMaxBytes(), maxPage), maxPage)))
			page.More = page.GetCursor() < size && len(page.GetEvents()) > 0
			return page
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
