package state

import (
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// The range of a hold's time to live.
const (
	MinTTL = time.Second
	MaxTTL = 7 * 24 * time.Hour
)

const maxHolds = 1024

// ExplicitHold is the id of a member's one hold that outlasts its client, whichever of their machines takes, renews or releases it.
const ExplicitHold = "explicit"

// Held is the refusal of a member who does not hold a workspace's lease.
func Held(env *api.Env) error {
	lease := env.GetLease()
	if lease == nil {
		return notHeld(env)
	}
	return fault.New(fault.LeaseHeld, "%s holds the lease of %s until %s", lease.GetHolder(), env.GetName(), lease.Expiry().Format(time.RFC3339)).
		Fix("ask them to release it, or queue with `meshctl lease acquire %s --wait`", env.GetName())
}

func notHeld(env *api.Env) error {
	return fault.New(fault.LeaseNotHeld, "you hold no lease on %s: it was released, taken or has expired", env.GetName()).
		Fix("take it with `meshctl lease acquire %s`", env.GetName())
}

// FindHold returns a member's hold, whether it holds or waits, or nil.
func FindHold(lease *api.Lease, member, id string) *api.Hold {
	return find(slices.Concat(lease.GetHolds(), lease.GetWaiting()), func(h *api.Hold) bool {
		return h.GetMember() == member && h.GetId() == id
	})
}

func checkTTL(h *api.Hold) error {
	if ttl := h.GetTtl().AsDuration(); ttl < MinTTL || ttl > MaxTTL || len(h.GetId()) > maxIDLength {
		return fault.New(fault.Invalid, "a lease cannot last %s", ttl).Fix("give --ttl between 1s and 168h")
	}
	return nil
}

// refresh starts a hold's time to live anew.
func (t *txn) refresh(h *api.Hold) {
	h.ExpiresAt, h.Revision = timestamppb.New(t.now.Add(h.GetTtl().AsDuration())), t.at
}

func (t *txn) acquire(c *api.Command_HoldChange) error {
	env, err := t.usable(c.GetEnv(), false)
	if err != nil {
		return err
	}
	if !env.GetTeam() {
		return fault.New(fault.Invalid, "%s is a personal workspace, which needs no lease", env.GetName()).
			Fix("create a shared one with `meshctl env create --team TEAM`")
	}
	if err := checkTTL(c.GetHold()); err != nil {
		return err
	}
	hold := &api.Hold{Id: c.GetHold().GetId(), Ttl: c.GetHold().GetTtl(), Member: t.member, Node: t.caller.GetId()}
	t.refresh(hold)
	if env.GetLease() == nil {
		env.Lease = &api.Lease{}
	}
	lease := env.GetLease()
	contested := lease.GetHolder() != "" && lease.GetHolder() != t.member
	switch {
	case contested && c.GetForce():
		if err := t.needAdmin("take a lease by force"); err != nil {
			return err
		}
		t.record(t.member, "lease.force", env, "from %s", lease.GetHolder())
		lease.Holds, lease.Waiting = nil, slices.Insert(without(lease.Waiting, hold), 0, hold)
	case contested && !c.GetWait():
		return Held(env)
	case len(lease.GetHolds())+len(lease.GetWaiting()) >= maxHolds:
		return fault.New(fault.QuotaExceeded, "%s has %d holds, which is the limit", env.GetName(), maxHolds)
	case lease.GetHolder() == t.member:
		lease.Holds = append(without(lease.Holds, hold), hold)
	default:
		lease.Waiting = append(without(lease.Waiting, hold), hold)
	}
	t.settle(env)
	return nil
}

func without(holds []*api.Hold, gone *api.Hold) []*api.Hold {
	return slices.DeleteFunc(holds, func(h *api.Hold) bool {
		return h.GetMember() == gone.GetMember() && h.GetId() == gone.GetId()
	})
}

// settle stores a workspace whose holds have changed. When the last has gone,
// the lease passes to the first in the queue under a new token, or ends.
func (t *txn) settle(env *api.Env) {
	defer t.put(t.at, env)
	lease := env.GetLease()
	if len(lease.GetHolds()) > 0 {
		return
	}
	if lease.GetHolder() != "" {
		t.record(lease.GetHolder(), "lease.end", env, "token %d", lease.GetToken())
	}
	if len(lease.GetWaiting()) == 0 {
		env.Lease = nil
		return
	}
	env.Lease = &api.Lease{Holder: lease.GetWaiting()[0].GetMember(), Token: t.at}
	for _, h := range lease.GetWaiting() {
		if h.GetMember() == env.Lease.GetHolder() {
			t.refresh(h)
			env.Lease.Holds = append(env.Lease.Holds, h)
		} else {
			env.Lease.Waiting = append(env.Lease.Waiting, h)
		}
	}
	t.record(env.Lease.GetHolder(), "lease.grant", env, "token %d", t.at)
}

// runsHold is the id of the hold that a host keeps while the holder has runs there.
const runsHold = "runs"

// holdForRuns can make a grant last, and can make none.
func (t *txn) holdForRuns(c *api.Command_HoldChange) error {
	env, err := t.hosted(c.GetEnv())
	if err != nil {
		return err
	}
	if env.GetLease() == nil || env.GetLease().GetToken() != c.GetToken() {
		return notHeld(env)
	}
	hold := &api.Hold{Id: runsHold, Ttl: c.GetHold().GetTtl(), Member: env.GetLease().GetHolder(), Node: t.caller.GetId()}
	if env.Lease.Holds = without(env.Lease.Holds, hold); hold.GetTtl() != nil {
		if err := checkTTL(hold); err != nil {
			return err
		}
		t.refresh(hold)
		env.Lease.Holds = append(env.Lease.Holds, hold)
	}
	t.settle(env)
	return nil
}

// own returns a copy of a workspace, and the caller's hold within that copy.
func (t *txn) own(c *api.Command_HoldChange) (*api.Env, *api.Hold, error) {
	env, err := t.usable(c.GetEnv(), false)
	if err != nil {
		return nil, nil, err
	}
	hold := FindHold(env.GetLease(), t.member, c.GetHold().GetId())
	if hold == nil {
		return nil, nil, notHeld(env)
	}
	return env, hold, nil
}

func (t *txn) renew(c *api.Command_HoldChange) error {
	env, hold, err := t.own(c)
	if err != nil {
		return err
	}
	if c.GetHold().GetTtl() != nil {
		hold.Ttl = c.GetHold().GetTtl()
	}
	if err := checkTTL(hold); err != nil {
		return err
	}
	hold.Node = t.caller.GetId()
	t.refresh(hold)
	t.put(t.at, env)
	return nil
}

func (t *txn) release(c *api.Command_HoldChange) error {
	env, hold, err := t.own(c)
	if err == nil {
		t.end(env, hold)
	}
	return err
}

// expire ends a hold only if it has not been renewed since the leader judged
// it, so a leader that was stalled cannot end a live one.
func (t *txn) expire(c *api.Command_HoldChange) error {
	if err := t.needHost(); err != nil {
		return err
	}
	env := t.envs[c.GetEnv()]
	hold := FindHold(env.GetLease(), c.GetHold().GetMember(), c.GetHold().GetId())
	if hold != nil && hold.GetRevision() == c.GetHold().GetRevision() {
		t.record(hold.GetMember(), "lease.expire", env, "hold %s", hold.GetId())
		t.end(clone(env), hold)
	}
	return nil
}

func (t *txn) end(env *api.Env, hold *api.Hold) {
	env.Lease.Holds, env.Lease.Waiting = without(env.Lease.Holds, hold), without(env.Lease.Waiting, hold)
	t.settle(env)
}

func (t *txn) dropHolds(goes func(*api.Env, *api.Hold) bool) {
	for _, id := range slices.Sorted(maps.Keys(t.leased)) {
		env := clone(t.leased[id])
		lease := env.GetLease()
		before := len(lease.GetHolds()) + len(lease.GetWaiting())
		match := func(h *api.Hold) bool { return goes(env, h) }
		lease.Holds, lease.Waiting = slices.DeleteFunc(lease.Holds, match), slices.DeleteFunc(lease.Waiting, match)
		if len(lease.GetHolds())+len(lease.GetWaiting()) < before {
			t.settle(env)
		}
	}
}
