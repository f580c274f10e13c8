//go:build linux

package hosting

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const (
	tendPause = time.Second
	// ghostPause is how often the whole directory is searched for entries with no workspace behind them.
	ghostPause = 30 * time.Second
	fenceTime  = 30 * time.Second
)

// tending is what the host knows of keeping one workspace in step.
type tending struct {
	// busy is held while it is created or reconciled.
	busy sync.Mutex
	// queued is true while a goroutine is on its way to reconcile it.
	queued atomic.Bool
	// recorded is the entry, and the profiles and secrets, that its record was last made from.
	recorded atomic.Pointer[recorded]
	fenced   atomic.Uint64
	// failure keeps one cause from being logged every second.
	failure string
	// moving is true while this run of the node is taking it to another host.
	moving atomic.Bool
	// held is set while changing calls have to wait for a move, and changes counts those under way.
	held    atomic.Pointer[chan struct{}]
	changes atomic.Int64
	// fetching is held while a copy is written to, and stagedAt is when a move last did that.
	fetching sync.Mutex
	stagedAt atomic.Int64
	// sent has what each replica's host was last sent.
	sent sync.Map
	// supervised is true while a goroutine looks after its runs.
	supervised atomic.Bool
	// submitting is held while its runs are read from the guest, or one is added.
	submitting sync.Mutex
	// failedAt is when an automatic checkpoint last failed.
	failedAt time.Time
}

type recorded struct {
	env        *api.Env
	generation uint64
}

func (h *Host) tending(id string) *tending {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.tended[id] == nil {
		h.tended[id] = &tending{}
	}
	return h.tended[id]
}

// Run keeps workspaces and the directory in step until ctx ends.
func (h *Host) Run(ctx context.Context) {
	h.queue.resume(h.manager.All())
	h.manager.KeepSpares(func() *api.Limits { return h.limits(nil, nil) })
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { h.forgetGhosts(ctx) })
	tick, ghosts := beat.Next(tendPause), time.NewTicker(ghostPause)
	defer ghosts.Stop()
	for timed := true; ; {
		changed := h.dir.Changed()
		for _, w := range h.manager.All() {
			t := h.tending(w.ID)
			if token := h.dir.Env(w.ID).GetLease().GetToken(); token > t.fenced.Load() {
				t.fenced.Store(token)
				work.Go(func() { h.fence(ctx, w, token) })
			}
			if timed && hasActiveRuns(w) {
				h.supervise(w)
			}
			if (timed && h.due(w) || !h.upToDate(w, t)) && t.queued.CompareAndSwap(false, true) {
				work.Go(func() {
					defer t.queued.Store(false)
					h.reconcileAndLog(ctx, w, t)
				})
			}
		}
		if !timed {
			time.Sleep(state.BurstPause)
		}
		select {
		case <-changed:
			timed = false
		case <-tick:
			timed, tick = true, beat.Next(tendPause)
		case <-ghosts.C:
			work.Go(func() { h.forgetGhosts(ctx) })
		case <-ctx.Done():
			return
		}
	}
}

// due reports whether time alone may have given the workspace something to be done.
func (h *Host) due(w *workspaces.Workspace) bool {
	env := h.dir.Env(w.ID)
	if w.Record().GetCopy() && env.GetNode() != h.dir.Links.Self {
		return !slices.Contains(env.Keepers(), h.dir.Links.Self) || env.GetPurge() || expired(env)
	}
	return env.GetNode() != h.dir.Links.Self || env.GetDeletedAt() != nil || env.GetMove() != nil || w.Record().GetLeaving() != "" || w.NeedsTending(h.idle(env))
}

func (h *Host) upToDate(w *workspaces.Workspace, t *tending) bool {
	r := t.recorded.Load()
	return r != nil && r.env == h.dir.Env(w.ID) && r.generation == h.dir.Generation()
}

func (h *Host) reconcileAndLog(ctx context.Context, w *workspaces.Workspace, t *tending) {
	err := h.reconcile(ctx, w)
	if err == nil || ctx.Err() != nil || fault.Is(err, fault.NoQuorum) {
		t.failure = ""
	} else if err.Error() != t.failure {
		t.failure = err.Error()
		slog.Warn("cannot bring a workspace in line with the directory", "workspace", w.ID, "error", err)
	}
}

// fence ends the former holder's work without waiting for the new one's first
// call. That call would do the same, so a failure here loses nothing.
func (h *Host) fence(ctx context.Context, w *workspaces.Workspace, token uint64) {
	if guest := w.Running(); guest != nil {
		ctx, cancel := context.WithTimeout(api.HeaderToken.SetNumber(ctx, token), fenceTime)
		defer cancel()
		_, _ = api.NewGuestClient(guest).Fence(ctx, &emptypb.Empty{})
	}
}

// limits are those of the workspace's profile, or of the default one for no workspace.
func (h *Host) limits(env *api.Env, otherwise *api.Limits) *api.Limits {
	if profile, err := h.dir.Roster().Profile(env.GetProfile()); err == nil {
		return profile.GetLimits()
	}
	return otherwise
}

func (h *Host) idle(env *api.Env) time.Duration {
	profile, _ := h.dir.Roster().Profile(env.GetProfile())
	return profile.GetIdle().AsDuration()
}

// record copies the directory's entry into the host's own record, if it has changed.
func (h *Host) record(w *workspaces.Workspace) error {
	t := h.tending(w.ID)
	if h.upToDate(w, t) {
		return nil
	}
	now := &recorded{h.dir.Env(w.ID), h.dir.Generation()}
	w.Serve(h.personal(w))
	if now.env.GetNode() == h.dir.Links.Self {
		if err := w.TakeOver(h.ctx); err != nil {
			return err
		}
		// What its former users have left running must not get to use the new owner's secrets.
		if now.env.GetOwner() != w.Record().GetEnv().GetOwner() && !now.env.GetTeam() {
			if err := w.Stop(h.ctx); err != nil {
				return err
			}
		}
		if err := w.Update(h.dir.Roster().GetMeshId(), directory.WithoutLease(now.env), h.limits(now.env, w.Record().GetLimits())); err != nil {
			return err
		}
	}
	t.recorded.Store(now)
	go w.Recheck()
	return nil
}

// reconcile does what the directory's entry asks of a workspace. Only an entry
// that says so destroys a disk: a missing one is written again.
func (h *Host) reconcile(ctx context.Context, w *workspaces.Workspace) error {
	t := h.tending(w.ID)
	t.busy.Lock()
	defer t.busy.Unlock()
	env := h.dir.Env(w.ID)
	switch {
	case h.manager.Get(w.ID) == nil || h.dir.Self() == nil:
		return nil
	case t.moving.Load() && !env.GetPurge():
		return nil
	case w.Record().GetCopy() && env.GetNode() != h.dir.Links.Self:
		return h.reconcileCopy(ctx, w, t)
	case env != nil && env.GetNode() != h.dir.Links.Self && !env.GetPurge():
		return h.reconcileGone(ctx, w, t)
	case env.GetMove() != nil || env != nil && w.Record().GetLeaving() != "" && !env.GetPurge():
		return h.callOff(ctx, w, t)
	case env == nil:
		_ = w.Tend(ctx, h.idle(w.Record().GetEnv()))
		if !h.dir.Fresh(ctx) || h.dir.Env(w.ID) != nil {
			return nil
		}
		return h.register(ctx, h.rehome(w.Record()), true)
	case env.GetPurge():
		return h.purge(ctx, w.ID)
	case env.GetDeletedAt() == nil:
		if err := h.record(w); err != nil {
			return err
		}
		return w.Tend(ctx, h.idle(env))
	}
	if err := w.Stop(ctx); err != nil {
		return err
	}
	if expired(env) {
		return h.forget(ctx, w.ID, false)
	}
	return h.record(w)
}

// expired is true of a deleted workspace that can no longer be undeleted.
func expired(env *api.Env) bool {
	return env.GetDeletedAt() != nil && time.Since(env.GetDeletedAt().AsTime()) > api.UndeleteWindow
}

// rehome gives a workspace to this host's member if its owner is not in this mesh.
func (h *Host) rehome(record *api.HostedEnv) *api.Env {
	env, roster := proto.CloneOf(record.GetEnv()), h.dir.Roster()
	_, missing := roster.Member(env.GetOwner())
	if env.GetTeam() {
		_, missing = roster.Team(env.GetOwner())
	}
	if missing != nil || record.GetMeshId() != roster.GetMeshId() {
		env.Owner, env.Creator, env.Team = h.dir.Self().GetMember(), h.dir.Self().GetMember(), false
	}
	return env
}

func (h *Host) register(ctx context.Context, env *api.Env, late bool) error {
	_, err := h.dir.Propose(ctx, &api.Command{Op: &api.Command_RegisterEnv_{RegisterEnv: &api.Command_RegisterEnv{Env: env, Late: late}}})
	if err == nil && late && h.dir.Fresh(ctx) && h.dir.Env(env.GetId()).GetName() != env.GetName() {
		slog.Warn("a workspace's name was taken while it was not in the directory", "was", env.GetName(), "now", h.dir.Env(env.GetId()).GetName())
	}
	return err
}

func (h *Host) forget(ctx context.Context, id string, gone bool) error {
	_, err := h.dir.Propose(ctx, &api.Command{Op: &api.Command_ForgetEnv_{ForgetEnv: &api.Command_ForgetEnv{Id: id, Gone: gone}}})
	return err
}

func (h *Host) purge(ctx context.Context, id string) error {
	if w := h.manager.Get(id); w != nil {
		if err := w.Purge(ctx); err != nil {
			return err
		}
	}
	h.mu.Lock()
	delete(h.tended, id)
	h.mu.Unlock()
	if h.dir.Fresh(ctx); h.dir.Env(id).GetNode() == h.dir.Links.Self {
		// If this fails, forgetGhosts does it later.
		_ = h.forget(ctx, id, true)
	}
	return nil
}

// forgetGhosts drops the entries that a crash or a lost quorum left behind. One with
// a replica stays to be recovered, since it may be this host's disk that was lost.
func (h *Host) forgetGhosts(ctx context.Context) {
	mine := h.dir.Envs(func(env *api.Env) bool { return env.GetNode() == h.dir.Links.Self })
	for _, env := range slices.DeleteFunc(mine, func(env *api.Env) bool { return h.manager.Get(env.GetId()) != nil }) {
		if !env.GetPurge() && !expired(env) && slices.ContainsFunc(h.dir.Roster().Hosts(), func(host *api.Node) bool {
			files, answered := h.has(ctx, host.GetId(), env.GetId())
			return files || !answered && slices.Contains(env.GetReplicaNodes(), host.GetId())
		}) {
			continue
		}
		// Its creation may be under way.
		t := h.tending(env.GetId())
		t.busy.Lock()
		if h.manager.Get(env.GetId()) == nil {
			_ = h.purge(ctx, env.GetId())
		}
		t.busy.Unlock()
	}
}
