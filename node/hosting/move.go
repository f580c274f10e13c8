//go:build linux

package hosting

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const (
	// A move copies again while the workspace runs, up to maxRounds times, until a round is this quick.
	quickRound = time.Second
	maxRounds  = 3
	// settleTime is how long calls and commands that are under way have to end before a move stops the workspace.
	settleTime = 2 * time.Second
	// A transfer that is cut off is tried again for resumeTime.
	resumeTime = 20 * time.Second
)

// Change implements router.Host.
func (h *Host) Change(ctx context.Context, id string) (done func(), _ error) {
	t := h.tending(id)
	for {
		t.changes.Add(1)
		held := t.held.Load()
		if held == nil {
			return func() { t.changes.Add(-1) }, nil
		}
		t.changes.Add(-1)
		select {
		case <-*held:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// running names what a move would end.
func running(w *workspaces.Workspace) string {
	var names []string
	for _, p := range w.Processes() {
		if p.GetPid() != 1 && !slices.Contains(names, p.GetName()) {
			names = append(names, p.GetName())
		}
	}
	return strings.Join(names, ", ")
}

func (s history) Move(r *api.Relocation, stream grpc.ServerStreamingServer[api.Progress]) error {
	w, err := s.h.called(stream.Context())
	if err != nil {
		return err
	}
	to, err := s.h.dir.Roster().NodeNamed(r.GetNode())
	if err != nil {
		return err
	}
	if names := running(w); names != "" && !r.GetYes() {
		return fault.New(fault.NeedsConsent, "a move ends the workspace's processes, and these are running: %s", names).Fix("add --yes to go on")
	}
	// This call is one of those under way.
	t := s.h.tending(w.ID)
	t.changes.Add(-1)
	defer t.changes.Add(1)
	return s.h.move(w, to, func(line string) { _ = stream.Send(&api.Progress{Line: line}) })
}

func (h *Host) step(ctx context.Context, cmd *api.Command) error {
	committed, err := h.dir.Propose(ctx, cmd)
	if err == nil && !h.dir.Reach(ctx, committed.GetIndex()) {
		return ctx.Err()
	}
	return err
}

// move takes a workspace to another host. However it ends, reconcile finishes from what the record and the directory say.
func (h *Host) move(w *workspaces.Workspace, to *api.Node, progress func(string)) (err error) {
	ctx, t := h.ctx, h.tending(w.ID)
	if w.Record().GetImageDigest() == "" || w.Record().GetLeaving() != "" || !t.moving.CompareAndSwap(false, true) {
		return fault.New(fault.Conflict, "the workspace is being moved, or has never started").Fix("try again when it runs")
	}
	held := make(chan struct{})
	defer func() {
		t.moving.Store(false)
		t.sent.Clear()
		if failure := h.reconcile(ctx, w); failure != nil && err != nil && w.Record().GetLeaving() != "" {
			err = fault.New(fault.OutcomeUnknown, "the move was cut off: %s", fault.From(err).Message).Fix("the workspace runs on one of the two hosts once the mesh has a quorum; see `meshctl env status`")
		} else if h.dir.Env(w.ID).GetNode() == to.GetId() && to.GetId() != h.dir.Links.Self {
			err = nil
		}
		t.held.Store(nil)
		close(held)
	}()
	step := &api.Command_MoveStep{Env: w.ID, Move: &api.Move{Id: api.NewID("move"), Node: to.GetId()}}
	if err := h.step(ctx, &api.Command{Op: &api.Command_BeginMove{BeginMove: step}}); err != nil {
		return err
	}
	reached("begun")
	send := func(purpose api.FetchRequest_Purpose) (err error) {
		for cut := (time.Time{}); ; time.Sleep(500 * time.Millisecond) {
			err = h.send(ctx, w, to.GetId(), &api.FetchRequest{Purpose: purpose, Move: step.GetMove().GetId(), Checkpoints: w.Record().GetCheckpoints(), Runs: w.Record().GetRuns()}, progress)
			if fault.Is(err, fault.Disconnected) {
				cut = time.Now()
			}
			// With the workspace stopped, it is better started again here than kept waiting.
			if !fault.Is(err, fault.Disconnected, fault.NodeOffline) || time.Since(cut) > resumeTime || purpose == api.FetchRequest_PURPOSE_FINISH || ctx.Err() != nil {
				return err
			}
		}
	}
	for round, took := 0, time.Hour; round < maxRounds && took > quickRound; round++ {
		began := time.Now()
		if err := send(api.FetchRequest_PURPOSE_STAGE); err != nil {
			return err
		}
		took = time.Since(began)
	}
	reached("staged")
	progress("stopping it for the last changes")
	t.held.Store(&held)
	settle(ctx, w, t)
	if err := w.Leave(ctx, step.GetMove().GetId()); err != nil {
		return err
	}
	reached("stopped")
	if err := send(api.FetchRequest_PURPOSE_FINISH); err != nil {
		return err
	}
	reached("sent")
	err = h.step(ctx, &api.Command{Op: &api.Command_CommitMove{CommitMove: step}})
	reached("committed")
	return err
}

// settle waits a moment for changing calls and foreground commands to end, and for their callers to read how.
func settle(ctx context.Context, w *workspaces.Workspace, t *tending) {
	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for busy, guest := true, w.Running(); busy && ctx.Err() == nil; time.Sleep(25 * time.Millisecond) {
		if busy = t.changes.Load() > 0; !busy && guest != nil {
			info, _ := api.NewGuestClient(guest).Boot(ctx, &emptypb.Empty{})
			busy = info.GetAwaited()
		}
	}
}

// callOff ends a move that is no longer under way. The workspace is served again only once the log says that it has not left.
func (h *Host) callOff(ctx context.Context, w *workspaces.Workspace, t *tending) error {
	for _, id := range slices.Compact([]string{w.Record().GetLeaving(), h.dir.Env(w.ID).GetMove().GetId()}) {
		if id == "" || t.moving.Load() {
			continue
		}
		if err := h.step(ctx, &api.Command{Op: &api.Command_AbortMove{AbortMove: &api.Command_MoveStep{Env: w.ID, Move: &api.Move{Id: id}}}}); err != nil {
			return err
		}
	}
	if h.dir.Env(w.ID).GetNode() != h.dir.Links.Self {
		return h.reconcileGone(ctx, w, t)
	}
	return w.Stay()
}

// reconcileGone deals with a workspace whose disk is here while another host runs it. The disk
// goes if a move has taken all of it. Otherwise the other host first gets it as a checkpoint.
func (h *Host) reconcileGone(ctx context.Context, w *workspaces.Workspace, t *tending) error {
	env, record := h.dir.Env(w.ID), w.Record()
	if env != nil && h.dir.Roster().Node(env.GetNode()) == nil && env.GetEpoch() == record.GetEnv().GetEpoch() {
		// That other host is this one, as it was known before it left the mesh.
		return h.register(ctx, record.GetEnv(), true)
	}
	if left := env.Left(record.GetEnv().GetNode()); left.GetId() == "" || left.GetId() != record.GetLeaving() {
		if err := w.Stop(ctx); err != nil || env == nil {
			return err
		}
		// The name says where it is from, and which time.
		kept := &api.Checkpoint{Name: fmt.Sprintf("left-on-%.18s-%d", h.dir.Self().GetName(), record.GetEnv().GetEpoch())}
		if _, missing := w.Checkpoint(kept.GetName()); missing != nil && record.GetImageDigest() != "" {
			if err := w.Take(ctx, kept); err != nil {
				return err
			}
		}
		named := slices.DeleteFunc(slices.Clone(w.Record().GetCheckpoints()), func(c *api.Checkpoint) bool { return c.GetKind() != api.Checkpoint_KIND_NAMED })
		if err := h.send(ctx, w, env.GetNode(), &api.FetchRequest{Purpose: api.FetchRequest_PURPOSE_HAND_IN, Checkpoints: named}, func(string) {}); err != nil {
			return err
		}
	}
	if err := w.GiveUp(ctx); err != nil {
		return err
	}
	t.stagedAt.Store(0)
	return nil
}

// reconcileCopy removes a copy that this host is not to keep, unless it may be the last. What a move that failed has brought stays a while, for the next try.
func (h *Host) reconcileCopy(ctx context.Context, w *workspaces.Workspace, t *tending) error {
	const keepTime = 10 * time.Minute
	wanted := func() bool {
		env := h.dir.Env(w.ID)
		return env != nil && !env.GetPurge() && (slices.Contains(env.Keepers(), h.dir.Links.Self) || time.Since(time.Unix(t.stagedAt.Load(), 0)) < keepTime)
	}
	if !t.fetching.TryLock() {
		return nil
	}
	defer t.fetching.Unlock()
	env := h.dir.Env(w.ID)
	if expired(env) && h.dir.Roster().Node(env.GetNode()) == nil {
		return h.forget(ctx, w.ID, false)
	}
	mayBeLast := func() bool {
		if env == nil || env.GetPurge() || !hasFiles(w) {
			return false
		}
		files, _ := h.has(ctx, env.GetNode(), w.ID)
		return !files
	}
	// An old copy of the directory may not have the move that brings the workspace here.
	if wanted() || mayBeLast() || !h.dir.Sync(ctx) || wanted() || !w.Record().GetCopy() {
		return h.record(w)
	}
	return w.Purge(ctx)
}
