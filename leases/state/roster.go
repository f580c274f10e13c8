package state

import (
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Roster answers questions about members, nodes, teams and profiles.
type Roster struct{ *api.Roster }

// Roster returns the present roster.
func (s *State) Roster() Roster {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return Roster{s.roster}
}

type named interface{ GetName() string }

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

func names[T named](items []T) []string {
	all := make([]string, len(items))
	for i, item := range items {
		all[i] = item.GetName()
	}
	return all
}

// lookup finds an item by the name that a user typed.
func lookup[T named](items []T, code fault.Code, what, name, list string) (T, error) {
	if i := slices.IndexFunc(items, func(item T) bool { return item.GetName() == name }); i >= 0 {
		return items[i], nil
	}
	var none T
	return none, fault.Unknown(code, what, name, names(items), "see `meshctl "+list+"`")
}

// Node returns the node with an id, or nil.
func (r Roster) Node(id string) *api.Node {
	return find(r.GetNodes(), func(n *api.Node) bool { return n.GetId() == id })
}

// NodeNamed finds a node by its name or id.
func (r Roster) NodeNamed(name string) (*api.Node, error) {
	if n := r.Node(name); n != nil {
		return n, nil
	}
	return lookup(r.GetNodes(), fault.NodeNotFound, "node", name, "node list")
}

// Hosts lists the nodes that are not devices.
func (r Roster) Hosts() []*api.Node {
	return slices.DeleteFunc(slices.Clone(r.GetNodes()), func(n *api.Node) bool { return !n.IsHost() })
}

// Member finds a member by name.
func (r Roster) Member(name string) (*api.Member, error) {
	return lookup(r.GetMembers(), fault.NotFound, "member", name, "member list")
}

// Team finds a team by name.
func (r Roster) Team(name string) (*api.Team, error) {
	return lookup(r.GetTeams(), fault.NotFound, "team", name, "team list")
}

// Profile finds a profile by name. The empty name is the default one.
func (r Roster) Profile(name string) (*api.Profile, error) {
	if p := find(r.GetProfiles(), (*api.Profile).GetDefault); name == "" && p != nil {
		return p, nil
	}
	return lookup(r.GetProfiles(), fault.NotFound, "profile", name, "profiles")
}

// IsAdmin reports whether a member is an admin.
func (r Roster) IsAdmin(member string) bool {
	return slices.ContainsFunc(r.GetMembers(), func(m *api.Member) bool { return m.GetName() == member && m.GetAdmin() })
}

// Owners lists the member and the member's teams.
func (r Roster) Owners(member string) []string {
	owners := []string{member}
	for _, t := range r.GetTeams() {
		if slices.Contains(t.GetMembers(), member) {
			owners = append(owners, t.GetName())
		}
	}
	return owners
}

// MayUse reports whether a member owns a workspace or is in the team that does.
// Being an admin makes no difference.
func (r Roster) MayUse(member string, env *api.Env) bool {
	if !env.GetTeam() {
		return env.GetOwner() == member
	}
	return slices.Contains(r.Owners(member)[1:], env.GetOwner())
}

// MayPlace says whether a member may have a host run a new workspace, for a team or not.
func (r Roster) MayPlace(member, team string, host *api.Node) error {
	if team != "" {
		if _, err := r.teamOf(member, team, false); err != nil {
			return err
		}
	}
	switch {
	case !host.IsHost():
		return fault.New(fault.Invalid, "%s is a device, which runs no workspaces", host.GetName()).
			Fix("choose a host from `meshctl node list`")
	case host.GetPrivate() && (team != "" || host.GetMember() != member):
		return fault.New(fault.NotAllowed, "%s runs only %s's personal workspaces", host.GetName(), host.GetMember()).
			Fix("choose another host with --node")
	}
	return nil
}

// teamOf finds a team that the member is in or, if that is enough, may administer.
func (r Roster) teamOf(member, name string, orAdmin bool) (*api.Team, error) {
	team, err := r.Team(name)
	if err != nil {
		return nil, err
	}
	if slices.Contains(team.GetMembers(), member) || orAdmin && r.IsAdmin(member) {
		return team, nil
	}
	return nil, fault.New(fault.NotAllowed, "you are not in team %s", name).
		Fix("ask one of its members to run `meshctl team invite %s %s`", name, member)
}

// freeOwnerName checks the name of a new member or team.
func (r Roster) freeOwnerName(what, name string) error {
	if err := fault.CheckName(what, name); err != nil {
		return err
	}
	if slices.Contains(names(r.GetMembers()), name) || slices.Contains(names(r.GetTeams()), name) {
		return fault.New(fault.NameTaken, "a member or a team is already called %s", name).Fix("choose another name")
	}
	return nil
}
