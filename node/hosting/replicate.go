//go:build linux

package hosting

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const (
	defaultEvery = 10 * time.Minute
	// replicated is how many automatic checkpoints a replica keeps, besides all the named ones.
	replicated = 3
	retryTime  = 10 * time.Second
	// undoTime is how long a restore or a run can be undone even on a host that is short of space.
	undoTime = time.Hour
)

// KeepHistory takes the automatic checkpoints, sends replicas theirs, and gives
// space back, until ctx ends. Each goes one workspace at a time, to stay out of live work's way.
func (h *Host) KeepHistory(ctx context.Context) {
	var loops sync.WaitGroup
	for _, tend := range []func(context.Context, *workspaces.Workspace, *tending) error{h.checkpointIfDue, h.replicate} {
		loops.Go(func() {
			for ctx.Err() == nil {
				for _, w := range h.manager.All() {
					if t := h.tending(w.ID); !t.moving.Load() {
						if err := tend(ctx, w, t); err != nil && ctx.Err() == nil && h.manager.Get(w.ID) != nil && !fault.Is(err, fault.NodeOffline, fault.Disconnected) {
							slog.Warn("cannot keep a workspace's checkpoints", "workspace", w.ID, "error", err)
						}
					}
				}
				select {
				case <-time.After(tendPause):
				case <-ctx.Done():
				}
			}
		})
	}
	loops.Wait()
}

func automatic(c *api.Checkpoint) bool { return c.GetKind() != api.Checkpoint_KIND_NAMED }

func expendable(c *api.Checkpoint) bool {
	return automatic(c) && (c.GetKind() != api.Checkpoint_KIND_UNDO || time.Since(c.GetTakenAt().AsTime()) > undoTime)
}

func (h *Host) checkpointIfDue(ctx context.Context, w *workspaces.Workspace, t *tending) error {
	env, all := h.Env(w.ID), w.Record().GetCheckpoints()
	last, every, rehosted := env.GetCreatedAt().AsTime(), h.every, false
	if len(all) > 0 {
		last, rehosted = all[len(all)-1].GetTakenAt().AsTime(), all[len(all)-1].GetEpoch() < env.GetEpoch()
	} else if len(env.GetReplicaNodes()) > 0 {
		// Until the first there is nothing to recover.
		every /= 10
	}
	switch oldest := slices.IndexFunc(all, expendable); {
	case len(all) == 0 && (time.Since(last) < every || env == nil):
	case h.manager.Disks.Tight():
		// Live files come first. A replica keeps its newest, which may be all that there is.
		if oldest >= 0 && (oldest < len(all)-1 || !w.Record().GetCopy()) {
			slog.Warn("the disk is nearly full, so an automatic checkpoint goes", "workspace", w.ID, "checkpoint", all[oldest].GetName())
			return cmp.Or(w.Drop(func(c *api.Checkpoint) bool { return c.GetId() == all[oldest].GetId() }), w.Sweep())
		}
	case env != nil && env.GetDeletedAt() == nil && !w.Record().GetCopy() && time.Since(last) >= every && time.Since(t.failedAt) >= h.every && (rehosted || w.ChangedSince(last)):
		if err := w.Take(ctx, &api.Checkpoint{Name: "auto-", Kind: api.Checkpoint_KIND_TIMED}); err != nil {
			t.failedAt = time.Now()
			return err
		}
	}
	return w.Sweep()
}

// sending is how the last attempt to bring a replica up to date went.
type sending struct {
	offered  []string
	failedAt time.Time
}

func (h *Host) replicate(ctx context.Context, w *workspaces.Workspace, t *tending) (err error) {
	env := h.Env(w.ID)
	var offered []*api.Checkpoint
	var ids []string
	for n, all := 0, w.Record().GetCheckpoints(); len(all) > 0 && len(env.GetReplicaNodes()) > 0; all = all[:len(all)-1] {
		c := all[len(all)-1]
		if automatic(c) {
			n++
		}
		if !automatic(c) || n <= replicated {
			offered, ids = slices.Insert(offered, 0, c), append(ids, c.GetId())
		}
	}
	for host := range t.sent.Range {
		if !slices.Contains(env.GetReplicaNodes(), host.(string)) {
			t.sent.Delete(host)
		}
	}
	for _, host := range env.GetReplicaNodes() {
		stored, _ := t.sent.Load(host)
		if last, _ := stored.(sending); slices.Equal(last.offered, ids) || len(ids) == 0 || time.Since(last.failedAt) < min(retryTime, h.every) || !h.dir.Links.Online(host) || w.Record().GetCopy() {
			continue
		}
		result := sending{offered: ids}
		if failure := h.send(ctx, w, host, &api.FetchRequest{Checkpoints: offered}, func(string) {}); failure != nil {
			result, err = sending{failedAt: time.Now()}, failure
		}
		t.sent.Store(host, result)
	}
	return err
}
