package replica

import (
	"context"
	"log/slog"
	"sync"
)

// followLeadership runs the leader's duties for as long as this host leads.
func (r *Replica) followLeadership(ctx context.Context, leadership <-chan bool) {
	var duties sync.WaitGroup
	resign := func() {}
	for {
		var leads bool
		select {
		case leads = <-leadership:
		case <-ctx.Done():
		}
		resign()
		duties.Wait()
		r.leading.Store(false)
		if ctx.Err() != nil {
			return
		}
		if leads {
			resign = r.lead(ctx, &duties)
		}
	}
}

func (r *Replica) lead(ctx context.Context, duties *sync.WaitGroup) context.CancelFunc {
	ctx, resign := context.WithCancel(ctx)
	duties.Go(func() {
		if await(ctx, r.raft.Barrier(0)) != nil {
			return
		}
		slog.Info("this host leads the mesh")
		r.leading.Store(true)
		r.notify()
		duties.Go(func() { r.expireHolds(ctx) })
		duties.Go(func() { r.steerVoters(ctx) })
		r.transport.announce(func(string) bool { return true })
	})
	return resign
}
