//go:build linux

package workspaces

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Fork makes a workspace of a checkpoint of another or, with no name, of its present.
func (m *Manager) Fork(ctx context.Context, record *api.HostedEnv, original *Workspace, name string) (*Workspace, error) {
	return m.derive(ctx, record, func(w *Workspace) error {
		w.record.ImageDigest = original.Record().GetImageDigest()
		var pinning errgroup.Group
		pinning.Go(func() error { return m.Images.PinLike(ctx, record.GetDisk(), original.Record().GetDisk()) })
		return cmp.Or(original.build(ctx, name, record.GetDisk()), pinning.Wait())
	})
}

// ForkFrom is Fork for an original on another host.
func (m *Manager) ForkFrom(ctx context.Context, record *api.HostedEnv, from Source, name string) (*Workspace, error) {
	return m.derive(ctx, record, func(w *Workspace) (err error) {
		for try := range 3 {
			time.Sleep(time.Duration(try) * time.Second)
			if err = w.pull(ctx, from, name, false, func(t *Tree) error {
				return m.apply(ctx, record.GetDisk(), nil, t.Manifest, t.Files)
			}); !fault.Is(err, fault.Disconnected, fault.NodeOffline) {
				break
			}
		}
		return errors.Join(err, os.RemoveAll(m.vaultDir(w.ID)))
	})
}

// derive records a workspace only once it has its disk. Until then the disk is noted as unborn, and a crash has it removed.
// Renaming a scratch disk would do the same, but costs btrfs a second commit.
func (m *Manager) derive(ctx context.Context, record *api.HostedEnv, fill func(*Workspace) error) (*Workspace, error) {
	record.Disk, record.LastActive = api.NewID("disk"), timestamppb.Now()
	if err := m.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(unbornBucket).Put([]byte(record.GetDisk()), nil) }); err != nil {
		return nil, err
	}
	w := m.newWorkspace(record)
	w.unborn = true
	err := fill(w)
	if w.unborn = false; err != nil {
		return nil, errors.Join(err, w.Purge(ctx))
	}
	return m.admit(w)
}

// removeUnborn is for the node's start.
func (m *Manager) removeUnborn(tx *bbolt.Tx) error {
	if b := tx.Bucket(unbornBucket); b != nil {
		err := b.ForEach(func(disk, _ []byte) error { return m.Disks.Remove(string(disk)) })
		if err := cmp.Or(err, tx.DeleteBucket(unbornBucket)); err != nil {
			return err
		}
	}
	_, err := tx.CreateBucket(unbornBucket)
	return err
}
