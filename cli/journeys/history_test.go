//go:build linux

package journeys

import (
	"context"
	"math"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

type opKind int

const (
	opAcquire opKind = iota
	opHeartbeat
	opRelease
)

// leaseOp is one call about a lease and what came of it. Times count from the start of the history.
type leaseOp struct {
	kind         opKind
	member       string
	called, back time.Duration
	// token is zero if the lease was refused.
	token uint64
}

// leaseState is the last grant that anyone has seen, and until when it is sure to stand.
type leaseState struct {
	holder string
	token  uint64
	until  time.Duration
}

// step is the promise: tokens rise, each has one holder, and nobody loses a
// lease before its time to live has passed since they asked for it.
func (s leaseState) step(op leaseOp) (bool, leaseState) {
	standing := op.back < s.until
	switch {
	case op.kind == opRelease:
		if s.holder == op.member {
			s.until = 0
		}
		return true, s
	case op.token == 0:
		return s.holder != op.member || !standing, s
	case op.token == s.token:
		return s.holder == op.member, leaseState{op.member, op.token, op.called + faultTTL}
	}
	return op.token > s.token && !standing, leaseState{op.member, op.token, op.called + faultTTL}
}

var leaseModel = porcupine.Model{
	Init: func() any { return leaseState{} },
	Step: func(state, op, _ any) (bool, any) { return state.(leaseState).step(op.(leaseOp)) },
}

// history is the calls about each workspace's lease.
type history struct {
	began time.Time
	mu    sync.Mutex
	byEnv map[string][]porcupine.Operation
	// unknown counts the calls that failed without an answer.
	unknown int
}

func (h *history) add(env string, op leaseOp) {
	if h.byEnv == nil {
		h.byEnv = map[string][]porcupine.Operation{}
	}
	h.byEnv[env] = append(h.byEnv[env], porcupine.Operation{Input: op, Call: int64(op.called), Return: int64(op.back)})
}

// do makes a call, records it, and reports whether the member has the lease.
func (h *history) do(env, member string, kind opKind, call func(context.Context) (*api.EnvStatus, error)) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	op := leaseOp{kind: kind, member: member, called: time.Since(h.began)}
	status, err := call(ctx)
	op.back = time.Since(h.began)
	h.mu.Lock()
	defer h.mu.Unlock()
	switch lease := status.GetEnv().GetLease(); {
	case err == nil && lease.GetHolder() == member:
		op.token = lease.GetToken()
	case err == nil, fault.Is(err, fault.LeaseHeld, fault.LeaseNotHeld):
	case kind == opRelease && !fault.Is(err, fault.NodeNotRunning):
		// It may yet commit, at any time.
		op.back = math.MaxInt64
		h.unknown++
	default:
		// If it did commit, it only lengthened a lease or granted one that was free.
		h.unknown++
		return false
	}
	h.add(env, op)
	return op.token != 0
}

func (h *history) check(t *testing.T) {
	assert.NotEmpty(t, h.byEnv)
	for env, ops := range h.byEnv {
		assert.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(leaseModel, ops, 5*time.Minute), "the history of %s", env)
		t.Logf("%s: %d lease calls checked", env, len(ops))
	}
	t.Logf("%d more calls got no answer", h.unknown)
}

func TestTheLeaseModelRejectsBrokenHistories(t *testing.T) {
	const ms = time.Millisecond
	first := leaseOp{opAcquire, "alice", 0, 10 * ms, 5}
	for name, c := range map[string]struct {
		next leaseOp
		ok   bool
	}{
		"a grant after expiry":    {leaseOp{opAcquire, "bob", faultTTL, faultTTL + ms, 6}, true},
		"a grant before expiry":   {leaseOp{opAcquire, "bob", 20 * ms, 30 * ms, 6}, false},
		"a token that falls":      {leaseOp{opAcquire, "bob", faultTTL, faultTTL + ms, 4}, false},
		"one token for two":       {leaseOp{opAcquire, "bob", faultTTL, faultTTL + ms, 5}, false},
		"a holder who is refused": {leaseOp{opHeartbeat, "alice", 20 * ms, 30 * ms, 0}, false},
	} {
		h := &history{}
		h.add("api", first)
		h.add("api", c.next)
		assert.Equal(t, c.ok, porcupine.CheckOperations(leaseModel, h.byEnv["api"]), name)
	}
}
