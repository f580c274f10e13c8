package replica

import (
	"cmp"
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/meshd-project/meshd/mesh/api"
)

// Hosts see a process's connections close within milliseconds of each other.
const successionTries, successionPause = 10, 10 * time.Millisecond

// watchedLayer says whose connections end.
type watchedLayer struct {
	raft.StreamLayer
	ended func(id string)
}

func (l watchedLayer) Accept() (net.Conn, error) {
	conn, err := l.StreamLayer.Accept()
	return watchedConn{conn, l.ended}, err
}

type watchedConn struct {
	net.Conn
	ended func(id string)
}

func (c watchedConn) Close() error {
	c.ended(c.RemoteAddr().String())
	return c.Conn.Close()
}

// hastenElections spares the mesh Raft's timeouts when the leader's process has died, which closes its connections.
// It brings about an ordinary election, so a mistake here costs time and nothing else.
func (r *Replica) hastenElections(ctx context.Context, lost <-chan string) {
	for {
		select {
		case leader := <-lost:
			for try := 0; try < successionTries && r.Quorum().GetLeader() == leader; try++ {
				if r.nominate(ctx, leader) {
					time.Sleep(electionTimeout)
				}
				time.Sleep(successionPause)
			}
		case <-ctx.Done():
			return
		}
	}
}

// nominate has the voter with the longest log stand, if a majority have lost the leader. Only the runner-up does so, since
// a second nomination would unseat the winner of the first.
func (r *Replica) nominate(ctx context.Context, leader string) bool {
	ctx, cancel := context.WithTimeout(ctx, electionTimeout/3)
	defer cancel()
	type orphan struct {
		*api.PeerReport
		id string
	}
	voters := r.Quorum().GetVoters()
	orphans := make([]orphan, len(voters))
	var asking sync.WaitGroup
	for i, id := range voters {
		if id != leader {
			asking.Go(func() {
				report, _ := r.Report(ctx, id)
				orphans[i] = orphan{report, id}
			})
		}
	}
	asking.Wait()
	orphans = slices.DeleteFunc(orphans, func(o orphan) bool {
		return o.GetQuorum().GetLeader() != leader || slices.Contains(o.GetConnected(), leader)
	})
	slices.SortFunc(orphans, func(a, b orphan) int {
		return cmp.Or(cmp.Compare(b.GetLastTerm(), a.GetLastTerm()), cmp.Compare(b.GetLastIndex(), a.GetLastIndex()), cmp.Compare(a.id, b.id))
	})
	if len(orphans) <= len(voters)/2 || orphans[1].id != r.ID {
		return false
	}
	request := &raft.TimeoutNowRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(r.ID), Addr: []byte(r.ID)}}
	return r.transport.TimeoutNow(raft.ServerID(orphans[0].id), raft.ServerAddress(orphans[0].id), request, &raft.TimeoutNowResponse{}) == nil
}
