package state

import (
	"maps"
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxReplicas = 5

// CleanReplicas checks what an owner asks for, and returns it with hosts by id.
func (r Roster) CleanReplicas(env *api.Env, asked *api.Replicas) (*api.Replicas, error) {
	if asked == nil {
		return nil, nil
	}
	if asked.GetCount() > maxReplicas || len(asked.GetNodes()) > maxReplicas {
		return nil, fault.New(fault.TooLarge, "a workspace can have %d replicas", maxReplicas)
	}
	clean := &api.Replicas{Count: asked.Count}
	for _, name := range asked.GetNodes() {
		host, err := r.NodeNamed(name)
		if err == nil {
			err = r.MayHost(env, host)
		}
		if err == nil && host.GetId() == env.GetNode() {
			err = fault.New(fault.Invalid, "%s runs the workspace, so a replica there would be lost with it", host.GetName()).Fix("name another host")
		}
		if err != nil {
			return nil, err
		}
		clean.Nodes = append(clean.Nodes, host.GetId())
	}
	return clean, nil
}

func wantedReplicas(env *api.Env) int {
	switch r := env.GetReplicas(); {
	case r != nil && r.Count != nil:
		return int(r.GetCount())
	case len(r.GetNodes()) > 0:
		return len(r.GetNodes())
	case env.GetTeam():
		return 1
	}
	return 0
}

// placeReplicas keeps the hosts that a workspace has, if they still may, and adds the least burdened: servers first.
func (t *txn) placeReplicas(env *api.Env) {
	wanted, named := wantedReplicas(env), env.GetReplicas().GetNodes()
	// While the workspace's own host is gone, its replicas are all that there is.
	if t.Roster.Node(env.GetNode()) == nil {
		env.ReplicaNodes = slices.DeleteFunc(env.ReplicaNodes, func(id string) bool { return t.Roster.Node(id) == nil })
		return
	}
	hosts := slices.DeleteFunc(t.Roster.Hosts(), func(host *api.Node) bool {
		unasked := host.GetRole() == api.Role_ROLE_SERVER || env.GetTeam() || host.GetMember() == env.GetOwner()
		return wanted == 0 || host.GetId() == env.GetNode() || t.Roster.MayHost(env, host) != nil ||
			!slices.Contains(named, host.GetId()) && (len(named) > 0 || !unasked || host.GetDrained())
	})
	rank := func(host *api.Node) []int {
		if slices.Contains(env.GetReplicaNodes(), host.GetId()) {
			return nil
		}
		return []int{-int(host.GetRole()), t.kept[host.GetId()]}
	}
	slices.SortStableFunc(hosts, func(a, b *api.Node) int { return slices.Compare(rank(a), rank(b)) })
	env.ReplicaNodes = nil
	for _, host := range hosts[:min(len(hosts), wanted)] {
		env.ReplicaNodes = append(env.ReplicaNodes, host.GetId())
	}
}

func (t *txn) placeAllReplicas() {
	for _, id := range slices.Sorted(maps.Keys(t.envs)) {
		if before := t.envs[id]; wantedReplicas(before) > 0 && before.GetDeletedAt() == nil {
			env := clone(before)
			if t.placeReplicas(env); !slices.Equal(env.GetReplicaNodes(), before.GetReplicaNodes()) {
				t.put(t.at, env)
			}
		}
	}
}
