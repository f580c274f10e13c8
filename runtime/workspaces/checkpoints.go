//go:build linux

package workspaces

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/trees"
	"github.com/meshd-project/meshd/runtime/vault"
)

const maxNamed = 100

// Checkpoint finds one by its name or id.
func (w *Workspace) Checkpoint(name string) (*api.Checkpoint, error) {
	var names []string
	for _, c := range w.Record().GetCheckpoints() {
		if c.GetName() == name || c.GetId() == name {
			return c, nil
		}
		names = append(names, c.GetName())
	}
	return nil, fault.Unknown(fault.NotFound, "checkpoint", name, names, "see `meshctl env checkpoints`")
}

// Take makes a checkpoint with the name, kind and member of c. A name that ends in "-" gets the time.
func (w *Workspace) Take(ctx context.Context, c *api.Checkpoint) error {
	stamped := strings.HasSuffix(c.GetName(), "-")
	if stamped {
		c.Name += time.Now().UTC().Format("0102-150405")
	}
	if err := cmp.Or(fault.CheckName("checkpoint", c.GetName()), w.mayAdd(w.Record(), c, stamped)); err != nil {
		return err
	}
	return w.withVault(func(v *vault.Vault) (err error) {
		if w.m.Disks.CanSnapshot() && w.m.Disks.Flush() == nil {
			c.AddedBytes = w.m.Disks.Unshared(w.Record().GetDisk())
		}
		if err = w.capture(ctx, v, c, false); err == nil {
			err = w.add(c, stamped)
		}
		if err != nil {
			w.untidy.Store(true)
		}
		return err
	})
}

func (*Workspace) mayAdd(r *api.HostedEnv, c *api.Checkpoint, rename bool) error {
	named := 0
	for _, other := range r.GetCheckpoints() {
		if other.GetName() == c.GetName() && !rename {
			return fault.New(fault.NameTaken, "%s already has a checkpoint called %s", r.GetEnv().GetName(), c.GetName()).Fix("choose another name, or drop that one")
		} else if other.GetKind() == api.Checkpoint_KIND_NAMED {
			named++
		}
	}
	if named >= maxNamed && c.GetKind() == api.Checkpoint_KIND_NAMED && c.GetMember() != "" {
		return fault.New(fault.QuotaExceeded, "a workspace can have %d named checkpoints", maxNamed).Fix("drop one with `meshctl env checkpoint --drop`")
	}
	return nil
}

// add puts a checkpoint whose files are on disk into the record, and thins the rest.
func (w *Workspace) add(c *api.Checkpoint, rename bool) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	if err := w.mayAdd(w.Record(), c, rename); err != nil {
		return err
	}
	for n, name := 2, c.GetName(); ; n++ {
		if _, missing := w.Checkpoint(c.GetName()); missing != nil {
			break
		}
		c.Name = fmt.Sprintf("%.28s-%d", name, n)
	}
	return w.saveCheckpoints(func(r *api.HostedEnv) []*api.Checkpoint {
		all := append(r.GetCheckpoints(), c)
		slices.SortStableFunc(all, func(a, b *api.Checkpoint) int {
			return cmp.Or(cmp.Compare(a.GetEpoch(), b.GetEpoch()), a.GetTakenAt().AsTime().Compare(b.GetTakenAt().AsTime()))
		})
		// A copy has just those that it was told to keep.
		if r.GetCopy() {
			return all
		}
		return Thin(all, time.Now(), r.GetLimits().GetDiskBytes())
	})
}

// saveCheckpoints needs changing.
func (w *Workspace) saveCheckpoints(choose func(*api.HostedEnv) []*api.Checkpoint) error {
	before := w.Record().GetCheckpoints()
	err := w.save(func(r *api.HostedEnv) { r.Checkpoints = choose(r) })
	if slices.ContainsFunc(before, func(c *api.Checkpoint) bool { _, missing := w.Checkpoint(c.GetId()); return missing != nil }) {
		w.untidy.Store(true)
	}
	return err
}

// Drop removes checkpoints. Their space comes back at the next Sweep.
func (w *Workspace) Drop(goes func(*api.Checkpoint) bool) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	return w.saveCheckpoints(func(r *api.HostedEnv) []*api.Checkpoint { return slices.DeleteFunc(r.GetCheckpoints(), goes) })
}

// Restore puts a checkpoint's files in place of the present ones, and returns a checkpoint of those. It leaves the workspace stopped.
func (w *Workspace) Restore(ctx context.Context, name, member string) (undo *api.Checkpoint, err error) {
	c, err := w.Checkpoint(name)
	if err != nil {
		return nil, err
	}
	// The slow part, on plain storage, comes while the workspace still runs.
	scratch := disks.Scratch()
	if err := w.build(ctx, c.GetId(), scratch); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, w.m.Disks.Remove(scratch)) }()
	reopen, err := w.Shut()
	if err != nil {
		return nil, err
	}
	defer reopen()
	// The lease may have passed on meanwhile. From here the next holder's calls wait.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	ctx = context.WithoutCancel(ctx)
	undo = &api.Checkpoint{Name: "before-restore-", Kind: api.Checkpoint_KIND_UNDO, Member: member}
	if err := w.Stop(ctx); err != nil {
		return nil, err
	}
	if err := w.Take(ctx, undo); err != nil {
		return nil, err
	}
	return undo, w.paused(ctx, func(disk string) error {
		warn("keep agents' logins and runs through a restore", errors.Join(w.m.Disks.CopyPersonal(disk, scratch), w.m.Disks.Flush()))
		// The newest checkpoint is no longer the present, so another is due.
		w.touch()
		warn("store when a workspace was last active", w.save(func(*api.HostedEnv) {}))
		return w.m.Disks.Install(scratch, disk)
	})
}

// ChangedSince reports whether a process may have written since a time.
func (w *Workspace) ChangedSince(then time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.record.GetImageDigest() != "" && (w.boot != nil && !w.boot.frozen || w.active.After(then) || w.rested.After(then))
}

// Sweep gives back the space of checkpoints that are gone, unless one is being read.
func (w *Workspace) Sweep() error {
	if !w.untidy.Load() || w.staged.Load() != nil || !w.reading.TryLock() {
		return nil
	}
	defer w.reading.Unlock()
	w.untidy.Store(false)
	record := w.Record()
	if err := w.removeSnapshots(record.GetCheckpoints()); err != nil {
		return err
	}
	v, err := vault.Open(w.m.vaultDir(w.ID), func() error { return nil })
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer v.Close()
	wanted := map[vault.Hash]bool{}
	for _, c := range append(slices.Clone(record.GetCheckpoints()), &api.Checkpoint{Root: record.GetScanned(), Snapshot: true}) {
		wanted[vault.HashOf(c.GetRoot())] = true
		parts, _ := trees.Parts(v, c.GetRoot())
		for _, h := range parts {
			wanted[h] = true
		}
		if c.GetSnapshot() {
			continue
		}
		m, err := trees.Load(v, c.GetRoot())
		if err != nil {
			return err
		}
		m.Chunks(func(h vault.Hash, _ *api.TreeEntry, _, _ int64) { wanted[h] = true })
	}
	return v.Sweep(wanted)
}

func (w *Workspace) removeSnapshots(kept []*api.Checkpoint) error {
	all, err := w.m.Disks.List()
	for _, disk := range all {
		if strings.HasPrefix(disk, w.ID+".") && !slices.ContainsFunc(kept, func(c *api.Checkpoint) bool { return c.GetSnapshot() && w.snapshotID(c) == disk }) {
			err = errors.Join(err, w.m.Disks.Remove(disk))
		}
	}
	return err
}
