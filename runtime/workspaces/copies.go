//go:build linux

package workspaces

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/images"
	"github.com/meshd-project/meshd/runtime/trees"
	"github.com/meshd-project/meshd/runtime/vault"
)

// Source is a workspace on another host, and the ticket to read it with.
type Source struct {
	Host        api.CopiesClient
	Env, Ticket string
	// Image is told how getting the image goes, and Files how many more bytes of files have come. They may be called at once.
	Image images.Progress
	Files func(bytes int)
}

// staged is a disk that a move is filling.
type staged struct {
	disk     string
	manifest trees.Manifest
}

// pull brings a checkpoint or, with no name, the present into the vault, with the image under it.
func (w *Workspace) pull(ctx context.Context, from Source, name string, whole bool, use func(*Tree) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stream, err := from.Host.Read(ctx)
	if err != nil {
		return err
	}
	_ = stream.Send(&api.ChunkRequest{Origin: &api.Origin{Env: from.Env, Checkpoint: name, Ticket: from.Ticket}, Whole: whole})
	image, err := stream.Recv()
	if err != nil {
		return err
	}
	// The image comes while the other host reads the files, and sends them.
	var pinning sync.WaitGroup
	pinning.Go(func() {
		if err := w.pin(ctx, from, image.GetImageDigest()); err != nil {
			cancel(err)
		}
	})
	err = w.pullTree(stream, from, func(t *Tree) error {
		if pinning.Wait(); ctx.Err() != nil {
			return ctx.Err()
		}
		return use(t)
	})
	if err != nil {
		cancel(err)
		pinning.Wait()
		return context.Cause(ctx)
	}
	return nil
}

func (w *Workspace) pin(ctx context.Context, from Source, wanted string) error {
	if digest := w.Record().GetImageDigest(); digest == wanted {
		return nil
	} else if digest != "" {
		return fault.New(fault.Conflict, "the two hosts have the workspace on different images")
	}
	if err := w.m.Images.PinFrom(ctx, w.Record().GetDisk(), wanted, from.Host, from.Image); err != nil {
		return err
	}
	return w.change(func(r *api.HostedEnv) { r.ImageDigest = wanted })
}

func (w *Workspace) pullTree(stream trees.Asking, from Source, use func(*Tree) error) error {
	head, err := stream.Recv()
	if err != nil {
		return err
	}
	c := cmp.Or(head.GetCheckpoint(), &api.Checkpoint{})
	return w.withVault(func(v *vault.Vault) error {
		// Shared blocks and a limit that was lowered can both put a disk over its quota.
		m, err := trees.Pull(stream, v, c.GetRoot(), 4*w.Record().GetLimits().GetDiskBytes()+1<<30, from.Files)
		if err != nil {
			return err
		}
		c.Snapshot = false
		return use(&Tree{Checkpoint: c, Manifest: m, Vault: v, Files: v})
	})
}

// Keep returns this host's copy of a workspace that another runs, starting one if there is none.
func (m *Manager) Keep(meshID string, env *api.Env, limits *api.Limits) (*Workspace, error) {
	m.mu.Lock()
	w := m.all[env.GetId()]
	if w == nil {
		w = m.newWorkspace(&api.HostedEnv{Disk: api.NewID("disk"), Copy: true, LastActive: timestamppb.Now()})
		w.ID, w.record.Env, m.all[env.GetId()] = env.GetId(), env, w
	}
	m.mu.Unlock()
	if !w.Record().GetCopy() {
		return nil, fault.New(fault.Conflict, "the host has yet to give up what it had of %s", env.GetName()).Fix("try again shortly")
	}
	return w, w.Update(meshID, env, limits)
}

// Fetch adds those of some checkpoints that the workspace lacks, newest first.
func (w *Workspace) Fetch(ctx context.Context, from Source, offered []*api.Checkpoint) error {
	for _, c := range slices.Backward(offered) {
		if _, missing := w.Checkpoint(c.GetId()); missing == nil {
			continue
		}
		// The id becomes part of a path.
		if fault.CheckName("", strings.Replace(c.GetId(), "_", "-", 1)) != nil || fault.CheckName("", c.GetName()) != nil {
			return fault.New(fault.Invalid, "a checkpoint has an impossible name")
		}
		err := w.pull(ctx, from, c.GetId(), false, func(t *Tree) error {
			c.Root, c.Snapshot = t.GetRoot(), false
			// One that has the name here was dropped there, unless the two hosts have gone different ways.
			if w.Record().GetCopy() {
				warn("drop a checkpoint", w.Drop(func(other *api.Checkpoint) bool { return other.GetName() == c.GetName() }))
			}
			return w.add(c, true)
		})
		// It may have been thinned meanwhile.
		if err != nil && !fault.Is(err, fault.NotFound) {
			return err
		}
	}
	return nil
}

// Stage brings a disk up to the workspace's present. Given a move, that is the last time, and the disk is then ready for TakeOver.
func (w *Workspace) Stage(ctx context.Context, from Source, move string) error {
	return w.pull(ctx, from, "", true, func(t *Tree) error {
		s := w.staged.Swap(&staged{})
		if s == nil || s.disk == "" {
			s = &staged{disk: disks.Scratch()}
		}
		if err := w.m.apply(ctx, s.disk, s.manifest, t.Manifest, t.Files); err != nil {
			return errors.Join(err, w.m.Disks.Remove(s.disk))
		}
		if move == "" {
			w.staged.Store(&staged{s.disk, t.Manifest})
			return nil
		}
		w.changing.Lock()
		defer w.changing.Unlock()
		if !w.Record().GetCopy() {
			return fault.New(fault.Conflict, "the workspace runs here already")
		}
		if err := w.m.Disks.Install(s.disk, w.Record().GetDisk()); err != nil {
			return err
		}
		return w.save(func(r *api.HostedEnv) { r.Arriving = move })
	})
}

// Unstage gives up what moves that were called off have left in a copy.
func (w *Workspace) Unstage() error {
	w.changing.Lock()
	defer w.changing.Unlock()
	if s := w.staged.Swap(nil); s != nil {
		w.untidy.Store(true)
		warn("remove a disk", w.m.Disks.Remove(s.disk))
	}
	if r := w.Record(); !r.GetCopy() || r.GetArriving() == "" {
		return nil
	}
	if err := w.save(func(r *api.HostedEnv) { r.Arriving = "" }); err != nil {
		return err
	}
	return w.m.Disks.Remove(w.Record().GetDisk())
}

// TakeOver makes a copy the workspace itself: from the disk that a move has brought, else from its newest checkpoint.
func (w *Workspace) TakeOver(ctx context.Context) error {
	w.takingOver.Lock()
	defer w.takingOver.Unlock()
	r := w.Record()
	if !r.GetCopy() {
		return nil
	}
	if r.GetArriving() == "" {
		if len(r.GetCheckpoints()) == 0 {
			return fault.New(fault.StartFailed, "this host has no copy of %s", r.GetEnv().GetName()).Fix("recover it on another")
		}
		scratch := disks.Scratch()
		err := w.build(ctx, r.GetCheckpoints()[len(r.GetCheckpoints())-1].GetId(), scratch)
		if err == nil {
			err = w.m.Disks.Install(scratch, r.GetDisk())
		}
		if err != nil {
			return err
		}
	}
	w.touch()
	w.untidy.Store(true)
	if err := w.change(func(r *api.HostedEnv) { r.Copy, r.Arriving, r.Leaving = false, "", "" }); err != nil {
		return err
	}
	return w.Unstage()
}

// GiveUp makes the workspace a copy, which another host has all of. Calls that were waiting go there.
func (w *Workspace) GiveUp(ctx context.Context) error {
	w.interrupt()
	defer w.changing.Unlock()
	if err := w.halt(ctx); err != nil {
		return err
	}
	// Snapshots would keep the whole disk, and a replica is sent what it lacks.
	err := w.saveCheckpoints(func(r *api.HostedEnv) []*api.Checkpoint {
		r.Copy, r.Leaving = true, ""
		return slices.DeleteFunc(r.GetCheckpoints(), (*api.Checkpoint).GetSnapshot)
	})
	if err != nil {
		return err
	}
	w.reopen()
	return w.m.Disks.Discard(w.Record().GetDisk())
}
