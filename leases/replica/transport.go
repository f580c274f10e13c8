package replica

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"
	autopilot "github.com/hashicorp/raft-autopilot"

	"github.com/meshd-project/meshd/leases/state"
)

const (
	resendPause = 100 * time.Millisecond
	// listenerPause is added between the heartbeats of a host with no vote, which starts no election if one is late.
	listenerPause = 300 * time.Millisecond
)

// leaderTransport changes four things about how a leader reaches its followers.
//
// It keeps trying to deliver entries instead of failing. After each failure Raft doubles its
// pause, up to ten seconds, and a host that came back would stay behind for that long.
//
// It tells followers of commits. Raft does so only with the next entry or after
// a timeout, and a host serves a new holder only once it has applied the grant.
//
// It lets a follower's copy count only once the leader's own is on disk; see journal.
//
// And it sends fewer heartbeats to hosts with no vote, so that each costs an idle leader little.
type leaderTransport struct {
	*raft.NetworkTransport
	// committed is how far the log is, if this host still leads in a term and the other is still in the mesh.
	committed func(term uint64, id raft.ServerID) (index uint64, leads bool)
	votes     func(id raft.ServerID) bool
	log       *journal

	mu        sync.Mutex
	followers map[raft.ServerID]*follower
	// obeyed has when each follower was sent its latest heartbeat, or the zero time if it did not accept that.
	obeyed sync.Map
}

type follower struct {
	// has is a request with no entries, which names the last that the follower has accepted and the commit that it knows of.
	has     raft.AppendEntriesRequest
	telling bool
	// hurry ends the pause after a telling, in which the next entries carry the commits.
	hurry chan struct{}
}

func (t *leaderTransport) AppendEntries(id raft.ServerID, target raft.ServerAddress, args *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	heartbeat := args.PrevLogEntry == 0 && len(args.Entries) == 0
	if heartbeat && !t.votes(id) {
		defer time.Sleep(listenerPause)
	}
	for {
		sent := time.Now()
		err := t.NetworkTransport.AppendEntries(id, target, args, resp)
		if err == nil && resp.Success && heartbeat {
			t.obeyed.Store(string(id), sent)
		} else if heartbeat {
			t.obeyed.Store(string(id), time.Time{})
		}
		if err == nil && resp.Success && !heartbeat {
			if err := t.accepted(id, *args); err != nil {
				return err
			}
		}
		if err == nil || heartbeat || t.IsShutdown() {
			return err
		} else if _, leads := t.committed(args.Term, id); !leads {
			return err
		}
		time.Sleep(resendPause)
	}
}

func (t *leaderTransport) accepted(id raft.ServerID, has raft.AppendEntriesRequest) error {
	if len(has.Entries) > 0 {
		last := has.Entries[len(has.Entries)-1]
		if err := t.log.settle(last.Index); err != nil {
			return err
		}
		has.Entries, has.PrevLogEntry, has.PrevLogTerm = nil, last.Index, last.Term
	}
	has.LeaderCommitIndex = min(has.LeaderCommitIndex, has.PrevLogEntry)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.followers[id] == nil {
		t.followers[id] = &follower{hurry: make(chan struct{}, 1)}
	}
	t.followers[id].has = has
	t.tell(id, t.followers[id])
	return nil
}

// standing is how far a follower's log has come, and how long ago it last obeyed. It is nil for one that has yet to answer.
func (t *leaderTransport) standing(id raft.ServerID) *autopilot.ServerStats {
	t.mu.Lock()
	defer t.mu.Unlock()
	sent, obeyed := t.obeyed.Load(string(id))
	if f := t.followers[id]; f != nil && obeyed {
		return &autopilot.ServerStats{LastContact: time.Since(sent.(time.Time)), LastTerm: f.has.PrevLogTerm, LastIndex: f.has.PrevLogEntry}
	}
	return nil
}

// announce is to be called after each commit. Followers for which it is not urgent may hear after a pause.
func (t *leaderTransport) announce(urgent func(id string) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, f := range t.followers {
		if urgent(string(id)) && len(f.hurry) == 0 {
			f.hurry <- struct{}{}
		}
		t.tell(id, f)
	}
}

// tell needs the mutex. It names no commit past what the follower has accepted: Raft would apply whatever that has there from an earlier term.
func (t *leaderTransport) tell(id raft.ServerID, f *follower) {
	index, leads := t.committed(f.has.Term, id)
	if index = min(index, f.has.PrevLogEntry); !leads || f.telling || index <= f.has.LeaderCommitIndex {
		return
	}
	f.has.LeaderCommitIndex, f.telling = index, true
	go func(request raft.AppendEntriesRequest) {
		// If this is lost, Raft's own timeout makes up for it.
		_ = t.NetworkTransport.AppendEntries(id, raft.ServerAddress(id), &request, &raft.AppendEntriesResponse{})
		select {
		case <-f.hurry:
		case <-time.After(state.BurstPause):
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		f.telling = false
		t.tell(id, f)
	}(f.has)
}

// obeyedSince counts those of some hosts that have taken this one for their leader since a time.
func (t *leaderTransport) obeyedSince(since time.Time, ids []string) (count int) {
	for _, id := range ids {
		if sent, ok := t.obeyed.Load(id); ok && !sent.(time.Time).Before(since) {
			count++
		}
	}
	return count
}
