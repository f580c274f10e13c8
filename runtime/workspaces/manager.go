//go:build linux

// Package workspaces is one host's workspaces: their records, and the disk,
// image and container behind each. It is the source of truth for them, and
// knows nothing of peers or of who may call.
package workspaces

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/engine"
	"github.com/meshd-project/meshd/runtime/gateway"
	"github.com/meshd-project/meshd/runtime/images"
)

var (
	bucket = []byte("workspaces")
	// unbornBucket names the disks of forks that have no record yet.
	unbornBucket = []byte("unborn")
)

// Options configure a host.
type Options struct {
	engine.Options
	// Storage is one of the kinds in package disks.
	Storage string
	// BaseImage is a file's absolute path or a reference. Empty means build it.
	BaseImage string
	// Tailnet is nil on plain TCP.
	Tailnet gateway.Tailnet
}

// Manager is a host's workspaces.
type Manager struct {
	Images  *images.Store
	Disks   *disks.Store
	dir     string
	engine  *engine.Engine
	db      *bbolt.DB
	network *gateway.Host
	rules   atomic.Pointer[func(id string) gateway.Rules]
	spares  spares
	// ctx ends at Close, and bounds work that outlives the call which began it.
	ctx        context.Context
	stop       context.CancelFunc
	background sync.WaitGroup

	mu  sync.RWMutex
	all map[string]*Workspace
}

// Checks examines whether a host could run with these options, and changes nothing.
func Checks(o Options) []fault.Finding {
	findings := append(engine.Checks(), fault.Found("tun", "there", gateway.Check()))
	if strings.ContainsAny(o.Dir, `,:\"`) {
		return append(findings, fault.Found("path", "", fault.New(fault.Setup, `the state directory's path has one of , : \ " in it, which a mount cannot take`).
			Fix("choose another --state-dir")))
	}
	return findings
}

// Check is the first failure of Checks.
func Check(o Options) error { return fault.FirstFailure(Checks(o)) }

// Open starts containerd and takes over whatever an earlier run left running.
func Open(o Options) (_ *Manager, err error) {
	m := &Manager{dir: o.Dir, all: map[string]*Workspace{}}
	m.spares.wanted = make(chan struct{}, 1)
	m.ctx, m.stop = context.WithCancel(context.Background())
	if err := os.MkdirAll(o.Dir, 0o700); err != nil {
		return nil, err
	}
	if m.network, err = gateway.NewHost(o.Dir, o.Tailnet); err != nil {
		return nil, err
	}
	if m.db, err = bbolt.Open(filepath.Join(o.Dir, "workspaces.db"), 0o600, nil); err != nil {
		return nil, err
	}
	if m.Disks, err = disks.Open(o.Dir, o.Storage); err != nil {
		return nil, errors.Join(err, m.db.Close())
	}
	if m.engine, err = engine.Start(o.Options); err != nil {
		return nil, errors.Join(err, m.Disks.Close(false), m.db.Close())
	}
	m.Images = images.NewStore(m.engine.Client, o.BaseImage, filepath.Join(o.Dir, "build"))
	if err := m.load(); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	if !m.Disks.CanSnapshot() {
		m.background.Go(m.watchDisks)
	}
	return m, nil
}

// load reads the records, gives each its live container, and removes the
// containers, disks and pins that belong to none.
func (m *Manager) load() error {
	byDisk := map[string]*Workspace{}
	err := m.db.Update(func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists(bucket)
		if err := cmp.Or(err, m.removeUnborn(tx)); err != nil {
			return err
		}
		return b.ForEach(func(_, data []byte) error {
			record := &api.HostedEnv{}
			if err := proto.Unmarshal(data, record); err != nil {
				return err
			}
			w := m.newWorkspace(record)
			m.all[w.ID], byDisk[record.GetDisk()] = w, w
			// What a copy has and no checkpoint needs may be half of the next one.
			w.untidy.Store(!record.GetCopy())
			return nil
		})
	})
	if err != nil {
		return err
	}
	containers, err := m.engine.Containers(m.ctx)
	if err != nil {
		return err
	}
	for _, c := range containers {
		if w := byDisk[c.Disk()]; w != nil && w.boot == nil && w.gate == nil && c.Alive() {
			if b, err := m.newBoot(c); err == nil {
				b.frozen = c.Cgroup.V2().Frozen()
				w.adopt(b)
				w.touch()
				continue
			} else if c.Alive() {
				return err
			}
		}
		if err := c.Remove(m.ctx); err != nil {
			return err
		}
	}
	return m.removeLeftovers(byDisk)
}

func (m *Manager) removeLeftovers(byDisk map[string]*Workspace) error {
	onDisk, err := m.Disks.List()
	pinned, pinErr := m.Images.Pinned(m.ctx)
	for _, disk := range slices.Concat(onDisk, pinned) {
		// Only a disk that says it was never used: a missing record must not cost anyone their files.
		if w := byDisk[disk]; w == nil && !strings.Contains(disk, ".") && (disks.IsScratch(disk) || !m.Disks.Claimed(disk)) {
			err = errors.Join(err, m.removeDisk(m.ctx, disk))
		} else if w != nil && w.record.GetCopy() && w.record.GetArriving() == "" {
			err = errors.Join(err, m.Disks.Remove(disk))
		}
	}
	vaults, _ := os.ReadDir(m.vaultDir(""))
	for _, v := range vaults {
		if m.all[v.Name()] == nil && len(m.all) > 0 {
			err = errors.Join(err, os.RemoveAll(m.vaultDir(v.Name())))
		}
	}
	return errors.Join(err, pinErr)
}

func (m *Manager) removeDisk(ctx context.Context, disk string) error {
	if err := m.Disks.Remove(disk); err != nil {
		return err
	}
	return m.Images.Unpin(ctx, disk)
}

func (m *Manager) store(record *api.HostedEnv) error {
	data, err := proto.Marshal(record)
	if err != nil {
		return err
	}
	return m.db.Update(func(tx *bbolt.Tx) error {
		return errors.Join(tx.Bucket(bucket).Put([]byte(record.GetEnv().GetId()), data), tx.Bucket(unbornBucket).Delete([]byte(record.GetDisk())))
	})
}

func (m *Manager) forget(id string) error {
	err := m.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(bucket).Delete([]byte(id)) })
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.all, id)
	}
	return err
}

// Create records a new workspace, on a started spare if one fits. The login
// serves to pull its image, and is not stored.
func (m *Manager) Create(record *api.HostedEnv, login *api.RegistryLogin) (*Workspace, error) {
	record.Disk, record.LastActive = api.NewID("disk"), timestamppb.Now()
	w := m.newWorkspace(record)
	w.login = login
	if s := m.takeSpare(record.GetEnv().GetImage()); s != nil {
		w.adopt(s.boot)
		w.record.Disk, w.record.ImageDigest = s.boot.Disk(), s.digest
	}
	return m.admit(w)
}

func (m *Manager) admit(w *Workspace) (*Workspace, error) {
	if err := m.store(w.record); err != nil {
		return nil, errors.Join(err, w.Purge(m.ctx))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all[w.ID] = w
	return w, nil
}

// Get returns the workspace with an id, or nil.
func (m *Manager) Get(id string) *Workspace {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.all[id]
}

// All lists the workspaces, in no order.
func (m *Manager) All() []*Workspace {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Collect(maps.Values(m.all))
}

// Close stops containerd and the spares. Workspaces keep running.
func (m *Manager) Close() error { return m.close(false) }

// Shutdown stops every workspace too, and leaves no process, mount, cgroup or loop device.
func (m *Manager) Shutdown() error { return m.close(true) }

func (m *Manager) close(all bool) error {
	m.stop()
	m.background.Wait()
	ctx := context.Background()
	var each errgroup.Group
	each.SetLimit(16)
	each.Go(func() error { return m.dropSpares(ctx) })
	for _, w := range m.All() {
		if all {
			each.Go(func() error { return w.Stop(ctx) })
		} else if b := w.current(); b != nil {
			b.detach()
		}
	}
	err := each.Wait()
	if all && err == nil {
		err = m.engine.Vacate()
	}
	return errors.Join(err, m.engine.Close(), m.Disks.Close(all && err == nil), m.db.Close())
}

func warn(what string, err error, args ...any) {
	if err != nil && !fault.Is(err, fault.Cancelled) {
		slog.Warn("cannot "+what, append(args, "error", err)...)
	}
}
