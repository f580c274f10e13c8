//go:build linux

// Package agents runs coding agents in a workspace. Their runs and journals are
// the guest's, so they outlive any client and meshd. The host says when each may start.
package agents

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/providers"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/guest/project"
	"github.com/meshd-project/meshd/runtime/guest/tasks"
)

// Service implements api.AgentsServer.
type Service struct {
	api.UnimplementedAgentsServer
	accounts *proc.Accounts
	ledger   *calls.Ledger
	tasks    *tasks.Service
	project  *project.Service
	// submitting makes a key's check and its run one step.
	submitting sync.Mutex

	mu  sync.Mutex
	env string
	// runs are oldest first.
	runs    []*run
	warm    map[string]*worker
	version uint64
	changed output.Signal
}

// New returns a service that has yet to read its journals.
func New(accounts *proc.Accounts, ledger *calls.Ledger, tasks *tasks.Service, project *project.Service) *Service {
	return &Service{accounts: accounts, ledger: ledger, tasks: tasks, project: project, warm: map[string]*worker{}, version: uint64(time.Now().UnixNano())}
}

// Configure reads the journals, the first time. What was under way when the workspace stopped is interrupted, and what was queued still is.
func (s *Service) Configure(c *api.GuestConfig) {
	s.mu.Lock()
	first := s.env == ""
	s.env = c.GetEnvId()
	s.mu.Unlock()
	if !first {
		return
	}
	var runs []*run
	for _, record := range storedRuns() {
		r := s.newRun(record)
		if runs = append(runs, r); record.GetState() != api.Run_STATE_QUEUED {
			r.end(errStopped)
		}
	}
	slices.SortFunc(runs, func(a, b *run) int { return a.record.GetCreatedAt().AsTime().Compare(b.record.GetCreatedAt().AsTime()) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runs = runs
}

var errStopped = ending{api.Run_STATE_INTERRUPTED, "the workspace was stopped or moved, or its host went down"}

func (s *Service) raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	s.changed.Raise()
}

func (s *Service) all() []*run {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.runs)
}

func (s *Service) find(id string) (*run, error) {
	for _, r := range s.all() {
		if r.journal == journalOf(id) {
			return r, nil
		}
	}
	return nil, fault.New(fault.TaskNotFound, "the workspace has no run %.64q, or no longer keeps it", id).Fix("see `meshctl agent list`")
}

// endAll returns once the runs that match have ended.
func (s *Service) endAll(e ending, match func(*api.Run) bool) {
	var ending sync.WaitGroup
	for _, r := range s.all() {
		if record := r.snapshot(); !record.Ended() && match(record) {
			ending.Go(func() { r.end(e) })
		}
	}
	ending.Wait()
}

// Halt ends the runs that are under way, for a workspace that is about to stop.
func (s *Service) Halt() {
	s.endAll(errStopped, func(r *api.Run) bool { return r.GetState() != api.Run_STATE_QUEUED })
}

// EndBefore ends the runs and the waiting agents of earlier leases.
func (s *Service) EndBefore(token uint64) {
	s.endAll(ending{api.Run_STATE_INTERRUPTED, "the workspace's lease has passed to another holder"}, func(r *api.Run) bool { return r.GetToken() < token })
	s.mu.Lock()
	warm := maps.Clone(s.warm)
	s.mu.Unlock()
	for conversation, w := range warm {
		if w.token < token && s.takeWarm(conversation) != nil {
			w.process.Dismiss()
		}
	}
}

// Trees is project.Service's RunTrees.
func (s *Service) Trees(id string) (dir, before, after string, _ error) {
	r, err := s.find(id)
	if err != nil {
		return "", "", "", err
	}
	record := r.snapshot()
	if record.GetTreeBefore() == "" {
		return "", "", "", fault.New(fault.Conflict, "the run has not started, or the workspace had no git when it did")
	}
	return record.GetRequest().GetDir(), record.GetTreeBefore(), record.GetTreeAfter(), nil
}

// Admit implements api.AgentsServer.
func (s *Service) Admit(_ context.Context, admitted *api.Run) (*api.Run, error) {
	r, err := s.find(admitted.GetId())
	switch {
	case err != nil:
		return nil, err
	case admitted.GetFailure() != "":
		r.end(ending{admitted.GetState(), admitted.GetFailure()})
	case r.claimed.CompareAndSwap(false, true):
		var prompt string
		session := s.last(r.snapshot().GetConversation(), func(earlier *api.Run) bool { return earlier.GetSession() != "" }).GetSession()
		r.enter(api.Run_STATE_STARTING, func(record *api.Run) {
			record.Checkpoint, record.Session, prompt = admitted.GetCheckpoint(), session, record.GetRequest().GetPrompt()
		})
		go s.work(r, r.snapshot(), prompt)
	}
	return r.snapshot(), nil
}

// last returns a conversation's newest run that matches, or nil.
func (s *Service) last(conversation string, match func(*api.Run) bool) *api.Run {
	for _, r := range slices.Backward(s.all()) {
		if record := r.snapshot(); record.GetConversation() == conversation && match(record) {
			return record
		}
	}
	return nil
}

// Watch implements api.AgentsServer.
func (s *Service) Watch(ctx context.Context, known *api.RunList) (*api.RunList, error) {
	const shown = 200
	s.mu.Lock()
	changed, version := s.changed.Next(), s.version
	s.mu.Unlock()
	if version == known.GetVersion() {
		select {
		case <-changed:
			return s.Watch(ctx, known)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	list := &api.RunList{Version: version}
	for _, r := range s.all() {
		record := r.snapshot()
		record.Text, record.Summary, record.Failure, record.Digest = "", "", trim(record.GetFailure(), shown), nil
		record.Request = &api.RunRequest{Prompt: record.GetRequest().GetPrompt(), Provider: record.GetRequest().GetProvider(), Model: record.GetRequest().GetModel()}
		if record.GetQuestion() != nil {
			record.Question = &api.Question{Id: record.GetQuestion().GetId(), Text: trim(record.GetQuestion().GetText(), shown), Approval: record.GetQuestion().GetApproval()}
		}
		list.Items = append(list.Items, record)
	}
	return list, nil
}

// Read implements api.AgentsServer.
func (s *Service) Read(ctx context.Context, c *api.RunCursor) (*api.RunPage, error) {
	r, err := s.find(c.GetRun())
	if err != nil {
		return nil, err
	}
	return r.page(ctx, c), nil
}

// Reply implements api.AgentsServer.
func (s *Service) Reply(ctx context.Context, reply *api.RunReply) (*api.Run, error) {
	r, err := s.find(reply.GetRun())
	if err != nil {
		return nil, err
	}
	_, err = calls.Once(ctx, s.ledger, func() (struct{}, error) { return struct{}{}, r.reply(ctx, reply) })
	return r.snapshot(), err
}

// Cancel implements api.AgentsServer.
func (s *Service) Cancel(ctx context.Context, reply *api.RunReply) (*api.Run, error) {
	r, err := s.find(reply.GetRun())
	if err != nil {
		return nil, err
	}
	r.end(ending{api.Run_STATE_CANCELLED, api.HeaderMember.Get(ctx) + " has cancelled it"})
	return r.snapshot(), nil
}

// Providers implements api.AgentsServer.
func (s *Service) Providers(ctx context.Context, _ *emptypb.Empty) (*api.ProviderList, error) {
	list := &api.ProviderList{}
	var asking sync.WaitGroup
	defer asking.Wait()
	for _, p := range providers.All {
		// A run that has ended hears nothing and permits nothing.
		record := &api.Run{State: api.Run_STATE_FAILED, Member: api.HeaderMember.Get(ctx), Token: api.HeaderToken.Number(ctx), Request: &api.RunRequest{Provider: p.Name}}
		_, c, missing := s.plan(record)
		status := &api.ProviderStatus{Name: p.Name, Installed: missing == nil}
		if list.Items = append(list.Items, status); c.User != nil {
			_, noFile := os.Stat(filepath.Join(c.User.Home, p.Login))
			status.LoggedIn = p.Login != "" && noFile == nil || slices.ContainsFunc(p.Keys, func(k providers.Key) bool { return c.Env.Get(k.Name) != "" })
		}
		if missing == nil {
			asking.Go(func() {
				r := s.newRun(record)
				defer context.AfterFunc(ctx, func() { r.stop(nil) })()
				w, models, err := s.hire(r, record)
				if status.Models = models; err != nil {
					status.Failure = trim(w.explain(err), maxEvent)
				}
				if w != nil {
					w.process.Close()
				}
			})
		}
	}
	return list, nil
}
