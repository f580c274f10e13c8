package replica

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	autopilot "github.com/hashicorp/raft-autopilot"
	"github.com/stretchr/testify/assert"
)

// servers are all healthy, and the first leads.
func servers(states ...autopilot.RaftState) *autopilot.State {
	s := &autopilot.State{Leader: "a", Servers: map[raft.ServerID]*autopilot.ServerState{}}
	for i, state := range states {
		id := raft.ServerID(rune('a' + i))
		s.Servers[id] = &autopilot.ServerState{
			Server: autopilot.Server{ID: id, Ext: true}, State: state, Health: autopilot.ServerHealth{Healthy: true, StableSince: time.Now()},
		}
	}
	return s
}

func TestAVoterKeepsItsVoteUntilItHasBeenAwayForAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, s := &promoter{}, servers(autopilot.RaftLeader, autopilot.RaftVoter, autopilot.RaftVoter, autopilot.RaftNonVoter)
		after := func(d time.Duration) autopilot.RaftChanges {
			time.Sleep(d)
			return p.CalculatePromotionsAndDemotions(nil, s)
		}
		assert.Zero(t, after(0))
		s.Servers["b"].Health.Healthy = false
		assert.Zero(t, after(time.Hour))
		assert.Zero(t, after(replaceTime-time.Second))
		assert.Equal(t, autopilot.RaftChanges{Promotions: []raft.ServerID{"d"}, Demotions: []raft.ServerID{"b"}}, after(2*time.Second))
	})
}

func TestAServerThatFallsSilentAsItJoinsGetsNoVote(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, s := &promoter{}, servers(autopilot.RaftLeader, autopilot.RaftNonVoter, autopilot.RaftNonVoter)
		assert.Zero(t, p.CalculatePromotionsAndDemotions(nil, s))
		time.Sleep(1500 * time.Millisecond)
		s.Servers["b"].Stats.LastContact = 1400 * time.Millisecond
		assert.Zero(t, p.CalculatePromotionsAndDemotions(nil, s))
		s.Servers["b"].Stats.LastContact = 0
		assert.Equal(t, []raft.ServerID{"b", "c"}, p.CalculatePromotionsAndDemotions(nil, s).Promotions)
	})
}
