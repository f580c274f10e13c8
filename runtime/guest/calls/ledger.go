// Package calls gives the guest's changing calls their two guarantees: each
// takes effect once however often it is sent, and none takes effect after a
// newer lease holder's has begun.
package calls

import (
	"context"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const remembered = 8192

// Ledger remembers the recent changing calls of one boot.
type Ledger struct {
	BootID string

	mu      sync.Mutex
	entries map[string]*entry
	order   []*entry
	// since is when the ledger began, or when the newest call that it has forgotten came.
	since time.Time
}

type entry struct {
	id    string
	at    time.Time
	done  chan struct{}
	value any
	err   error
}

// NewLedger returns the ledger of a new boot.
func NewLedger() *Ledger {
	return &Ledger{BootID: api.NewID("boot"), entries: map[string]*entry{}, since: time.Now()}
}

// Remembers is how far back the ledger knows of every call.
func (l *Ledger) Remembers() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.since)
}

// Once runs effect unless this call has been here before, and returns the
// result either way. The result is kept, so it should be small.
func Once[T any](ctx context.Context, l *Ledger, effect func() (T, error)) (T, error) {
	var none T
	id := api.HeaderCall.Get(ctx)
	if id == "" {
		return effect()
	}
	e, first, err := l.enter(id, api.HeaderBoot.Get(ctx))
	if err != nil {
		return none, err
	}
	if first {
		e.value, e.err = effect()
		close(e.done)
	}
	select {
	case <-e.done:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	value, _ := e.value.(T)
	return value, e.err
}

func (l *Ledger) enter(id, boot string) (e *entry, first bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.entries[id]; e != nil {
		return e, false, nil
	}
	if boot != "" && boot != l.BootID {
		return nil, false, fault.New(fault.OutcomeUnknown, "the call was cut off and the workspace has restarted since, so it may or may not have run").
			Fix("check what was done before you repeat it")
	}
	if len(l.order) == remembered {
		delete(l.entries, l.order[0].id)
		l.since, l.order = l.order[0].at, l.order[1:]
	}
	e = &entry{id: id, at: time.Now(), done: make(chan struct{})}
	l.entries[id], l.order = e, append(l.order, e)
	return e, true, nil
}
