package replica

import (
	"context"
	"log/slog"
	"time"

	"github.com/hashicorp/raft"
	autopilot "github.com/hashicorp/raft-autopilot"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
)

const pilotInterval = 500 * time.Millisecond

// steerVoters keeps Raft's configuration in line with the roster. Every host
// gets the log, and autopilot gives and takes votes as the promoter says.
func (r *Replica) steerVoters(ctx context.Context) {
	pilot := autopilot.New(r.raft, pilotView{r}, autopilot.WithLogger(logger()), autopilot.WithPromoter(&promoter{}),
		autopilot.WithUpdateInterval(pilotInterval), autopilot.WithReconcileInterval(pilotInterval))
	pilot.Start(ctx)
	defer func() { <-pilot.Stop() }()
	for {
		changed := r.State.Changed()
		if err := r.matchRoster(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot change Raft's configuration", "error", err)
		}
		select {
		case <-changed:
			time.Sleep(state.BurstPause)
		case <-beat.Next(pilotInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (r *Replica) matchRoster(ctx context.Context) error {
	roster, servers := r.State.Roster(), r.servers()
	for _, host := range roster.Hosts() {
		id := raft.ServerID(host.GetId())
		if !r.Has(host.GetId()) {
			if err := await(ctx, r.raft.AddNonvoter(id, raft.ServerAddress(id), 0, rpcTimeout)); err != nil {
				return err
			}
		}
	}
	for _, s := range servers {
		// A removed voter goes once the promoter has passed its vote on.
		if roster.GetMeshId() != "" && roster.Node(string(s.ID)) == nil && s.Suffrage != raft.Voter {
			if err := await(ctx, r.raft.RemoveServer(s.ID, 0, rpcTimeout)); err != nil {
				return err
			}
		}
	}
	return nil
}

// pilotView shows autopilot the hosts.
type pilotView struct{ *Replica }

func (pilotView) AutopilotConfig() *autopilot.Config {
	// No dead server is cleaned up: only a member removes a node.
	return &autopilot.Config{LastContactThreshold: 2 * time.Second, MaxTrailingLogs: 1024, ServerStabilizationTime: stableTime}
}

func (pilotView) NotifyState(*autopilot.State)         {}
func (pilotView) RemoveFailedServer(*autopilot.Server) {}

func (v pilotView) KnownServers() map[raft.ServerID]*autopilot.Server {
	roster, known := v.State.Roster(), map[raft.ServerID]*autopilot.Server{}
	for _, s := range v.servers() {
		node := roster.Node(string(s.ID))
		known[s.ID] = &autopilot.Server{
			ID: s.ID, Address: s.Address, Name: node.GetName(), NodeStatus: autopilot.NodeAlive,
			IsLeader: string(s.ID) == v.ID, Ext: node.GetRole() == api.Role_ROLE_SERVER || roster.GetMeshId() == "",
		}
	}
	return known
}

// FetchServerStats asks nobody: replication has told the leader all that autopilot needs.
func (v pilotView) FetchServerStats(_ context.Context, servers map[raft.ServerID]*autopilot.Server) map[raft.ServerID]*autopilot.ServerStats {
	stats := map[raft.ServerID]*autopilot.ServerStats{}
	for id, server := range servers {
		if server.IsLeader {
			stats[id] = &autopilot.ServerStats{LastTerm: v.raft.CurrentTerm(), LastIndex: v.raft.LastIndex()}
		} else if standing := v.transport.standing(id); standing != nil {
			stats[id] = standing
		}
	}
	return stats
}

func isServer(s *autopilot.Server) bool {
	is, _ := s.Ext.(bool)
	return is
}
