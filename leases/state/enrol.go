package state

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"strings"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// inviteMemory is how long past its expiry an invite is kept, to say why it is refused.
	inviteMemory = 7 * 24 * time.Hour
	maxInvites   = 1000
	maxNodes     = 1000
	// MaxInviteTTL bounds how long an invite may be valid.
	MaxInviteTTL = 30 * 24 * time.Hour
)

func (t *txn) found(f *api.Command_Found) error {
	if t.roster.GetMeshId() != "" {
		return fault.New(fault.Conflict, "the mesh exists already")
	}
	node := f.GetNode()
	return t.editRoster(func(r Roster) error {
		r.MeshId, r.Profiles, r.Nodes = f.GetMeshId(), f.GetProfiles(), []*api.Node{node}
		r.Members = []*api.Member{{Name: node.GetMember(), Admin: true, Login: f.GetLogin()}}
		t.record(node.GetMember(), "mesh.found", nil, "%s", node.GetName())
		return nil
	})
}

func (t *txn) addInvite(in *api.Invite) error {
	invite := clone(in)
	invite.CreatedBy, invite.CreatedOn, invite.UsedBy = t.member, t.caller.GetId(), ""
	if invite.GetMember() == "" {
		invite.Member = t.member
	}
	if err := t.mayInvite(invite); err != nil {
		return err
	}
	kept := slices.DeleteFunc(slices.Clone(t.invites), func(i *api.Invite) bool {
		return t.now.Sub(i.GetExpiresAt().AsTime()) > inviteMemory
	})
	own := 0
	for _, i := range kept {
		if i.GetCreatedBy() == t.member {
			own++
		}
	}
	if own >= maxInvites {
		return fault.New(fault.QuotaExceeded, "you have made %d invites lately, which is the limit", own).Fix("wait for some to lapse")
	}
	kept = append(kept, invite)
	t.invites = kept
	t.record(t.member, "invite", nil, "for %s, host=%t admin=%t", invite.GetMember(), invite.GetHost(), invite.GetAdmin())
	return nil
}

// revoke drops invites, which would otherwise be a way back in after a removal.
func (t *txn) revoke(goes func(*api.Invite) bool) {
	t.invites = slices.DeleteFunc(slices.Clone(t.invites), goes)
}

func (t *txn) mayInvite(invite *api.Invite) error {
	if len(invite.GetHash()) != sha256.Size || len(invite.GetLogin()) > 254 {
		return fault.New(fault.Invalid, "the invite's hash or login is malformed")
	}
	if invite.GetExpiresAt().AsTime().Sub(t.now) > MaxInviteTTL+24*time.Hour {
		return fault.New(fault.Invalid, "the invite would outlast the limit of 30 days").Fix("check this machine's clock")
	}
	if invite.GetMember() != t.member || invite.GetHost() || invite.GetAdmin() {
		if err := t.needAdmin("invite another member, a host or an admin"); err != nil {
			return err
		}
	}
	if invite.GetTeam() != "" {
		if _, err := t.Roster.teamOf(t.member, invite.GetTeam(), true); err != nil {
			return err
		}
	}
	if m := t.Roster.byLogin(invite.GetLogin()); m != nil && m.GetName() != invite.GetMember() {
		return fault.New(fault.Conflict, "%s is the login of member %s", m.GetLogin(), m.GetName()).Fix("give each member their own login")
	}
	if _, err := t.Roster.Member(invite.GetMember()); err != nil {
		return t.Roster.freeOwnerName("member", invite.GetMember())
	}
	return nil
}

func (r Roster) byLogin(login string) *api.Member {
	return find(r.GetMembers(), func(m *api.Member) bool { return login != "" && strings.EqualFold(m.GetLogin(), login) })
}

// Admits returns the invite under which a node may enrol, or why there is
// none. Hosts ask before proposing, so that strangers cannot write to the log.
func (s *State) Admits(e *api.Command_Enrol, now time.Time) (*api.Invite, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.admits(e, now)
}

func (s *State) admits(e *api.Command_Enrol, now time.Time) (*api.Invite, error) {
	const again = "ask a member to run `meshctl invite`"
	roster := Roster{s.roster}
	forLogin := func(i *api.Invite) bool { return i.GetLogin() != "" && strings.EqualFold(i.GetLogin(), e.GetLogin()) }
	if len(e.GetInviteHash()) == 0 {
		if i := find(s.invites, func(i *api.Invite) bool {
			return forLogin(i) && i.GetUsedBy() == "" && now.Before(i.GetExpiresAt().AsTime())
		}); i != nil {
			return i, nil
		}
		switch m := roster.byLogin(e.GetLogin()); {
		case m != nil:
			return &api.Invite{Member: m.GetName(), Host: m.GetAdmin()}, nil
		case e.GetTagged():
			return nil, fault.New(fault.InviteInvalid, "a tagged machine belongs to nobody, so it needs an invite").Fix(again)
		case e.GetLogin() != "":
			return nil, fault.New(fault.InviteInvalid, "no member has the tailnet login %s", e.GetLogin()).
				Fix("ask an admin to run `meshctl invite --member NAME --login %s`", e.GetLogin())
		}
	}
	invite := find(s.invites, func(i *api.Invite) bool { return bytes.Equal(i.GetHash(), e.GetInviteHash()) })
	switch {
	case invite == nil:
		return nil, fault.New(fault.InviteInvalid, "this mesh has no such invite").Fix(again)
	case invite.GetUsedBy() == e.GetNode().GetId() && roster.Node(invite.GetUsedBy()) != nil:
		// The reply to its first try was lost.
	case invite.GetUsedBy() != "":
		return nil, fault.New(fault.InviteUsed, "the invite has been used, and each works once").Fix(again)
	case !now.Before(invite.GetExpiresAt().AsTime()):
		return nil, fault.New(fault.InviteExpired, "the invite expired at %s", invite.GetExpiresAt().AsTime().Format(time.RFC3339)).Fix(again)
	case invite.GetLogin() != "" && !forLogin(invite):
		return nil, fault.New(fault.InviteInvalid, "the invite is for another tailnet login").Fix("log in to the tailnet as the person who was invited")
	}
	return invite, nil
}

func (t *txn) enrol(e *api.Command_Enrol) error {
	if err := t.needHost(); err != nil {
		return err
	}
	invite, err := t.admits(e, t.now)
	if err != nil || t.Roster.Node(e.GetNode().GetId()) != nil {
		return err
	}
	if err := CheckNode(e.GetNode()); err != nil {
		return err
	}
	if e.GetNode().IsHost() && !invite.GetHost() {
		return fault.New(fault.NotAllowed, "only an admin admits a host, and this invite is for a device").
			Fix("join with --device, or ask an admin for `meshctl invite --host`")
	}
	if len(t.Roster.GetNodes()) >= maxNodes {
		return fault.New(fault.QuotaExceeded, "the mesh has %d nodes, which is the limit", maxNodes).Fix("`meshctl node remove` makes room")
	}
	node := clone(e.GetNode())
	node.Member = invite.GetMember()
	node.Name = freeName(node.GetName(), func(name string) bool { return slices.Contains(names(t.Roster.GetNodes()), name) })
	if err := t.editRoster(func(r Roster) error { return r.admit(node, invite, e.GetLogin()) }); err != nil {
		return err
	}
	if i := slices.Index(t.invites, invite); i >= 0 {
		t.invites = slices.Clone(t.invites)
		t.invites[i] = clone(invite)
		t.invites[i].UsedBy = node.GetId()
	}
	t.record(node.GetMember(), "node.join", nil, "%s as %s", node.GetName(), node.GetRole().Word())
	return nil
}

func (r Roster) admit(node *api.Node, invite *api.Invite, login string) error {
	member, err := r.Member(invite.GetMember())
	if err != nil {
		if err := r.freeOwnerName("member", invite.GetMember()); err != nil {
			return err
		}
		member = &api.Member{Name: invite.GetMember()}
		r.Members = append(r.Members, member)
	}
	member.Admin = member.GetAdmin() || invite.GetAdmin()
	switch other := r.byLogin(login); {
	case other != nil && other != member:
		// Two members have come in under one login, by sharing an auth key.
		// It says nothing about who is calling any more.
		other.Login = ""
		r.SharedLogins = append(r.SharedLogins, strings.ToLower(login))
	case invite.GetLogin() != "", member.GetLogin() == "" && !slices.Contains(r.SharedLogins, strings.ToLower(login)):
		member.Login = login
	}
	if team, err := r.Team(invite.GetTeam()); err == nil {
		join(team, member.GetName())
	}
	r.Nodes = append(r.Nodes, node)
	return nil
}
