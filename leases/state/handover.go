package state

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxAuthor = 200

func (t *txn) setAuthor(a *api.Author) error {
	for _, part := range []string{a.GetName(), a.GetEmail()} {
		if part == "" || len(part) > maxAuthor || strings.ContainsFunc(part, unicode.IsControl) {
			return fault.New(fault.Invalid, "git needs a name and an email address, each one line of up to %d bytes", maxAuthor).Fix("give both")
		}
	}
	t.record(t.member, "member.author", nil, "%s <%s>", a.GetName(), a.GetEmail())
	return t.editRoster(func(r Roster) error {
		member, err := r.Member(t.member)
		if err == nil {
			member.Author = &api.Author{Name: a.GetName(), Email: a.GetEmail()}
		}
		return err
	})
}

func (t *txn) setTemplate(given *api.Team) error {
	return t.editRoster(func(r Roster) error {
		team, err := r.teamOf(t.member, given.GetName(), false)
		if err != nil {
			return err
		}
		switch template := given.GetTemplate(); {
		case len(template.GetImage())+len(template.GetCheckpoint()) > api.MaxDescription, template.GetImage() != "" && template.GetEnv() != "":
			return fault.New(fault.Invalid, "a template is an image or a checkpoint")
		case template.GetEnv() != "" && t.envs[template.GetEnv()].GetOwner() != team.GetName():
			return fault.New(fault.Invalid, "a template has to be one of the team's own workspaces").Fix("give it to the team with `meshctl env transfer`")
		}
		team.Template = given.GetTemplate()
		t.record(t.member, "team.template", t.envs[team.GetTemplate().GetEnv()], "%s: %s%s", team.GetName(), team.GetTemplate().GetImage(), team.GetTemplate().GetCheckpoint())
		return nil
	})
}

func (t *txn) transferEnv(h *api.Handover) error {
	env, err := t.changeable(h.GetEnv(), false)
	if err != nil {
		return err
	}
	if team, _ := t.Roster.Team(env.GetOwner()); env.GetTeam() && env.GetCreator() != t.member && slices.Index(team.GetMembers(), t.member) != 0 {
		if err := t.needAdmin("take from a team a workspace that another member has made"); err != nil {
			return err
		}
	}
	if h.GetTeam() {
		_, err = t.Roster.teamOf(t.member, h.GetTo(), false)
	} else {
		_, err = t.Roster.Member(h.GetTo())
	}
	if err != nil || env.GetOwner() == h.GetTo() {
		return err
	}
	t.record(t.member, "env.transfer", t.envs[env.GetId()], "to %s", h.GetTo())
	env.Owner, env.Team, env.Lease, env.Replicas = h.GetTo(), h.GetTeam(), nil, nil
	check := t.checkLabels
	if !env.GetTeam() {
		// A visitor to a preview would wake it, before its new owner has chosen to.
		if env.Previews = nil; env.GetCreator() != h.GetTo() {
			env.Creator, check = h.GetTo(), t.mayRegister
		}
	}
	if err := cmp.Or(check(env), t.Roster.MayHost(env, t.Roster.Node(env.GetNode()))); err != nil {
		return err
	}
	t.placeReplicas(env)
	t.put(t.at, env)
	t.setSecrets(slices.DeleteFunc(slices.Clone(t.secrets), func(s *api.Secret) bool { return s.GetEnv() == env.GetId() }))
	return nil
}

func (t *txn) giveLease(h *api.Handover) error {
	env, err := t.changeable(h.GetEnv(), false)
	if err != nil {
		return err
	}
	hold := &api.Hold{Id: ExplicitHold, Ttl: h.GetTtl(), Member: h.GetTo(), Node: t.caller.GetId()}
	if _, err := t.Roster.Member(h.GetTo()); cmp.Or(err, checkTTL(hold)) != nil {
		return cmp.Or(err, checkTTL(hold))
	}
	if !env.GetTeam() || !t.Roster.MayUse(h.GetTo(), env) {
		return fault.New(fault.NotAllowed, "%s is not in a team that owns %s", h.GetTo(), env.GetName()).Fix("invite them, or use `meshctl env transfer`")
	}
	t.record(t.member, "lease.give", env, "to %s", h.GetTo())
	env.Lease = &api.Lease{Holder: env.GetLease().GetHolder(), Token: env.GetLease().GetToken(), Waiting: slices.Insert(without(env.GetLease().GetWaiting(), hold), 0, hold)}
	t.settle(env)
	return nil
}
