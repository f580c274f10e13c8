package state

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxNodeRecord = 8192

// CheckNode checks what a node says about itself.
func CheckNode(n *api.Node) error {
	if proto.Size(n) > maxNodeRecord || !n.IsHost() && n.GetRole() != api.Role_ROLE_DEVICE {
		return fault.New(fault.Invalid, "the node's description is malformed")
	}
	return fault.CheckName("node", n.GetName())
}

// announce updates the facts that a node knows best about itself.
func (t *txn) announce(n *api.Node) error {
	return t.editRoster(func(r Roster) error {
		self := r.Node(t.caller.GetId())
		if other, err := r.NodeNamed(n.GetName()); err == nil && other != self {
			return fault.New(fault.NameTaken, "another node is called %s", n.GetName()).Fix("choose another with --name")
		}
		self.Name, self.Cpus, self.Version = n.GetName(), n.GetCpus(), n.GetVersion()
		if self.IsHost() {
			self.Addrs, self.PreviewOrigin = n.GetAddrs(), n.GetPreviewOrigin()
		}
		return CheckNode(self)
	})
}

func (t *txn) setNode(set *api.SetNode) error {
	return t.editRoster(func(r Roster) error {
		node, err := r.NodeNamed(set.GetNode())
		if err != nil {
			return err
		}
		if !node.IsHost() {
			return fault.New(fault.Invalid, "%s is a device, which neither votes nor runs workspaces", node.GetName()).
				Fix("join it again with an invite from `meshctl invite --host`")
		}
		if set.Server != nil || node.GetMember() != t.member {
			if err := t.needAdmin("choose the servers or change another member's host"); err != nil {
				return err
			}
		}
		if set.Private != nil {
			node.Private = set.GetPrivate()
		}
		if set.Drained != nil {
			node.Drained = set.GetDrained()
		}
		if set.GetServer() {
			node.Role = api.Role_ROLE_SERVER
		} else if set.Server != nil {
			node.Role = api.Role_ROLE_HOST
		}
		if err := r.needServer(); err != nil {
			return err
		}
		t.record(t.member, "node.set", nil, "%s: %s, private=%t, drained=%t", node.GetName(), node.GetRole().Word(), node.GetPrivate(), node.GetDrained())
		return nil
	})
}

func (r Roster) needServer() error {
	if slices.ContainsFunc(r.GetNodes(), func(n *api.Node) bool { return n.GetRole() == api.Role_ROLE_SERVER }) {
		return nil
	}
	return fault.New(fault.Conflict, "that would leave the mesh with no server").
		Fix("make another host one first, with `meshctl node set NODE --server`")
}

func (t *txn) removeNode(removal *api.Removal) error {
	node, err := t.Roster.NodeNamed(removal.GetName())
	if err != nil {
		return err
	}
	if node.GetMember() != t.member {
		if err := t.needAdmin("remove another member's node"); err != nil {
			return err
		}
	}
	if err := t.remove(removal.GetForce(), "", func(n *api.Node) bool { return n.GetId() == node.GetId() }); err != nil {
		return err
	}
	t.revoke(func(i *api.Invite) bool { return i.GetCreatedOn() == node.GetId() && i.GetUsedBy() == "" })
	t.record(t.member, "node.remove", nil, "%s", node.GetName())
	return nil
}

func (t *txn) removeMember(removal *api.Removal) error {
	name := removal.GetName()
	if _, err := t.Roster.Member(name); err != nil {
		return err
	}
	if err := t.needAdmin("remove a member"); err != nil {
		return err
	}
	if err := t.remove(removal.GetForce(), name, func(n *api.Node) bool { return n.GetMember() == name }); err != nil {
		return err
	}
	t.revoke(func(i *api.Invite) bool { return i.GetMember() == name || i.GetCreatedBy() == name })
	t.record(t.member, "member.remove", nil, "%s", name)
	return nil
}

// remove takes nodes out of the mesh, and a member if one is named, with their holds.
// Workspaces on those nodes leave the directory unless a replica can bring them back, and the member's others are deleted.
func (t *txn) remove(force bool, member string, goes func(*api.Node) bool) error {
	before := t.Roster
	hostGoes := func(env *api.Env) bool {
		return !slices.ContainsFunc(env.Keepers(), func(id string) bool { return before.Node(id) != nil && !goes(before.Node(id)) })
	}
	affected := t.filter(func(env *api.Env) bool {
		return goes(before.Node(env.GetNode())) || hostGoes(env) || env.GetOwner() == member
	})
	err := t.editRoster(func(r Roster) error {
		r.Nodes = slices.DeleteFunc(r.Nodes, goes)
		r.Members = slices.DeleteFunc(r.Members, func(m *api.Member) bool { return m.GetName() == member })
		for _, team := range r.GetTeams() {
			leave(team, member)
		}
		if !slices.ContainsFunc(r.GetNodes(), func(n *api.Node) bool { return r.IsAdmin(n.GetMember()) }) {
			return fault.New(fault.Conflict, "the last admin, and the last node that an admin has, cannot be removed").
				Fix("add another first, with `meshctl invite --member NAME --admin`")
		}
		if err := r.needServer(); err != nil || force {
			return err
		}
		return wouldLose(affected)
	})
	if err != nil {
		return err
	}
	for _, env := range affected {
		if hostGoes(env) || env.GetDeletedAt() != nil && t.Roster.Node(env.GetNode()) == nil {
			t.drop(t.at, env.GetId())
		} else if env.GetDeletedAt() == nil && env.GetOwner() == member {
			t.markDeleted(clone(env), false)
		}
	}
	t.dropHolds(func(_ *api.Env, h *api.Hold) bool {
		return h.GetMember() == member || t.Roster.Node(h.GetNode()) == nil
	})
	return nil
}

func wouldLose(envs []*api.Env) error {
	var lost []string
	for _, env := range envs {
		if env.GetDeletedAt() == nil {
			lost = append(lost, env.GetOwner()+"/"+env.GetName())
		}
	}
	if len(lost) == 0 {
		return nil
	}
	return fault.New(fault.Conflict, "the mesh would lose %d workspaces, such as %s", len(lost), strings.Join(lost[:min(len(lost), 3)], ", ")).
		Fix("move them with `meshctl node drain`, bring them back with `meshctl env recover`, or add --force")
}

// Recovered returns the state with which a mesh goes on at a new log index
// after its quorum is lost. The node self is a server, the lost nodes are out,
// and every lease has ended.
func (s *State) Recovered(index uint64, self string, lost []string) *api.View {
	view := clone(s.Snapshot())
	view.Index = index
	roster := Roster{view.GetRoster()}
	roster.Nodes = slices.DeleteFunc(roster.Nodes, func(n *api.Node) bool { return slices.Contains(lost, n.GetId()) })
	roster.Node(self).Role = api.Role_ROLE_SERVER
	if !slices.ContainsFunc(roster.GetNodes(), func(n *api.Node) bool { return roster.IsAdmin(n.GetMember()) }) {
		member, _ := roster.Member(roster.Node(self).GetMember())
		member.Admin = true
	}
	isLost := func(id string) bool { return slices.Contains(lost, id) }
	for _, env := range view.GetEnvs() {
		env.Lease, env.Move, env.ReplicaNodes = nil, nil, slices.DeleteFunc(env.ReplicaNodes, isLost)
	}
	view.Envs = slices.DeleteFunc(view.Envs, func(env *api.Env) bool { return isLost(env.GetNode()) && len(env.GetReplicaNodes()) == 0 })
	// The lost part of the log may have used them.
	view.Invites = nil
	return view
}
