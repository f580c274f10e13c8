package links

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/p2p"
)

const (
	// A lost host is dialled again at once, and then ever less often.
	soonestRedial = 100 * time.Millisecond
	latestRedial  = 2 * time.Second
	checkPause    = 500 * time.Millisecond
	greetTime     = 5 * time.Second
)

// Keep connects to every host, again whenever a connection breaks, and cuts off nodes that are removed.
func (l *Links) Keep(ctx context.Context, protocols ...p2p.Protocol) {
	var keepers sync.WaitGroup
	defer keepers.Wait()
	known := map[string]context.CancelFunc{}
	for {
		changed := l.State.Changed()
		roster := l.State.Roster()
		for _, node := range roster.GetNodes() {
			id := node.GetId()
			if known[id] != nil || id == l.Self {
				continue
			}
			known[id] = func() {}
			if node.IsHost() {
				var keeping context.Context
				keeping, known[id] = context.WithCancel(ctx)
				keepers.Go(func() { l.keep(keeping, id, protocols) })
			}
		}
		var handingOver <-chan time.Time
		for id, stop := range known {
			if !l.Known(id) && !l.IsShut() {
				stop()
				delete(known, id)
				l.drop(id)
			} else if roster.Node(id) == nil {
				handingOver = time.After(checkPause)
			}
		}
		select {
		case <-changed:
			time.Sleep(state.BurstPause)
		case <-handingOver:
		case <-ctx.Done():
			for id := range known {
				l.drop(id)
			}
			return
		}
	}
}

func (l *Links) drop(id string) {
	l.mu.Lock()
	conn := l.conns[id]
	delete(l.conns, id)
	delete(l.rumours, id)
	l.mu.Unlock()
	l.Host.Disconnect(id)
	if conn != nil {
		_ = conn.Close()
	}
}

func (l *Links) keep(ctx context.Context, id string, protocols []p2p.Protocol) {
	l.heardOf.Store(id, time.Now())
	defer l.heardOf.Delete(id)
	greeted, redial := false, soonestRedial
	for !l.IsShut() {
		var err error
		for _, p := range protocols {
			if err == nil && !l.Host.IsConnected(id, p) {
				greeted = false
				_, err = l.Host.Connect(ctx, id, l.addrsOf(id), p)
			}
		}
		if err != nil {
			l.askAround(ctx)
		} else if !greeted {
			greeted = l.greet(ctx, id)
		}
		again := beat.Next(checkPause)
		if greeted {
			redial = soonestRedial
		} else {
			again, redial = time.After(redial), min(2*redial, latestRedial)
		}
		select {
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// greet opens the API connection ahead of its first use.
func (l *Links) greet(ctx context.Context, id string) bool {
	ctx, cancel := context.WithTimeout(ctx, greetTime)
	defer cancel()
	_, err := l.Report(ctx, id)
	return err == nil
}

// askAround asks some host that is connected where the others are.
func (l *Links) askAround(ctx context.Context) {
	hosts := l.State.Roster().Hosts()
	for _, i := range rand.Perm(len(hosts)) {
		if id := hosts[i].GetId(); id != l.Self && l.Online(id) {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			_, _ = l.Report(ctx, id)
			return
		}
	}
}
