//go:build linux

// Package hosting joins a host's workspaces to the mesh: it serves the API's
// host side, and keeps workspaces and the directory in step.
package hosting

import (
	"cmp"
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/secrets"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

// Host is this node's workspaces, as the mesh sees them.
type Host struct {
	dir     *directory.Directory
	manager *workspaces.Manager
	keeper  *secrets.Keeper
	// every is the time between automatic checkpoints.
	every time.Duration
	queue queue
	// tickets has what each of those that are out allows.
	tickets sync.Map
	// ctx ends at Stop, and bounds work that outlives the call which began it.
	ctx  context.Context
	stop context.CancelFunc

	mu sync.Mutex
	// tended has an entry for each workspace that is being created or has been reconciled.
	tended map[string]*tending
}

// New returns the host, and registers its services.
func New(dir *directory.Directory, manager *workspaces.Manager, keeper *secrets.Keeper, settings config.Config, services grpc.ServiceRegistrar) *Host {
	h := &Host{dir: dir, manager: manager, keeper: keeper, every: cmp.Or(time.Duration(settings.CheckpointEvery), defaultEvery), tended: map[string]*tending{}}
	h.queue.limit = cmp.Or(settings.MaxRuns, defaultMaxRuns)
	h.ctx, h.stop = context.WithCancel(context.Background())
	api.RegisterHostingServer(services, hostingService{h: h})
	api.RegisterLifecycleServer(services, lifecycle{h: h})
	api.RegisterImagesServer(services, imageService{h: h})
	api.RegisterGatewayServer(services, gatewayService{h: h})
	api.RegisterHistoryServer(services, history{h: h})
	api.RegisterDrainingServer(services, draining{h: h})
	api.RegisterCopiesServer(services, copies{h: h})
	api.RegisterChangesServer(services, changes{h: h})
	api.RegisterQueueServer(services, queueService{h: h})
	manager.Govern(h.rules)
	manager.Images.Peers.Store(new(h.imagePeers))
	return h
}

// Env implements router.Host. The directory's word counts, and the host's own until there is one.
func (h *Host) Env(id string) *api.Env {
	w := h.manager.Get(id)
	if w == nil {
		return nil
	}
	if env := h.dir.Env(id); env.GetNode() == h.dir.Links.Self {
		return env
	} else if record := w.Record(); env == nil && !record.GetCopy() && record.GetMeshId() == h.dir.Roster().GetMeshId() {
		return record.GetEnv()
	}
	return nil
}

// Unregistered lists the workspaces that the directory lacks.
func (h *Host) Unregistered() []*api.Env {
	var envs []*api.Env
	for _, w := range h.manager.All() {
		if env := h.Env(w.ID); env != nil && h.dir.Env(w.ID) == nil && env.GetDeletedAt() == nil {
			envs = append(envs, env)
		}
	}
	return envs
}

// workspace returns one that this host runs. A call that follows a rename, an undelete or a move has to find it applied.
func (h *Host) workspace(id string) (*workspaces.Workspace, error) {
	w := h.manager.Get(id)
	if env := h.dir.Env(id); env != nil && env.GetNode() != h.dir.Links.Self {
		return nil, workspaces.ErrMoved
	} else if w == nil {
		return nil, fault.New(fault.EnvNotFound, "workspace %s was deleted", id)
	}
	if err := h.record(w); err != nil && (w.Record().GetEnv().GetDeletedAt() != nil || w.Record().GetCopy() || w.Record().GetEnv().GetOwner() != h.dir.Env(id).GetOwner()) {
		return nil, err
	}
	return w, nil
}

// Stop ends moves and transfers, which the node's servers would otherwise wait for.
func (h *Host) Stop() { h.stop() }

// Visit implements router.Host.
func (h *Host) Visit(ctx context.Context, id string, use func(grpc.ClientConnInterface) error) error {
	w, err := h.workspace(id)
	if err != nil {
		return err
	}
	visit, err := w.Enter(ctx)
	if err != nil {
		return err
	}
	defer visit.Leave()
	return visit.Explain(use(visit.Guest))
}

func (h *Host) status(w *workspaces.Workspace) *api.EnvStatus {
	s := w.Status()
	if env := h.Env(w.ID); env != nil {
		s.Env = env
	}
	s.NodeName = h.dir.Self().GetName()
	return s
}
