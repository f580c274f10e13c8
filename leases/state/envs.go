package state

import (
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// MayRegister says whether a new workspace would be accepted as it is.
func (s *State) MayRegister(env *api.Env) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.mayRegister(env)
}

func (s *State) mayRegister(env *api.Env) error {
	if err := s.checkLabels(env); err != nil {
		return err
	}
	profile, err := Roster{s.roster}.Profile(env.GetProfile())
	if err != nil {
		return err
	}
	if used := s.quota[envName{env.GetCreator(), env.GetProfile()}]; used >= int(profile.GetMaxEnvs()) {
		return fault.New(fault.QuotaExceeded, "%s has %d of the %d workspaces that profile %s allows",
			env.GetCreator(), used, profile.GetMaxEnvs(), profile.GetName()).
			Fix("delete one, or choose another of `meshctl profiles`")
	}
	return nil
}

func (s *State) checkLabels(env *api.Env) error {
	if err := fault.CheckName("workspace", env.GetName()); err != nil {
		return err
	}
	if len(env.GetDescription()) > api.MaxDescription {
		return fault.New(fault.TooLarge, "the description is over the limit of %d bytes", api.MaxDescription).Fix("shorten it")
	}
	if other := s.named[envName{env.GetOwner(), env.GetName()}]; other != nil && other.GetId() != env.GetId() {
		return fault.New(fault.NameTaken, "%s already has a workspace called %s", env.GetOwner(), env.GetName()).
			Fix("choose another name, or rename that one with `meshctl env edit`")
	}
	return nil
}

func (t *txn) registerEnv(r *api.Command_RegisterEnv) error {
	if err := t.needHost(); err != nil {
		return err
	}
	if known := t.envs[r.GetEnv().GetId()]; known != nil {
		// Its host has left and joined again under a new key, and no replica has taken over meanwhile.
		if t.Roster.Node(known.GetNode()) == nil && known.GetEpoch() == r.GetEnv().GetEpoch() {
			t.rehost(clone(known), &api.Move{Node: t.caller.GetId()}, "env.register")
		}
		return nil
	}
	if r.GetEnv().GetId() == "" {
		return fault.New(fault.Invalid, "the workspace has no id")
	}
	env := clone(r.GetEnv())
	// Its ports and domains may be another's by now.
	env.Node, env.Lease, env.Previews, env.Move, env.ReplicaNodes = t.caller.GetId(), nil, nil, nil, nil
	check := t.mayRegister
	if r.GetLate() {
		env.Name, check = t.freeEnvName(env), t.checkLabels
	}
	if err := check(env); err != nil {
		return err
	}
	t.placeReplicas(env)
	t.put(t.at, env)
	t.record(env.GetCreator(), "env.register", env, "on %s", t.caller.GetName())
	return nil
}

func (t *txn) freeEnvName(env *api.Env) string {
	return freeName(env.GetName(), func(name string) bool { return t.named[envName{env.GetOwner(), name}] != nil })
}

// usable returns a copy of a workspace that the caller may use.
func (t *txn) usable(id string, deletedToo bool) (*api.Env, error) {
	env := t.envs[id]
	if env == nil || !t.Roster.MayUse(t.member, env) || env.GetDeletedAt() != nil && !deletedToo {
		return nil, fault.New(fault.EnvNotFound, "there is no workspace %.64q", id).Fix("see `meshctl env list`")
	}
	return clone(env), nil
}

// changeable is usable for a change that another member's lease forbids.
func (t *txn) changeable(id string, deletedToo bool) (*api.Env, error) {
	env, err := t.usable(id, deletedToo)
	if err == nil && env.GetLease() != nil && env.GetLease().GetHolder() != t.member {
		return nil, Held(env)
	}
	return env, err
}

func (t *txn) editEnv(edit *api.Command_EditEnv) error {
	env, err := t.changeable(edit.GetId(), false)
	if err != nil {
		return err
	}
	if edit.Name != nil {
		env.Name = edit.GetName()
	}
	if edit.Description != nil {
		env.Description = edit.GetDescription()
	}
	if edit.GetReplicas() != nil {
		if env.Replicas, err = t.Roster.CleanReplicas(env, edit.GetReplicas()); err != nil {
			return err
		}
		t.placeReplicas(env)
	}
	if err := t.checkLabels(env); err != nil {
		return err
	}
	t.put(t.at, env)
	t.record(t.member, "env.edit", env, "")
	return nil
}

func (t *txn) deleteEnv(d *api.Command_DeleteEnv) error {
	env, err := t.changeable(d.GetId(), true)
	if err == nil {
		t.markDeleted(env, d.GetPurge())
	}
	return err
}

func (t *txn) markDeleted(env *api.Env, purge bool) {
	if env.GetDeletedAt() == nil {
		env.DeletedAt = timestamppb.New(t.now)
	}
	env.Lease, env.Previews, env.Move, env.Purge = nil, nil, nil, env.GetPurge() || purge
	t.put(t.at, env)
	// With its host gone from the mesh, nobody would report the disk destroyed.
	if env.GetPurge() && t.Roster.Node(env.GetNode()) == nil {
		t.drop(t.at, env.GetId())
	}
	t.record(t.member, "env.delete", env, "purge=%t", env.GetPurge())
}

func (t *txn) undeleteEnv(id string) error {
	env, err := t.usable(id, true)
	switch {
	case err != nil || env.GetDeletedAt() == nil:
		return err
	case env.GetPurge():
		return fault.New(fault.EnvNotFound, "workspace %s has been purged", env.GetName())
	}
	env.DeletedAt, env.Name = nil, t.freeEnvName(env)
	if err := t.mayRegister(env); err != nil {
		return err
	}
	t.put(t.at, env)
	t.record(t.member, "env.undelete", env, "")
	return nil
}

// forgetEnv is a host giving up a workspace, in two steps so that an undelete
// cannot race with it. The first marks one whose undelete period is over to be
// purged. The second, once the disk is gone, drops the record. Once its host
// has left the mesh, a replica's takes the first step.
func (t *txn) forgetEnv(f *api.Command_ForgetEnv) error {
	env := t.envs[f.GetId()]
	switch {
	case env == nil:
	case env.GetNode() != t.caller.GetId() && (f.GetGone() || t.Roster.Node(env.GetNode()) != nil):
		return fault.New(fault.NotAllowed, "only its host may forget a workspace")
	case f.GetGone():
		t.drop(t.at, env.GetId())
	case env.GetDeletedAt() == nil || t.now.Sub(env.GetDeletedAt().AsTime()) < api.UndeleteWindow:
		return fault.New(fault.Conflict, "workspace %s may still be wanted", env.GetName())
	default:
		t.markDeleted(clone(env), true)
	}
	return nil
}
