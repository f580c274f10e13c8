package replica

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	expiryTick = 100 * time.Millisecond
	// A tick this late means that the leader itself was stalled, and could take no renewals.
	stall = time.Second
)

// expireHolds ends the holds that are not renewed. It times each from when
// this leader first saw its latest revision, on a monotonic clock. So no skew,
// election or stall ends one early; an election or a stall lengthens it.
func (r *Replica) expireHolds(ctx context.Context) {
	seen := map[uint64]time.Time{}
	last := time.Now()
	for {
		changed := r.State.Changed()
		now := time.Now()
		if now.Sub(last) > stall {
			clear(seen)
		}
		last = now
		live := map[uint64]time.Time{}
		var expiring sync.WaitGroup
		for _, env := range r.State.Leased() {
			for _, hold := range slices.Concat(env.GetLease().GetHolds(), env.GetLease().GetWaiting()) {
				since, ok := seen[hold.GetRevision()]
				if !ok {
					since = now
				}
				live[hold.GetRevision()] = since
				if now.Sub(since) >= hold.GetTtl().AsDuration() {
					cmd := &api.Command{Op: &api.Command_Expire{Expire: &api.Command_HoldChange{Env: env.GetId(), Hold: hold}}}
					// The next round tries again.
					expiring.Go(func() { _, _ = r.Propose(ctx, r.ID, cmd) })
				}
			}
		}
		expiring.Wait()
		seen = live
		var tick <-chan time.Time
		if len(live) > 0 {
			changed, tick = nil, time.After(expiryTick)
		}
		select {
		case <-changed:
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}
