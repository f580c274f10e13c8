package client

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Workspace is the API's services, bound to one workspace. A call to its guest
// that is cut off is sent again, and takes effect once.
type Workspace struct {
	Tasks     api.TasksClient
	Files     api.FilesClient
	Lifecycle api.LifecycleClient
	Envs      api.EnvsClient
	Leases    api.LeasesClient
	Previews  api.PreviewsClient
	Policies  api.PoliciesClient
	Gateway   api.GatewayClient
	History   api.HistoryClient
	Projects  api.ProjectsClient
	Agents    api.AgentsClient
	client    *Client

	mu sync.Mutex
	// ref becomes the id at the first reply, so that a rename or a new selection does not redirect later calls.
	ref     string
	granted uint64
}

// Workspace binds to a name, OWNER/NAME or id. The empty one is the selected workspace.
func (c *Client) Workspace(ref string) *Workspace {
	w := &Workspace{client: c, ref: ref}
	conn := bound{w}
	w.Tasks, w.Files, w.Lifecycle = api.NewTasksClient(conn), api.NewFilesClient(conn), api.NewLifecycleClient(conn)
	w.Envs, w.Leases, w.History = api.NewEnvsClient(conn), api.NewLeasesClient(conn), api.NewHistoryClient(conn)
	w.Previews, w.Policies, w.Gateway = api.NewPreviewsClient(conn), api.NewPoliciesClient(conn), api.NewGatewayClient(conn)
	w.Projects, w.Agents = api.NewProjectsClient(conn), api.NewAgentsClient(conn)
	return w
}

// Ref is the workspace's id once a call has been routed to it, and until then what it was bound to.
func (w *Workspace) Ref() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.ref
}

// Inherited lists what earlier holders left running, if a call has just been granted the lease.
func (w *Workspace) Inherited(ctx context.Context) []*api.Task {
	w.mu.Lock()
	token := w.granted
	w.granted = 0
	w.mu.Unlock()
	if token == 0 {
		return nil
	}
	return w.RunningBefore(ctx, token)
}

// RunningBefore lists what runs that was started under a lower token. It is a courtesy, and never fails.
func (w *Workspace) RunningBefore(ctx context.Context, token uint64) []*api.Task {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	list, _ := w.Tasks.List(ctx, Empty)
	return slices.DeleteFunc(list.GetItems(), func(t *api.Task) bool {
		return t.GetToken() >= token || t.GetExit() != nil && !t.GetLingers()
	})
}

// bound is the connection as one workspace's services use it.
type bound struct{ *Workspace }

func (b bound) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if m, _ := api.Lookup(method); m.GetLease() {
		b.client.mayHold.Store(true)
	}
	return b.client.conn.NewStream(api.HeaderEnv.Set(ctx, b.Ref()), desc, method, opts...)
}

func (b bound) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	ctx = api.HeaderCall.Set(api.HeaderEnv.Set(ctx, b.Ref()), api.NewID("call"))
	began, boot := time.Now(), ""
	try := func() error {
		var trailer metadata.MD
		defer b.learn(&trailer)
		return b.client.conn.Invoke(api.HeaderBoot.Set(ctx, boot), method, request, reply, append(opts, grpc.Trailer(&trailer))...)
	}
	err := pursue(ctx, try)
	if !fault.Is(err, fault.Disconnected) {
		return fault.Wrap(err)
	}
	// Only a cut call needs its rule, and a process's first look-up is slow.
	switch m, _ := api.Lookup(method); {
	case m.GetRoute() != api.Route_ROUTE_GUEST:
		return fault.Wrap(err)
	case !m.GetChanges():
		return reattach(ctx, try)
	}
	err = reattach(ctx, func() (err error) {
		if boot == "" {
			if boot, err = b.bootSince(ctx, began); err != nil {
				return err
			}
		}
		return try()
	})
	// The lease is checked before the guest is asked what it remembers.
	if transient(err) || fault.Is(err, fault.LeaseHeld, fault.LeaseNotHeld) {
		return fault.New(fault.OutcomeUnknown, "the call was cut off, so it may or may not have run: %s", fault.From(err).Message).
			Fix("check what was done before you repeat it")
	}
	return err
}

func (b bound) learn(trailer *metadata.MD) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range trailer.Get(string(api.HeaderEnv)) {
		b.ref = id
	}
	for _, token := range trailer.Get(string(api.HeaderToken)) {
		b.client.mayHold.Store(true)
		if granted, _ := strconv.ParseUint(token, 10, 64); granted != 0 {
			b.granted = granted
		}
	}
}

// bootSince returns the guest's boot id if it remembers every call since a
// time, and otherwise one that no guest has. Asking only after a cut keeps a
// call to one round trip.
func (b bound) bootSince(ctx context.Context, since time.Time) (string, error) {
	info, err := api.NewGuestClient(b.client.conn).Boot(ctx, Empty)
	if err != nil {
		return "", err
	}
	// Both are durations on one machine's clock, and the later one is measured here, so no delay can fool it.
	// The monotonic clock stands still while a laptop sleeps.
	if info.GetRemembers().AsDuration() > max(time.Since(since), time.Since(since.Round(0))) {
		return info.GetBootId(), nil
	}
	return "earlier", nil
}

// pursue repeats a call that has found its workspace moved, until this machine's node knows where to.
func pursue(ctx context.Context, try func() error) error {
	for pause := time.Millisecond; ; pause *= 2 {
		if err := try(); !fault.Is(err, fault.Moved) || pause > 4*time.Second || ctx.Err() != nil {
			return err
		}
		time.Sleep(pause)
	}
}

func transient(err error) bool {
	return fault.Is(err, fault.Disconnected, fault.NodeOffline, fault.NodeNotRunning, fault.NoQuorum, fault.Moved)
}

// persist tries again after a connection breaks, until the other side has been
// away for the reattach window. One that is not there to begin with fails at once.
func persist(ctx context.Context, try func() error) error {
	err := pursue(ctx, try)
	if !fault.Is(err, fault.Disconnected) {
		return fault.Wrap(err)
	}
	return reattach(ctx, try)
}

func reattach(ctx context.Context, try func() error) error {
	lost := time.Now()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fault.From(ctx.Err())
		}
		began := time.Now()
		err := try()
		if fault.Is(err, fault.Disconnected) && time.Since(began) > api.ReattachWindow/4 {
			// It was back for a while.
			lost = time.Now()
		}
		if !transient(err) || time.Since(lost) > api.ReattachWindow {
			return fault.Wrap(err)
		}
	}
}
