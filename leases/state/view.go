package state

import (
	"maps"
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
)

// Snapshot returns the whole state. Equal states give equal snapshots.
func (s *State) Snapshot() *api.View { return s.Since(0, Everyone) }

// Everyone in place of a member stands for a host, which sees everything.
const Everyone = ""

// Since returns what a member's copy lacks, if it reflects the given index. It
// is the whole view when that index is too old. Only a whole view carries
// invites, so a copy that is to apply commands has to come from Snapshot.
func (s *State) Since(index uint64, member string) *api.View {
	s.mu.RLock()
	defer s.mu.RUnlock()
	visible := func(env *api.Env) bool {
		return env != nil && (member == Everyone || Roster{s.roster}.MayUse(member, env))
	}
	view := &api.View{Index: s.index}
	if index == 0 || index < s.wholeAt {
		view.Roster, view.Secrets = s.roster, s.secretsOf(member)
		for _, id := range slices.Sorted(maps.Keys(s.envs)) {
			if visible(s.envs[id]) {
				view.Envs = append(view.Envs, s.envs[id])
			}
		}
		if member == Everyone {
			view.Invites, view.RecentCommands = s.invites, slices.Clone(s.recent)
		}
		return view
	}
	sent := map[string]bool{}
	for _, c := range slices.Backward(s.changes) {
		id := c.env.GetId()
		switch {
		case c.index <= index:
			return view
		case sent[id]:
		case visible(s.envs[id]):
			view.Envs, sent[id] = append(view.Envs, s.envs[id]), true
		case visible(c.env):
			view.RemovedEnvs, sent[id] = append(view.RemovedEnvs, id), true
		}
	}
	return view
}

// Adopt brings the state up to a view from Since or Snapshot, and reports
// whether that was newer. The state never goes back.
func (s *State) Adopt(v *api.View) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if v.GetIndex() <= s.index {
		return false
	}
	if v.GetRoster() != nil {
		s.reset(v)
	}
	for _, id := range v.GetRemovedEnvs() {
		s.drop(v.GetIndex(), id)
	}
	for _, env := range v.GetEnvs() {
		s.put(v.GetIndex(), env)
	}
	s.advance(v.GetIndex())
	return true
}
