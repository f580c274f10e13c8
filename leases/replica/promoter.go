package replica

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	autopilot "github.com/hashicorp/raft-autopilot"
)

const (
	// stableTime is how long a server must have kept up before it gets a vote.
	stableTime = time.Second
	// replaceTime is how long a voter may be away before a spare server takes its vote.
	replaceTime = time.Minute
	maxVoters   = 5

	typeServer autopilot.NodeType = "server"
	typeHost   autopilot.NodeType = "host"
)

// promoter gives votes to one server until there are three, then to three, and to five at most.
type promoter struct {
	autopilot.StablePromoter
	// health has when each server's last changed. Autopilot's own StableSince stays at when it first saw the server.
	health map[raft.ServerID]autopilot.ServerHealth
}

func (p *promoter) observe(s *autopilot.State, now time.Time) {
	before := p.health
	p.health = map[raft.ServerID]autopilot.ServerHealth{}
	for id, server := range s.Servers {
		health, known := before[id]
		if !known || health.Healthy != server.Health.Healthy {
			health = autopilot.ServerHealth{Healthy: server.Health.Healthy, StableSince: now}
		}
		p.health[id] = health
	}
}

func (*promoter) IsPotentialVoter(t autopilot.NodeType) bool { return t == typeServer }

func (*promoter) GetNodeTypes(_ *autopilot.Config, s *autopilot.State) map[raft.ServerID]autopilot.NodeType {
	types := map[raft.ServerID]autopilot.NodeType{}
	for id, server := range s.Servers {
		types[id] = typeHost
		if isServer(&server.Server) {
			types[id] = typeServer
		}
	}
	return types
}

func (p *promoter) CalculatePromotionsAndDemotions(_ *autopilot.Config, s *autopilot.State) autopilot.RaftChanges {
	now := time.Now()
	p.observe(s, now)
	// Lower ranks get the votes. Zero may not have one.
	rank := func(server *autopilot.ServerState) int {
		votes, health := server.HasVotingRights(), p.health[server.Server.ID]
		switch {
		case !isServer(&server.Server):
			return 0
		case server.Server.ID == s.Leader:
			return 1
		case votes && health.Healthy:
			return 2
		case votes && now.Sub(health.StableSince) < replaceTime:
			return 3
		case health.IsStable(now.Add(-server.Stats.LastContact), stableTime):
			return 4
		case votes:
			return 5
		}
		return 0
	}
	all := slices.SortedFunc(maps.Values(s.Servers), func(a, b *autopilot.ServerState) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.Server.ID, b.Server.ID))
	})
	wanted := slices.DeleteFunc(slices.Clone(all), func(server *autopilot.ServerState) bool { return rank(server) == 0 })
	var changes autopilot.RaftChanges
	if len(wanted) == 0 {
		return changes
	}
	odd := len(wanted) - 1 + len(wanted)%2
	wanted = wanted[:min(odd, maxVoters)]
	for _, server := range all {
		switch want := slices.Contains(wanted, server); {
		case want && !server.HasVotingRights():
			changes.Promotions = append(changes.Promotions, server.Server.ID)
		case !want && server.Server.ID == s.Leader:
			changes.Leader = wanted[0].Server.ID
		case !want && server.HasVotingRights():
			changes.Demotions = append(changes.Demotions, server.Server.ID)
		}
	}
	return changes
}
