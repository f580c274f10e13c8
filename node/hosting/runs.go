//go:build linux

package hosting

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/caller"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const (
	// runsTTL is how long a lease that is held for runs outlasts this node, which is long enough to restart it.
	runsTTL = 10 * time.Minute
	// maxRunList bounds what a guest may make its host store.
	maxRunList = 1 << 20
)

type queueService struct {
	api.UnimplementedQueueServer
	h *Host
}

// Start returns once the run would survive this node's restart, and has a hold of its own on the lease.
func (s queueService) Start(ctx context.Context, r *api.RunRequest) (run *api.Run, err error) {
	h, who := s.h, caller.From(ctx)
	w, err := h.called(ctx)
	if err != nil {
		return nil, err
	}
	t, token := h.tending(w.ID), who.Env.GetLease().GetToken()
	err = h.Visit(ctx, w.ID, func(guest grpc.ClientConnInterface) error {
		t.submitting.Lock()
		defer t.submitting.Unlock()
		// The hold comes first, since the caller's own ends with the call.
		h.holdForRuns(ctx, w.ID, token, durationpb.New(runsTTL))
		if run, err = api.NewAgentsClient(guest).Submit(api.HeaderToken.SetNumber(api.HeaderMember.Set(ctx, who.Member()), token), r); err != nil {
			return err
		}
		list, err := api.NewAgentsClient(guest).Watch(ctx, &api.RunList{})
		if err == nil {
			err = h.keepRuns(w, list)
		}
		return err
	})
	// With nothing to run, this lets the hold go again.
	if h.supervise(w); err != nil {
		return nil, err
	}
	run.EnvName = who.Env.GetName()
	return run, nil
}

func (s queueService) List(ctx context.Context, f *api.RunFilter) (*api.RunList, error) {
	// Guests that do not answer delay it by no more than this.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	list := &api.RunList{}
	for _, w := range s.h.manager.All() {
		env := s.h.Env(w.ID)
		if env == nil || env.GetDeletedAt() != nil || !s.h.dir.Roster().MayUse(caller.From(ctx).Member(), env) || f.GetEnv() != "" && f.GetEnv() != w.ID {
			continue
		}
		for _, r := range currentRuns(ctx, w) {
			if (f.State == nil || f.GetState() == r.GetState()) && slices.Contains([]string{"", r.GetMember()}, f.GetMember()) && slices.Contains([]string{"", r.GetRequest().GetProvider()}, f.GetProvider()) {
				r = proto.CloneOf(r)
				r.EnvName, list.Items = env.GetName(), append(list.Items, r)
			}
		}
	}
	list.KeepNewest(f.GetLimit())
	return list, nil
}

// currentRuns asks the guest while any run may be changing, since the record is a moment behind what its client has been told.
func currentRuns(ctx context.Context, w *workspaces.Workspace) []*api.Run {
	if guest := w.Running(); guest != nil && hasActiveRuns(w) {
		list, err := api.NewAgentsClient(guest).Watch(ctx, &api.RunList{})
		if runs, refusal := ownRuns(w, list); err == nil && refusal == nil {
			return runs
		}
	}
	return w.Record().GetRuns()
}

func ownRuns(w *workspaces.Workspace, list *api.RunList) ([]*api.Run, error) {
	if proto.Size(list) > maxRunList {
		return nil, fault.New(fault.TooLarge, "the workspace's guest has reported more of its runs than there can be")
	}
	// A run's id leads to its workspace, so a guest must not pass one off as another's.
	return slices.DeleteFunc(list.GetItems(), func(r *api.Run) bool { return api.EnvOf(r.GetId()) != w.ID }), nil
}

func (h *Host) keepRuns(w *workspaces.Workspace, list *api.RunList) error {
	runs, err := ownRuns(w, list)
	if err != nil {
		return err
	}
	h.queue.update(w.ID, runs)
	return w.KeepRuns(runs)
}

// holdForRuns is as good as it can be: with no quorum the lease cannot end either, and with a new holder the guest ends the runs.
func (h *Host) holdForRuns(ctx context.Context, env string, token uint64, ttl *durationpb.Duration) {
	if token != 0 {
		_, _ = h.dir.Propose(ctx, &api.Command{Op: &api.Command_HoldForRuns{HoldForRuns: &api.Command_HoldChange{Env: env, Token: token, Hold: &api.Hold{Ttl: ttl}}}})
	}
}

// supervise looks after a workspace's runs until it has none that has not ended. That keeps it awake.
func (h *Host) supervise(w *workspaces.Workspace) {
	t := h.tending(w.ID)
	if env := h.Env(w.ID); env == nil || env.GetDeletedAt() != nil || !t.supervised.CompareAndSwap(false, true) {
		return
	}
	go func() {
		err := h.wakeForRuns(w, func(guest grpc.ClientConnInterface) error { return h.followRuns(w, t, api.NewAgentsClient(guest)) })
		if err == nil {
			return
		}
		h.queue.update(w.ID, nil)
		if fault.Is(err, fault.OutcomeUnknown) && h.Env(w.ID) != nil {
			// It was stopped. Only what is still queued is a reason to start it again.
			runs := proto.CloneOf(&api.RunList{Items: w.Record().GetRuns()}).GetItems()
			for _, r := range unended(runs) {
				if !h.isDue(w, r) {
					r.State, r.Question = api.Run_STATE_INTERRUPTED, nil
				}
			}
			if _ = w.KeepRuns(runs); !hasActiveRuns(w) {
				h.holdForRuns(h.ctx, w.ID, h.Env(w.ID).GetLease().GetToken(), nil)
			}
		} else if h.ctx.Err() == nil && !fault.Is(err, fault.Moved, fault.EnvNotFound) {
			slog.Warn("cannot look after a workspace's runs", "workspace", w.ID, "error", err)
			time.Sleep(retryTime)
		}
		t.supervised.Store(false)
	}()
}

// isDue is true of a run that is a reason to start its workspace.
func (h *Host) isDue(w *workspaces.Workspace, r *api.Run) bool {
	return r.GetState() == api.Run_STATE_QUEUED && h.dir.Roster().MayUse(r.GetMember(), cmp.Or(h.Env(w.ID), &api.Env{}))
}

// wakeForRuns is Visit, but starts no workspace for those who have lost it: its start command would get its new owner's secrets.
func (h *Host) wakeForRuns(w *workspaces.Workspace, use func(grpc.ClientConnInterface) error) error {
	// This stops one that has changed hands.
	if _, err := h.workspace(w.ID); err != nil {
		return err
	}
	env, runs := cmp.Or(h.Env(w.ID), &api.Env{}), unended(w.Record().GetRuns())
	if w.Running() == nil && !slices.ContainsFunc(runs, func(r *api.Run) bool { return h.dir.Roster().MayUse(r.GetMember(), env) }) {
		return fault.New(fault.OutcomeUnknown, "the workspace has stopped")
	}
	return h.Visit(h.ctx, w.ID, use)
}

func (h *Host) followRuns(w *workspaces.Workspace, t *tending, agents api.AgentsClient) error {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	changed, failed := make(chan struct{}, 1), make(chan error, 1)
	go func() {
		for known := (&api.RunList{}); ; {
			list, err := agents.Watch(ctx, known)
			if err != nil {
				failed <- err
				return
			}
			known = &api.RunList{Version: list.GetVersion()}
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()
	for renew := time.NewTimer(runsTTL / 10); ; {
		if over, err := h.refreshRuns(ctx, w, t, agents); over || err != nil {
			return err
		}
		run, turn := h.queue.next(w.ID)
		if run != nil {
			if err := h.admit(ctx, w, agents, run); err != nil {
				return err
			}
			continue
		}
		select {
		case <-changed:
		case <-turn:
		case <-renew.C:
			for _, r := range slices.CompactFunc(unended(w.Record().GetRuns()), func(a, b *api.Run) bool { return a.GetToken() == b.GetToken() }) {
				h.holdForRuns(ctx, w.ID, r.GetToken(), durationpb.New(runsTTL))
			}
			renew.Reset(runsTTL / 10)
		case err := <-failed:
			return err
		}
	}
}

// refreshRuns asks the guest, and ends the supervision if it has nothing left. No run can be submitted between the two.
func (h *Host) refreshRuns(ctx context.Context, w *workspaces.Workspace, t *tending, agents api.AgentsClient) (over bool, _ error) {
	t.submitting.Lock()
	defer t.submitting.Unlock()
	asking, cancel := context.WithTimeout(ctx, fenceTime)
	defer cancel()
	w.Nudge()
	list, err := agents.Watch(asking, &api.RunList{})
	if err == nil {
		err = h.keepRuns(w, list)
	}
	if err != nil || hasActiveRuns(w) {
		return false, err
	}
	h.holdForRuns(ctx, w.ID, h.Env(w.ID).GetLease().GetToken(), nil)
	t.supervised.Store(false)
	return true, nil
}

// admit starts a run after its checkpoint, if its member may still change the workspace.
func (h *Host) admit(ctx context.Context, w *workspaces.Workspace, agents api.AgentsClient, run *api.Run) error {
	admitted, env := &api.Run{Id: run.GetId()}, cmp.Or(h.Env(w.ID), &api.Env{})
	undo := &api.Checkpoint{Name: "before-run-" + run.GetId()[max(0, len(run.GetId())-8):], Kind: api.Checkpoint_KIND_UNDO, Member: run.GetMember()}
	if env.GetLease().GetToken() != run.GetToken() || !h.dir.Roster().MayUse(run.GetMember(), env) {
		admitted.State, admitted.Failure = api.Run_STATE_INTERRUPTED, "the workspace has passed to someone else"
	} else if err := w.Take(ctx, undo); err != nil && !fault.Is(err, fault.NameTaken) {
		admitted.State, admitted.Failure = api.Run_STATE_FAILED, "cannot take the checkpoint that would undo it: "+fault.From(err).Error()
	}
	admitted.Checkpoint = undo.GetName()
	_, err := agents.Admit(ctx, admitted)
	return err
}
