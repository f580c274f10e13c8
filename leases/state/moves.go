package state

import (
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxFormer = 16

// hosted returns a copy of a workspace that the caller runs.
func (t *txn) hosted(id string) (*api.Env, error) {
	if env := t.envs[id]; env.GetNode() == t.caller.GetId() && env.GetDeletedAt() == nil {
		return clone(env), nil
	}
	return nil, fault.New(fault.Conflict, "the workspace was deleted, or is no longer on %s", t.caller.GetName())
}

// MayHost says whether a host may have a workspace's files.
func (r Roster) MayHost(env *api.Env, host *api.Node) error {
	if env.GetTeam() && host.GetPrivate() {
		return fault.New(fault.NotAllowed, "%s runs only %s's personal workspaces", host.GetName(), host.GetMember()).Fix("choose another host")
	} else if env.GetTeam() {
		return r.MayPlace(host.GetMember(), "", host)
	}
	return r.MayPlace(env.GetOwner(), "", host)
}

func (t *txn) beginMove(step *api.Command_MoveStep) error {
	env, err := t.hosted(step.GetEnv())
	if err != nil {
		return err
	}
	to, err := t.Roster.NodeNamed(step.GetMove().GetNode())
	if err != nil {
		return err
	}
	if err := t.Roster.MayHost(env, to); err != nil {
		return err
	}
	if id := step.GetMove().GetId(); to == t.caller || id == "" || len(id) > maxIDLength {
		return fault.New(fault.Conflict, "%s is on %s already", env.GetName(), to.GetName())
	}
	env.Move = &api.Move{Id: step.GetMove().GetId(), Node: to.GetId()}
	t.put(t.at, env)
	return nil
}

func (t *txn) commitMove(step *api.Command_MoveStep) error {
	env, err := t.hosted(step.GetEnv())
	if err != nil {
		return err
	}
	if env.GetMove() == nil || env.GetMove().GetId() != step.GetMove().GetId() || t.Roster.Node(env.GetMove().GetNode()) == nil {
		return fault.New(fault.Conflict, "the move was called off")
	}
	t.rehost(env, env.GetMove(), "env.move")
	return nil
}

// abortMove always succeeds. From here on the move has been committed or never will be.
func (t *txn) abortMove(step *api.Command_MoveStep) error {
	if env, _ := t.hosted(step.GetEnv()); env.GetMove() != nil && env.GetMove().GetId() == step.GetMove().GetId() {
		env.Move = nil
		t.put(t.at, env)
	}
	return nil
}

func (t *txn) recoverEnv(step *api.Command_MoveStep) error {
	env, err := t.usable(step.GetEnv(), false)
	if err != nil {
		return err
	}
	// The runs are lost with their host.
	if lease := env.GetLease(); lease.GetHolder() != t.member && slices.ContainsFunc(lease.GetHolds(), func(h *api.Hold) bool { return h.GetId() != runsHold }) {
		return Held(env)
	}
	// It need not be a replica's host any more: a copy is kept until the workspace's own host is heard from.
	to := t.Roster.Node(step.GetMove().GetNode())
	if to == nil || to.GetId() == env.GetNode() {
		return fault.New(fault.Conflict, "that host keeps no replica of %s", env.GetName()).Fix("try again")
	}
	if err := t.Roster.MayHost(env, to); err != nil {
		return err
	}
	t.rehost(env, &api.Move{Node: step.GetMove().GetNode()}, "env.recover")
	t.dropHolds(func(held *api.Env, h *api.Hold) bool { return held.GetId() == env.GetId() && h.GetId() == runsHold })
	return nil
}

// rehost is the one step in which a workspace changes hosts, with all that the directory has of it.
func (t *txn) rehost(env *api.Env, move *api.Move, action string) {
	from := env.GetNode()
	env.Former = slices.DeleteFunc(env.Former, func(m *api.Move) bool { return m.GetNode() == from })
	env.Former = append(env.Former[max(0, len(env.Former)-maxFormer+1):], &api.Move{Id: move.GetId(), Node: from})
	env.Node, env.Move = move.GetNode(), nil
	env.Epoch++
	// Funnel's ports are the host's. A preview that gets none is no longer public.
	var funnelled []*api.Preview
	for _, p := range env.GetPreviews() {
		if p.GetFunnelPort() != 0 {
			if p.FunnelPort = 0; t.takeFunnelPort(append(t.public(env.GetNode()), funnelled...), env.GetNode(), p) != nil {
				p.To = api.Audience_AUDIENCE_MEMBERS
			}
			funnelled = append(funnelled, p)
		}
	}
	if i := slices.Index(env.GetReplicas().GetNodes(), env.GetNode()); i >= 0 {
		// The two change places, both being where the owner has said that it may be.
		env.Replicas.Nodes[i] = from
	}
	t.placeReplicas(env)
	t.put(t.at, env)
	t.record(t.member, action, env, "to %s", t.Roster.Node(env.GetNode()).GetName())
}
