// Package holds takes leases on behalf of local clients. A hold is tied to the
// client's connection: the node renews it, and gives it up when the connection
// closes or falls idle. So a client that is killed frees its lease at once.
package holds

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
)

// The defaults of Keeper's two times.
const (
	DefaultTTL  = 20 * time.Second
	DefaultIdle = 5 * time.Minute
)

// renewals is how many times in its time to live a hold is renewed.
const renewals = 4

// Keeper makes sessions.
type Keeper struct {
	Directory *directory.Directory
	// TTL is how long a hold outlasts this node, and Idle how long it outlasts its last call.
	TTL, Idle time.Duration
}

// Session is the holds of one connection.
type Session struct {
	keeper *Keeper
	mu     sync.Mutex
	slots  map[string]*slot
	// Closed is true once the connection is.
	Closed atomic.Bool
}

// slot is the session's dealings with one workspace.
type slot struct {
	// busy is held across each write to the log, so that they happen in order.
	busy sync.Mutex

	mu sync.Mutex
	// hold is nil when there is none.
	hold     *hold
	calls    int
	lastCall time.Time
}

type hold struct {
	id    string
	token uint64
	// index is where the log has it. Zero means that it is not there: it was
	// borrowed from the member's lease for want of a quorum.
	index uint64
	stop  context.CancelFunc
}

type sessionKey struct{}

// Attach gives a connection's context a session.
func (k *Keeper) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, sessionKey{}, &Session{keeper: k, slots: map[string]*slot{}})
}

// From returns the session of a local client's call.
func From(ctx context.Context) *Session { return ctx.Value(sessionKey{}).(*Session) }

// Use is one call's use of a lease.
type Use struct {
	Token uint64
	// Granted is true if the member did not have the lease before.
	Granted bool
	slot    *slot
}

// Done ends the use. The hold stays for the next.
func (u Use) Done() {
	u.slot.mu.Lock()
	defer u.slot.mu.Unlock()
	u.slot.calls--
	u.slot.lastCall = time.Now()
}

// Use makes sure that the session holds a workspace's lease.
func (s *Session) Use(ctx context.Context, env *api.Env) (Use, error) {
	s.mu.Lock()
	sl := s.slots[env.GetId()]
	if sl == nil {
		sl = &slot{}
		s.slots[env.GetId()] = sl
	}
	s.mu.Unlock()
	if use, ok := s.reuse(sl, env.GetId()); ok {
		return use, nil
	}
	sl.busy.Lock()
	defer sl.busy.Unlock()
	if use, ok := s.reuse(sl, env.GetId()); ok {
		return use, nil
	}
	if s.Closed.Load() {
		return Use{}, context.Canceled
	}
	// If the client leaves now, End has to find the hold.
	h, err := s.keeper.acquire(context.WithoutCancel(ctx), env)
	if err != nil {
		return Use{}, err
	}
	renewing, stop := context.WithCancel(context.Background())
	h.stop = stop
	sl.mu.Lock()
	defer sl.mu.Unlock()
	sl.hold, sl.calls = h, sl.calls+1
	go s.keeper.renew(renewing, sl, env.GetId(), h)
	return Use{Token: h.token, Granted: h.token == h.index, slot: sl}, nil
}

// Keep counts a call that needs no lease as a use of the session's hold, if it
// has one: a command whose output is being read is not idle. Call done after it.
func (s *Session) Keep(env string) (done func()) {
	s.mu.Lock()
	sl := s.slots[env]
	s.mu.Unlock()
	if sl != nil {
		if use, ok := s.reuse(sl, env); ok {
			return use.Done
		}
	}
	return func() {}
}

func (s *Session) reuse(sl *slot, env string) (Use, bool) {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	if h := sl.hold; h != nil && !s.keeper.stands(env, h) {
		h.stop()
		sl.hold = nil
	}
	if sl.hold == nil {
		return Use{}, false
	}
	sl.calls++
	return Use{Token: sl.hold.token, slot: sl}, true
}

// stands is false once the local copy shows that the hold has ended.
func (k *Keeper) stands(env string, h *hold) bool {
	d := k.Directory
	if d.Index() < h.index {
		return true
	}
	lease := d.Env(env).GetLease()
	return lease.GetToken() == h.token && (h.index == 0 || state.FindHold(lease, lease.GetHolder(), h.id) != nil)
}

func (k *Keeper) change(env, id string) *api.Command_HoldChange {
	return &api.Command_HoldChange{Env: env, Hold: &api.Hold{Id: id, Ttl: durationpb.New(k.TTL)}}
}

func (k *Keeper) acquire(ctx context.Context, env *api.Env) (*hold, error) {
	d, h := k.Directory, &hold{id: api.NewID("hold")}
	committed, err := d.Propose(ctx, &api.Command{Op: &api.Command_Acquire{Acquire: k.change(env.GetId(), h.id)}})
	lease := d.Env(env.GetId()).GetLease()
	switch member := d.Self().GetMember(); {
	case err == nil && committed.GetEnv().GetLease().GetHolder() == member:
		h.token, h.index = committed.GetEnv().GetLease().GetToken(), committed.GetIndex()
	case err == nil:
		return nil, state.Held(committed.GetEnv())
	case fault.Is(err, fault.NoQuorum) && lease.GetHolder() == member:
		// Nothing is granted here: the host checks the token against its own copy.
		h.token = lease.GetToken()
	default:
		return nil, err
	}
	return h, nil
}

func (k *Keeper) renew(ctx context.Context, sl *slot, env string, h *hold) {
	for {
		select {
		case <-time.After(min(k.TTL, k.Idle) / renewals):
		case <-ctx.Done():
			return
		}
		if k.release(ctx, sl, env, func() bool { return sl.hold == h && sl.calls == 0 && time.Since(sl.lastCall) >= k.Idle }) {
			return
		}
		_, err := k.Directory.Propose(ctx, &api.Command{Op: &api.Command_Renew{Renew: k.change(env, h.id)}})
		if !fault.Is(err, fault.LeaseNotHeld, fault.EnvNotFound, fault.NotMember) {
			continue
		}
		// It has ended, or it was borrowed and the quorum is back. The next call takes a hold of its own.
		sl.mu.Lock()
		if sl.hold == h {
			sl.hold = nil
		}
		sl.mu.Unlock()
		h.stop()
	}
}

// release gives up the slot's hold if due, which is asked under the mutex, says so.
func (k *Keeper) release(ctx context.Context, sl *slot, env string, due func() bool) bool {
	sl.busy.Lock()
	defer sl.busy.Unlock()
	sl.mu.Lock()
	h := sl.hold
	if h == nil || !due() {
		sl.mu.Unlock()
		return false
	}
	sl.hold = nil
	sl.mu.Unlock()
	defer h.stop()
	if h.index != 0 {
		k.drop(ctx, env, h.id)
	}
	return true
}

// drop releases a hold. If that fails, it expires.
func (k *Keeper) drop(ctx context.Context, env, id string) {
	_, _ = k.Directory.Propose(context.WithoutCancel(ctx), &api.Command{Op: &api.Command_Release{Release: k.change(env, id)}})
}

// End gives up the session's holds on the given workspaces or, given none, on all.
func (s *Session) End(ctx context.Context, only ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var releases sync.WaitGroup
	for env, sl := range s.slots {
		if len(only) == 0 || slices.Contains(only, env) {
			releases.Go(func() { s.keeper.release(ctx, sl, env, func() bool { return true }) })
		}
	}
	releases.Wait()
}

// Queue waits in line for a lease, and calls granted while the member has it.
// The place in line lasts only as long as ctx and this node do.
func (k *Keeper) Queue(ctx context.Context, env string, granted func() error) error {
	d, change := k.Directory, k.change(env, api.NewID("wait"))
	change.Wait = true
	defer k.drop(ctx, env, change.GetHold().GetId())
	committed, err := d.Propose(ctx, &api.Command{Op: &api.Command_Acquire{Acquire: change}})
	for err == nil || committed != nil && fault.Is(err, fault.NoQuorum) {
		waiting, cancel := context.WithTimeout(ctx, k.TTL/renewals)
		turn := d.Until(waiting, func() bool {
			return d.Index() >= committed.GetIndex() && d.Env(env).GetLease().GetHolder() == d.Self().GetMember()
		})
		cancel()
		if turn {
			return granted()
		}
		_, err = d.Propose(ctx, &api.Command{Op: &api.Command_Renew{Renew: change}})
	}
	return err
}
