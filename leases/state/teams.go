package state

import (
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxTeams = 1000

func (t *txn) createTeam(name string) error {
	if err := t.Roster.freeOwnerName("team", name); err != nil {
		return err
	}
	if len(t.Roster.GetTeams()) >= maxTeams {
		return fault.New(fault.QuotaExceeded, "the mesh has %d teams, which is the limit", maxTeams).Fix("`meshctl team remove` makes room")
	}
	t.record(t.member, "team.create", nil, "%s", name)
	return t.editRoster(func(r Roster) error {
		r.Teams = append(r.Teams, &api.Team{Name: name, Members: []string{t.member}})
		return nil
	})
}

func (t *txn) changeTeam(change *api.TeamChange) error {
	err := t.editRoster(func(r Roster) error {
		if change.GetAction() == api.TeamChange_ACTION_ACCEPT {
			return t.accept(r, change.GetTeam())
		}
		team, err := r.teamOf(t.member, change.GetTeam(), true)
		switch {
		case err != nil:
			return err
		case change.GetAction() == api.TeamChange_ACTION_INVITE:
			return t.inviteToTeam(r, team, change.GetMember())
		case change.GetAction() != api.TeamChange_ACTION_REMOVE:
			return fault.New(fault.Invalid, "the change to the team has no action")
		case change.GetMember() == "":
			return t.removeTeam(r, team)
		}
		return t.removeFromTeam(r, team, change.GetMember())
	})
	if err == nil {
		t.dropHolds(func(env *api.Env, h *api.Hold) bool { return !t.Roster.MayUse(h.GetMember(), env) })
	}
	return err
}

func (t *txn) inviteToTeam(r Roster, team *api.Team, member string) error {
	if _, err := r.Member(member); err != nil {
		return err
	}
	if !slices.Contains(team.GetMembers(), member) && !slices.Contains(team.GetInvited(), member) {
		team.Invited = append(team.Invited, member)
	}
	t.record(t.member, "team.invite", nil, "%s to %s", member, team.GetName())
	return nil
}

func (t *txn) accept(r Roster, name string) error {
	if team, err := r.Team(name); err == nil && slices.Contains(team.GetInvited(), t.member) {
		join(team, t.member)
		t.record(t.member, "team.accept", nil, "%s", name)
	}
	_, err := r.teamOf(t.member, name, false)
	return err
}

func (t *txn) removeFromTeam(r Roster, team *api.Team, member string) error {
	everyone := slices.Concat(team.GetMembers(), team.GetInvited())
	if !slices.Contains(everyone, member) {
		return fault.Unknown(fault.NotFound, "member of "+team.GetName()+" called", member, everyone, "see `meshctl team members "+team.GetName()+"`")
	}
	// The longest-standing member looks after the team.
	if member != t.member && slices.Index(team.GetMembers(), t.member) != 0 && !r.IsAdmin(t.member) {
		return fault.New(fault.NotAllowed, "only %s or an admin may remove others from %s", everyone[0], team.GetName())
	}
	leave(team, member)
	t.revoke(func(i *api.Invite) bool {
		return i.GetTeam() == team.GetName() && (i.GetMember() == member || i.GetCreatedBy() == member)
	})
	t.record(t.member, "team.remove", nil, "%s from %s", member, team.GetName())
	return nil
}

func (t *txn) removeTeam(r Roster, team *api.Team) error {
	if slices.Index(team.GetMembers(), t.member) != 0 {
		if err := t.needAdmin("remove a team that another member looks after"); err != nil {
			return err
		}
	}
	// Deleted ones count too, or a new team of the same name could undelete them.
	if envs := t.filter(func(env *api.Env) bool { return env.GetOwner() == team.GetName() && !env.GetPurge() }); len(envs) > 0 {
		return fault.New(fault.Conflict, "team %s still has %d workspaces", team.GetName(), len(envs)).
			Fix("remove them with `meshctl env delete --purge`, starting with %s", envs[0].GetName())
	}
	r.Teams = slices.DeleteFunc(r.Teams, func(other *api.Team) bool { return other == team })
	t.revoke(func(i *api.Invite) bool { return i.GetTeam() == team.GetName() })
	t.record(t.member, "team.remove", nil, "%s", team.GetName())
	return nil
}

func join(team *api.Team, member string) {
	team.Invited = slices.DeleteFunc(team.Invited, func(m string) bool { return m == member })
	if !slices.Contains(team.GetMembers(), member) {
		team.Members = append(team.Members, member)
	}
}

func leave(team *api.Team, member string) {
	is := func(m string) bool { return m == member }
	team.Members, team.Invited = slices.DeleteFunc(team.Members, is), slices.DeleteFunc(team.Invited, is)
}
