//go:build linux

package workspaces

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/gateway"
)

// Workspace is one workspace on this host.
type Workspace struct {
	ID string
	m  *Manager
	// changing is held across each start, freeze, stop and write of the record.
	changing sync.Mutex
	refusals gateway.Log
	// reading is shared by whatever uses the checkpoints' files, and held alone to remove some.
	reading    sync.RWMutex
	takingOver sync.Mutex
	// untidy is true while there may be space for Sweep to give back.
	untidy atomic.Bool
	staged atomic.Pointer[staged]
	// unborn is true until a fork is first recorded.
	unborn bool

	mu sync.Mutex
	// record is replaced, never changed.
	record *api.HostedEnv
	login  *api.RegistryLogin
	// personal is the part of the guest's settings that is not in the record.
	personal *api.GuestConfig
	// boot is nil while the workspace is stopped.
	boot *boot
	// ready is true while boot needs nothing done to serve a call.
	ready   bool
	waking  *waking
	failure error
	purged  bool
	calls   int
	active  time.Time
	// rested is when its processes last stopped running.
	rested time.Time
	cpu    cpuSample
	// gate is set while calls have to wait, and closes when they may look again.
	gate chan struct{}
}

// waking is one attempt to get the workspace ready, which callers share.
type waking struct {
	done     chan struct{}
	cancel   context.CancelFunc
	err      error
	progress string
}

func (m *Manager) newWorkspace(record *api.HostedEnv) *Workspace {
	w := &Workspace{ID: record.GetEnv().GetId(), m: m, record: record, active: record.GetLastActive().AsTime()}
	if record.GetLeaving() != "" {
		w.gate = make(chan struct{})
	}
	return w
}

// Record returns what the host stores about the workspace.
func (w *Workspace) Record() *api.HostedEnv {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.record
}

func (w *Workspace) current() *boot {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.boot
}

func (w *Workspace) touch() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.active = time.Now()
}

// save stores a changed copy of the record. The caller holds changing.
func (w *Workspace) save(change func(*api.HostedEnv)) error {
	w.mu.Lock()
	record, purged := proto.CloneOf(w.record), w.purged
	record.LastActive = timestamppb.New(w.active)
	w.mu.Unlock()
	if purged {
		return nil
	}
	change(record)
	if !w.unborn {
		if err := w.m.store(record); err != nil {
			return err
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.record = record
	return nil
}

// Update stores the directory's word on the workspace. A new name or new limits apply from the next call.
func (w *Workspace) Update(meshID string, env *api.Env, limits *api.Limits) error {
	if r := w.Record(); r.GetMeshId() == meshID && proto.Equal(r.GetEnv(), env) && proto.Equal(r.GetLimits(), limits) {
		return nil
	}
	w.changing.Lock()
	defer w.changing.Unlock()
	err := w.save(func(r *api.HostedEnv) { r.MeshId, r.Env, r.Limits = meshID, env, limits })
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ready = false
	return err
}

// Serve says whom the workspace serves from the next call on, with what variables and logins. None of it is stored.
func (w *Workspace) Serve(personal *api.GuestConfig) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !proto.Equal(w.personal, personal) {
		w.personal, w.ready = personal, false
	}
}

// Served is the member that Serve last named.
func (w *Workspace) Served() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.personal.GetMember()
}

// guestConfig needs the mutex.
func (w *Workspace) guestConfig() *api.GuestConfig {
	config := &api.GuestConfig{EnvId: w.ID, EnvName: w.record.GetEnv().GetName(), Limits: w.record.GetLimits()}
	proto.Merge(config, w.personal)
	return config
}

// Status reports the state, and wakes nothing.
func (w *Workspace) Status() *api.EnvStatus {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := &api.EnvStatus{Env: w.record.GetEnv(), State: api.EnvState_ENV_STATE_STOPPED, LastActive: timestamppb.New(w.active)}
	switch alive := w.boot != nil && w.boot.Alive(); {
	case alive && w.boot.frozen:
		s.State = api.EnvState_ENV_STATE_SLEEPING
	case alive:
		s.State = api.EnvState_ENV_STATE_RUNNING
	case w.waking != nil:
		s.State, s.Detail = api.EnvState_ENV_STATE_STARTING, w.waking.progress
	case w.failure != nil:
		s.State, s.Detail = api.EnvState_ENV_STATE_FAILED, fault.From(w.failure).GRPCStatus().Message()
	}
	return s
}

// Visit is one call's use of a running workspace, which keeps it awake.
type Visit struct {
	Guest grpc.ClientConnInterface
	w     *Workspace
	boot  *boot
}

// Enter starts or thaws the workspace if need be. The caller must Leave.
// If ctx ends first, the start goes on.
func (w *Workspace) Enter(ctx context.Context) (*Visit, error) {
	for {
		w.mu.Lock()
		if gate := w.gate; gate != nil {
			w.mu.Unlock()
			if err := await(ctx, gate); err != nil {
				return nil, err
			}
			continue
		}
		if w.ready && w.boot.Alive() {
			defer w.mu.Unlock()
			w.calls++
			return &Visit{Guest: w.boot.guest, w: w, boot: w.boot}, nil
		}
		w.active = time.Now()
		attempt := w.wakeOnce()
		w.mu.Unlock()
		select {
		case <-attempt.done:
			if attempt.err != nil && !w.isShut() {
				return nil, attempt.err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Leave ends the visit.
func (v *Visit) Leave() {
	v.w.mu.Lock()
	defer v.w.mu.Unlock()
	v.w.calls--
	v.w.active = time.Now()
}

// Explain replaces the error of a call that was cut off by the container's end.
// It must not look like a broken connection: the client would try again, and
// so start a workspace that someone has just stopped.
func (v *Visit) Explain(err error) error {
	if !fault.Is(err, fault.Moved) && (!fault.Is(err, fault.Disconnected, fault.Cancelled, fault.StartFailed) || v.boot.over.Err() == nil && v.boot.Alive()) {
		return err
	}
	return fault.New(fault.OutcomeUnknown, "the workspace stopped during the call").
		Fix("its files are kept and the next call starts it; check what was done before you repeat it")
}

// Running returns the guest if the workspace is running, and wakes nothing.
func (w *Workspace) Running() grpc.ClientConnInterface {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.boot == nil || w.boot.frozen || !w.boot.Alive() {
		return nil
	}
	return w.boot.guest
}

// KeepRuns stores what the guest has said of its runs.
func (w *Workspace) KeepRuns(runs []*api.Run) error {
	if slices.EqualFunc(w.Record().GetRuns(), runs, func(a, b *api.Run) bool { return proto.Equal(a, b) }) {
		return nil
	}
	return w.change(func(r *api.HostedEnv) { r.Runs = runs })
}
