package calls

import (
	"context"
	"sync"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// ErrFenced is how a former holder's call ends.
var ErrFenced = fault.New(fault.LeaseNotHeld, "the workspace's lease has passed to another holder").
	Fix("`meshctl lease list` shows who has it")

// Fence lets through the calls of the highest token that it has seen.
type Fence struct {
	// End stops the foreground work that tokens below the given one started, and returns when it is over.
	End func(below uint64)

	mu  sync.Mutex
	era *era
}

// era is the time of one token.
type era struct {
	token uint64
	// clear closes when nothing of an earlier era is left.
	clear chan struct{}
	calls sync.WaitGroup
	over  context.Context
	end   context.CancelFunc
}

type eraKey struct{}

// Enter admits a call, once the former holder's work has ended. The returned
// context ends with the token's time. The caller must call leave.
func (f *Fence) Enter(ctx context.Context, token uint64) (_ context.Context, leave func(), _ error) {
	f.mu.Lock()
	if f.era == nil || token > f.era.token {
		f.advance(token)
	}
	e := f.era
	if token < e.token {
		f.mu.Unlock()
		return nil, nil, ErrFenced
	}
	e.calls.Add(1)
	f.mu.Unlock()

	ctx, cancel := context.WithCancelCause(context.WithValue(ctx, eraKey{}, e))
	stop := context.AfterFunc(e.over, func() { cancel(ErrFenced) })
	leave = func() {
		stop()
		cancel(nil)
		e.calls.Done()
	}
	select {
	case <-e.clear:
		return ctx, leave, nil
	case <-ctx.Done():
		defer leave()
		return nil, nil, context.Cause(ctx)
	}
}

func (f *Fence) advance(token uint64) {
	former, next := f.era, &era{token: token, clear: make(chan struct{})}
	next.over, next.end = context.WithCancel(context.Background())
	f.era = next
	go func() {
		defer close(next.clear)
		if former == nil {
			return
		}
		// Ending the commands first lets the calls that wait on them report why.
		f.End(token)
		former.end()
		<-former.clear
		former.calls.Wait()
		// One of those calls may have started a command meanwhile.
		f.End(token)
	}()
}

// Lease returns a context that ends with the call's lease, but not with the
// call. It is for an effect that a retry has to find completed.
func Lease(ctx context.Context) context.Context {
	if e, ok := ctx.Value(eraKey{}).(*era); ok {
		return e.over
	}
	return context.WithoutCancel(ctx)
}
