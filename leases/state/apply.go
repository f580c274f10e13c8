package state

import (
	"cmp"
	"fmt"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const maxIDLength = 128

// txn is one command being applied. Each operation checks first and changes
// last, so that a refused command leaves no trace.
type txn struct {
	*State
	Roster Roster
	at     uint64
	now    time.Time
	caller *api.Node
	member string
	events []*api.AuditRecord
}

// Apply applies the command at a log index, and returns the records that
// describe what it changed. An error is the command's refusal, the same on
// every replica. An index that the state already reflects is skipped.
func (s *State) Apply(index uint64, cmd *api.Command) ([]*api.AuditRecord, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if index <= s.index {
		return nil, nil
	}
	defer s.advance(index)
	if len(cmd.GetId()) > maxIDLength {
		return nil, fault.New(fault.Invalid, "the command's id is too long")
	}
	if s.isRecent[cmd.GetId()] {
		return nil, nil
	}
	t := &txn{State: s, Roster: Roster{s.roster}, at: index, now: cmd.GetTime().AsTime()}
	t.caller = t.Roster.Node(cmd.GetCaller())
	t.member = t.caller.GetMember()
	if err := t.run(cmd); err != nil {
		return nil, err
	}
	if cmd.GetEnrol().GetNode().IsHost() || cmd.GetSetNode() != nil || cmp.Or(cmd.GetRemoveNode(), cmd.GetRemoveMember()) != nil {
		t.placeAllReplicas()
	}
	if cmp.Or(cmd.GetAcquire(), cmd.GetRenew(), cmd.GetRelease(), cmd.GetExpire(), cmd.GetHoldForRuns()) == nil {
		t.pruneSecrets()
	}
	if cmd.GetId() != "" {
		s.remember(cmd.GetId())
	}
	for _, e := range t.events {
		e.Time, e.Index, e.From = cmd.GetTime(), index, t.caller.GetName()
	}
	return t.events, nil
}

func (t *txn) run(cmd *api.Command) error {
	if found := cmd.GetFound(); found != nil {
		return t.found(found)
	}
	if t.caller == nil {
		return NotMember()
	}
	switch op := cmd.GetOp().(type) {
	case *api.Command_AddInvite:
		return t.addInvite(op.AddInvite)
	case *api.Command_Enrol_:
		return t.enrol(op.Enrol)
	case *api.Command_Announce:
		return t.announce(op.Announce)
	case *api.Command_SetNode:
		return t.setNode(op.SetNode)
	case *api.Command_RemoveNode:
		return t.removeNode(op.RemoveNode)
	case *api.Command_RemoveMember:
		return t.removeMember(op.RemoveMember)
	case *api.Command_CreateTeam:
		return t.createTeam(op.CreateTeam.GetName())
	case *api.Command_ChangeTeam:
		return t.changeTeam(op.ChangeTeam)
	case *api.Command_SetProfile:
		return t.setProfile(op.SetProfile)
	case *api.Command_RegisterEnv_:
		return t.registerEnv(op.RegisterEnv)
	case *api.Command_EditEnv_:
		return t.editEnv(op.EditEnv)
	case *api.Command_DeleteEnv_:
		return t.deleteEnv(op.DeleteEnv)
	case *api.Command_UndeleteEnv:
		return t.undeleteEnv(op.UndeleteEnv.GetId())
	case *api.Command_ForgetEnv_:
		return t.forgetEnv(op.ForgetEnv)
	case *api.Command_Acquire:
		return t.acquire(op.Acquire)
	case *api.Command_Renew:
		return t.renew(op.Renew)
	case *api.Command_Release:
		return t.release(op.Release)
	case *api.Command_Expire:
		return t.expire(op.Expire)
	}
	return t.runInWorkspaces(cmd)
}

func (t *txn) runInWorkspaces(cmd *api.Command) error {
	switch op := cmd.GetOp().(type) {
	case *api.Command_ChangePreview:
		return t.changePreview(op.ChangePreview)
	case *api.Command_LetAgentsPublish:
		return t.letAgentsPublish(op.LetAgentsPublish)
	case *api.Command_SetEgress_:
		return t.setEgress(op.SetEgress)
	case *api.Command_Open:
		return t.open(op.Open)
	case *api.Command_SetSecret:
		return t.setSecret(op.SetSecret)
	case *api.Command_ShareSecret:
		return t.shareSecret(op.ShareSecret)
	case *api.Command_RemoveSecret:
		return t.removeSecret(op.RemoveSecret)
	case *api.Command_BeginMove:
		return t.beginMove(op.BeginMove)
	case *api.Command_CommitMove:
		return t.commitMove(op.CommitMove)
	case *api.Command_AbortMove:
		return t.abortMove(op.AbortMove)
	case *api.Command_RecoverEnv:
		return t.recoverEnv(op.RecoverEnv)
	case *api.Command_SetAuthor:
		return t.setAuthor(op.SetAuthor)
	case *api.Command_SetTemplate:
		return t.setTemplate(op.SetTemplate)
	case *api.Command_TransferEnv:
		return t.transferEnv(op.TransferEnv)
	case *api.Command_GiveLease:
		return t.giveLease(op.GiveLease)
	case *api.Command_HoldForRuns:
		return t.holdForRuns(op.HoldForRuns)
	}
	return fault.New(fault.Unsupported, "this version does not know the command").Fix("upgrade meshd on the hosts")
}

// NotMember is the refusal of a node that is not in the roster.
func NotMember() error {
	return fault.New(fault.NotMember, "this node is not a member of the mesh, or was removed from it").
		Fix("ask a member for an invite, then run `meshd leave --force` and `meshd join`")
}

func (t *txn) record(member, action string, env *api.Env, format string, args ...any) {
	t.events = append(t.events, &api.AuditRecord{
		Member: member, Action: action, Subject: fmt.Sprintf(format, args...),
		EnvId: env.GetId(), EnvName: env.GetName(), EnvOwner: env.GetOwner(),
	})
}

// editRoster changes a copy of the roster and, unless edit refuses, puts it in place.
func (t *txn) editRoster(edit func(Roster) error) error {
	r := Roster{clone(t.roster)}
	if err := edit(r); err != nil {
		return err
	}
	t.Roster = r
	t.setRoster(t.at, r)
	return nil
}

func (t *txn) needAdmin(to string) error {
	if t.Roster.IsAdmin(t.member) {
		return nil
	}
	return fault.New(fault.NotAllowed, "only an admin may %s", to).Fix("`meshctl member list` shows whom to ask")
}

func (t *txn) needHost() error {
	if t.caller.IsHost() {
		return nil
	}
	return fault.New(fault.NotAllowed, "only a host may do that")
}

// freeName returns name, or the first of name-2, name-3 and so on that is not taken.
func freeName(name string, taken func(string) bool) string {
	candidate := name
	for n := 2; taken(candidate); n++ {
		suffix := fmt.Sprint("-", n)
		candidate = fault.Slug(name[:min(len(name), 32-len(suffix))]) + suffix
	}
	return candidate
}
