package state

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Env returns the workspace with an id, or nil.
func (s *State) Env(id string) *api.Env {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.envs[id]
}

// Envs lists the workspaces that match, oldest first.
func (s *State) Envs(match func(*api.Env) bool) []*api.Env {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.filter(match)
}

func (s *State) filter(match func(*api.Env) bool) []*api.Env {
	var envs []*api.Env
	for _, env := range s.envs {
		if match(env) {
			envs = append(envs, env)
		}
	}
	slices.SortFunc(envs, func(a, b *api.Env) int {
		return cmp.Or(a.GetCreatedAt().AsTime().Compare(b.GetCreatedAt().AsTime()), cmp.Compare(a.GetId(), b.GetId()))
	})
	return envs
}

// Leased lists the workspaces that have a holder, in no order.
func (s *State) Leased() []*api.Env {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.leased))
}

// Load counts the workspaces on a node, of those that this copy knows.
func (s *State) Load(node string) int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.onNode[node]
}

// Used counts the workspaces of a profile that a member has created.
func (s *State) Used(member, profile string) int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.quota[envName{member, profile}]
}

// Resolve finds a workspace that is not deleted and that the member may use,
// by id, NAME or OWNER/NAME. Other people's are not found.
func (s *State) Resolve(member, ref string) (*api.Env, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	roster := Roster{s.roster}
	if env := s.envs[ref]; env != nil && env.GetDeletedAt() == nil && roster.MayUse(member, env) {
		return env, nil
	}
	var found []string
	var env *api.Env
	for _, owner := range roster.Owners(member) {
		if e := s.named[envName{owner, strings.TrimPrefix(ref, owner+"/")}]; e != nil {
			env, found = e, append(found, owner+"/"+e.GetName())
		}
	}
	switch len(found) {
	case 1:
		return env, nil
	case 0:
		if env := s.deleted(member, ref); env != nil {
			return nil, fault.New(fault.EnvNotFound, "workspace %s was deleted", env.GetName()).
				Fix("`meshctl env undelete %s` brings it back", env.GetName())
		}
		usable := s.filter(func(e *api.Env) bool { return e.GetDeletedAt() == nil && roster.MayUse(member, e) })
		return nil, fault.Unknown(fault.EnvNotFound, "workspace", ref, names(usable), "see `meshctl env list`")
	}
	return nil, fault.New(fault.Ambiguous, "more than one workspace is called %s", ref).
		Fix("write %s", strings.Join(found, " or "))
}

// ResolveDeleted is Resolve for the most recently deleted workspace that still has its disk.
func (s *State) ResolveDeleted(member, ref string) (*api.Env, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if env := s.deleted(member, ref); env != nil {
		return env, nil
	}
	return nil, fault.New(fault.EnvNotFound, "there is no deleted workspace %.64q", ref).Fix("see `meshctl env list --deleted`")
}

func (s *State) deleted(member, ref string) *api.Env {
	matches := s.filter(func(e *api.Env) bool {
		return e.GetDeletedAt() != nil && !e.GetPurge() && Roster{s.roster}.MayUse(member, e) && Refers(ref, e)
	})
	if len(matches) == 0 {
		return nil
	}
	return slices.MaxFunc(matches, func(a, b *api.Env) int {
		return a.GetDeletedAt().AsTime().Compare(b.GetDeletedAt().AsTime())
	})
}

// Refers reports whether ref is the workspace's id, NAME or OWNER/NAME.
func Refers(ref string, env *api.Env) bool {
	return ref == env.GetId() || ref == env.GetName() || ref == env.GetOwner()+"/"+env.GetName()
}
