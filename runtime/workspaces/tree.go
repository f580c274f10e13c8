//go:build linux

package workspaces

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/trees"
	"github.com/meshd-project/meshd/runtime/vault"
)

func (m *Manager) vaultDir(id string) string { return filepath.Join(m.dir, "vaults", id) }

// withVault keeps Sweep away while use runs.
func (w *Workspace) withVault(use func(*vault.Vault) error) error {
	w.reading.RLock()
	defer w.reading.RUnlock()
	w.mu.Lock()
	err := error(errDeleted)
	if !w.purged {
		err = os.MkdirAll(w.m.vaultDir(w.ID), 0o700)
	}
	w.mu.Unlock()
	if err != nil {
		return err
	}
	v, err := vault.Open(w.m.vaultDir(w.ID), w.m.Disks.Room)
	if err != nil {
		return err
	}
	err = use(v)
	return cmp.Or(err, v.Close())
}

var errDeleted = fault.New(fault.EnvNotFound, "the workspace was deleted")

// snapshotID is the disk that holds a checkpoint's files, if it has one.
func (w *Workspace) snapshotID(c *api.Checkpoint) string { return w.ID + "." + c.GetId() }

func neverStarted(r *api.HostedEnv) error {
	return fault.New(fault.Conflict, "%s has never started, so it has no disk", r.GetEnv().GetName()).Fix("wake it first")
}

// ImageDigest waits for a first start that is making the disk.
func (w *Workspace) ImageDigest() (string, error) {
	if w.Record().GetImageDigest() == "" {
		w.changing.Lock()
		defer w.changing.Unlock()
	}
	if digest := w.Record().GetImageDigest(); digest != "" {
		return digest, nil
	}
	return "", neverStarted(w.Record())
}

// paused runs f with the workspace's processes stopped where they are. Calls wait.
func (w *Workspace) paused(ctx context.Context, f func(disk string) error) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	w.mu.Lock()
	record, b := w.record, w.boot
	running := b != nil && !b.frozen && b.Alive()
	w.mu.Unlock()
	if record.GetCopy() {
		return ErrMoved
	}
	if record.GetImageDigest() == "" {
		return neverStarted(record)
	}
	if running {
		freezing, cancel := context.WithTimeout(ctx, guestTime)
		defer cancel()
		defer func() { warn("thaw a workspace", b.Cgroup.V2().Thaw()) }()
		if err := b.Cgroup.V2().Freeze(freezing); err != nil {
			return err
		}
	}
	return f(record.GetDisk())
}

// snapshot makes a disk of the workspace's as it is now. The long part, the flush, comes before the pause.
func (w *Workspace) snapshot(ctx context.Context, to string, whole bool) error {
	if err := w.m.Disks.Flush(); err != nil {
		return err
	}
	if err := w.paused(ctx, func(disk string) error { return w.m.Disks.Snapshot(disk, to) }); err != nil || whole {
		return err
	}
	return w.m.Disks.RemovePersonal(to)
}

// capture fills in a checkpoint of the workspace as it is now.
func (w *Workspace) capture(ctx context.Context, v *vault.Vault, c *api.Checkpoint, whole bool) error {
	c.Id, c.TakenAt, c.Snapshot = api.NewID("point"), timestamppb.Now(), w.m.Disks.CanSnapshot()
	if c.Epoch = w.Record().GetEnv().GetEpoch(); c.GetSnapshot() {
		return w.snapshot(ctx, w.snapshotID(c), whole)
	}
	// A first pass stores nearly everything while the workspace runs, and the pause is for what has changed since.
	scan, before := trees.Scan{Into: v, Before: w.lastScan(v), Settled: time.Now(), Whole: whole}, v.Added
	err := w.m.Disks.Flush()
	if b := w.current(); err == nil && b != nil {
		scan.Before, err = scan.Run(ctx, w.m.Disks.Upper(w.Record().GetDisk()))
	}
	var m trees.Manifest
	if err == nil {
		err = w.paused(ctx, func(disk string) (err error) {
			c.TakenAt = timestamppb.Now()
			m, err = scan.Run(ctx, w.m.Disks.Upper(disk))
			return err
		})
	}
	if err == nil {
		c.Root, err = w.keepScan(v, m)
	}
	c.AddedBytes = v.Added - before
	return err
}

// lastScan is only a saving, so it is nil if it cannot be had.
func (w *Workspace) lastScan(v *vault.Vault) trees.Manifest {
	m, _ := trees.Load(v, w.Record().GetScanned())
	return m
}

func (w *Workspace) keepScan(v *vault.Vault, m trees.Manifest) ([]byte, error) {
	root, err := m.Store(v)
	if err := cmp.Or(err, v.Flush()); err != nil {
		return nil, err
	}
	return root, w.change(func(r *api.HostedEnv) { r.Scanned = root })
}

// change is save for a caller that does not hold changing.
func (w *Workspace) change(edit func(*api.HostedEnv)) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	return w.save(edit)
}

// Tree is a checkpoint that is open for reading.
type Tree struct {
	*api.Checkpoint
	Manifest trees.Manifest
	Vault    *vault.Vault
	// Files has the chunks of the manifest's files.
	Files trees.Chunks
}

// Read opens a checkpoint or, with no name, one of the present that lasts until use returns. Only that can be whole.
func (w *Workspace) Read(ctx context.Context, name string, whole bool, use func(*Tree) error) error {
	return w.withVault(func(v *vault.Vault) (err error) {
		t := &Tree{Checkpoint: &api.Checkpoint{}, Vault: v, Files: v}
		if name == "" {
			defer w.untidy.Store(true)
			err = w.capture(ctx, v, t.Checkpoint, whole)
		} else if t.Checkpoint, err = w.Checkpoint(name); err == nil {
			t.Checkpoint = proto.CloneOf(t.Checkpoint)
		}
		dir := w.m.Disks.Upper(w.snapshotID(t.Checkpoint))
		switch {
		case err != nil:
		case len(t.Root) > 0:
			t.Manifest, err = trees.Load(v, t.Root)
		default:
			if t.Manifest, err = (trees.Scan{Before: w.lastScan(v), Settled: t.GetTakenAt().AsTime(), Whole: true}).Run(ctx, dir); err == nil {
				t.Root, err = w.keepScan(v, t.Manifest)
			}
			if err == nil {
				err = w.change(func(r *api.HostedEnv) {
					for _, c := range r.GetCheckpoints() {
						if c.GetId() == t.GetId() {
							c.Root = t.Root
						}
					}
				})
			}
		}
		if err != nil {
			return err
		}
		if !t.GetSnapshot() {
			return use(t)
		}
		files, err := trees.OpenInPlace(dir, t.Manifest)
		if err != nil {
			return err
		}
		defer files.Close()
		t.Files = files
		return use(t)
	})
}

// build makes a flushed disk of a checkpoint or, with no name, of the present.
func (w *Workspace) build(ctx context.Context, name, disk string) (err error) {
	switch c, _ := w.Checkpoint(name); {
	case name == "" && w.m.Disks.CanSnapshot():
		err = w.snapshot(ctx, disk, false)
	case c.GetSnapshot():
		w.reading.RLock()
		defer w.reading.RUnlock()
		err = w.m.Disks.Snapshot(w.snapshotID(c), disk)
	default:
		err = w.Read(ctx, name, false, func(t *Tree) error { return w.m.apply(ctx, disk, nil, t.Manifest, t.Files) })
	}
	if err != nil {
		return errors.Join(err, w.m.Disks.Remove(disk))
	}
	return nil
}

// apply brings a disk from one tree to another, and flushes it. With no tree before, it makes the disk.
func (m *Manager) apply(ctx context.Context, disk string, before, tree trees.Manifest, files trees.Chunks) error {
	if err := m.Disks.Fits(tree.Size() - before.Size()); err != nil {
		return err
	}
	if before == nil {
		if err := m.Disks.Create(disk); err != nil {
			return err
		}
	}
	return cmp.Or(trees.Apply(ctx, m.Disks.Upper(disk), before, tree, files), m.Disks.Flush())
}

// Export writes a checkpoint or, with no name, the present as an image archive.
func (w *Workspace) Export(ctx context.Context, name string, to io.Writer) error {
	return w.Read(ctx, name, false, func(t *Tree) error {
		// The layer passes through a file outside the pool.
		if size := t.Manifest.Length(); !w.m.Disks.FitsOutside(size) {
			return fault.New(fault.DiskFull, "the host's disk has no room for an image of %s, in which holes in files are zeros", humanize.IBytes(uint64(size))).
				Fix("delete large or sparse files from the workspace, or free space on the host")
		}
		env := w.Record().GetEnv()
		return w.m.Images.Export(ctx, to, w.Record().GetDisk(), env.GetName(), func(layer io.Writer) error { return trees.WriteLayer(layer, t.Manifest, t.Files) })
	})
}

// Peek runs a checkpoint in a container that has no way out, and starts none of its commands, while use runs.
func (w *Workspace) Peek(ctx context.Context, name string, use func(guest grpc.ClientConnInterface) error) (err error) {
	c, err := w.Checkpoint(name)
	if err != nil {
		return err
	}
	scratch := disks.Scratch()
	if err := w.build(ctx, c.GetId(), scratch); err != nil {
		return err
	}
	own := context.WithoutCancel(ctx)
	defer func() { err = errors.Join(err, w.m.removeDisk(own, scratch)) }()
	if err := w.m.Images.PinLike(own, scratch, w.Record().GetDisk()); err != nil {
		return err
	}
	b, err := w.m.run(own, scratch, w.Record().GetLimits())
	if err != nil {
		return err
	}
	defer func() {
		b.detach()
		err = errors.Join(err, b.Remove(own))
	}()
	return use(b.guest)
}
