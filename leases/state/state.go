// Package state is the mesh's state machine: members, nodes, teams, the
// directory of workspaces and their leases. Applying a command is a pure
// function of the state and the command. It reads no clock and knows no Raft.
//
// Records are never changed in place, so callers may keep what they read, and
// must not change it either.
package state

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	// recentCommands is how many commands may come between a try and its retry.
	recentCommands = 4096
	// recentChanges is how far behind a follower may be and still get only the difference.
	recentChanges = 4096
)

// BurstPause is the least time between two looks at the state by what follows it in
// the background, so that a burst of changes costs that little more than one.
const BurstPause = 10 * time.Millisecond

// State is one node's copy of the directory.
type State struct {
	mu      sync.RWMutex
	index   uint64
	roster  *api.Roster
	invites []*api.Invite
	secrets []*api.Secret
	envs    map[string]*api.Env
	recent  []string
	// changed is closed, and replaced, when the index moves.
	changed chan struct{}

	// The rest is derived.
	isRecent map[string]bool
	named    map[envName]*api.Env
	leased   map[string]*api.Env
	onNode   map[string]int
	quota    map[envName]int
	// kept counts the workspaces whose files a node has, and placed those of one owner.
	kept   map[string]int
	placed map[envName]int
	// exposed has the workspace behind each tailnet port, and domains the one behind each domain.
	exposed map[uint32]*api.Env
	domains map[string]*api.Env
	// changes lists every workspace touched after the index wholeAt.
	changes []change
	wholeAt uint64
}

// envName is a name or a node within an owner, or a profile within a creator.
type envName struct{ owner, name string }

type change struct {
	index uint64
	// The record that was replaced, or the first one.
	env *api.Env
}

// New returns the state of an empty log.
func New() *State {
	s := &State{changed: make(chan struct{})}
	s.reset(&api.View{Roster: &api.Roster{}})
	return s
}

func (s *State) reset(v *api.View) {
	s.roster, s.invites, s.recent = v.GetRoster(), v.GetInvites(), slices.Clone(v.GetRecentCommands())
	s.envs, s.leased = map[string]*api.Env{}, map[string]*api.Env{}
	s.named, s.quota, s.onNode = map[envName]*api.Env{}, map[envName]int{}, map[string]int{}
	s.kept, s.isRecent = map[string]int{}, map[string]bool{}
	for _, id := range s.recent {
		s.isRecent[id] = true
	}
	s.placed, s.exposed, s.domains = map[envName]int{}, map[uint32]*api.Env{}, map[string]*api.Env{}
	s.secrets, s.changes, s.wholeAt = v.GetSecrets(), nil, v.GetIndex()
}

// remember notes the id of a command that has taken effect.
func (s *State) remember(id string) {
	if len(s.recent) >= recentCommands {
		delete(s.isRecent, s.recent[0])
		s.recent = s.recent[1:]
	}
	s.recent, s.isRecent[id] = append(s.recent, id), true
}

func (s *State) advance(index uint64) {
	s.index = index
	close(s.changed)
	s.changed = make(chan struct{})
}

// Index is the log index that the state reflects.
func (s *State) Index() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.index
}

// Generation changes whenever the roster or a secret does.
func (s *State) Generation() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.wholeAt
}

// Changed returns a channel that closes at the next change. Take it before
// reading what it is to guard.
func (s *State) Changed() <-chan struct{} {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.changed
}

// Until waits for the state to satisfy a condition, and reports whether it did.
func (s *State) Until(ctx context.Context, holds func() bool) bool {
	for {
		changed := s.Changed()
		if holds() {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// Reach waits for the state to reflect an index, and reports whether it does.
func (s *State) Reach(ctx context.Context, index uint64) bool {
	return s.Until(ctx, func() bool { return s.Index() >= index })
}

// put stores a workspace's record, as of a log index.
func (s *State) put(index uint64, env *api.Env) {
	if _, ok := s.envs[env.GetId()]; ok {
		s.drop(index, env.GetId())
	} else {
		s.note(index, env)
	}
	s.envs[env.GetId()] = env
	if env.GetLease() != nil {
		s.leased[env.GetId()] = env
	}
	if env.GetDeletedAt() == nil {
		s.named[envName{env.GetOwner(), env.GetName()}] = env
		s.count(env, 1)
	}
	for _, p := range env.GetPreviews() {
		if s.exposed[p.GetTailnetPort()] = env; p.GetDomain() != "" {
			s.domains[p.GetDomain()] = env
		}
	}
}

func (s *State) drop(index uint64, id string) {
	env, ok := s.envs[id]
	if !ok {
		return
	}
	s.note(index, env)
	delete(s.envs, id)
	delete(s.leased, id)
	for _, p := range env.GetPreviews() {
		unlist(s.exposed, p.GetTailnetPort(), env)
		unlist(s.domains, p.GetDomain(), env)
	}
	if env.GetDeletedAt() == nil {
		unlist(s.named, envName{env.GetOwner(), env.GetName()}, env)
		s.count(env, -1)
	}
}

// unlist leaves an entry that another workspace has by now: a view's changes come in no order.
func unlist[K comparable](index map[K]*api.Env, key K, env *api.Env) {
	if index[key] == env {
		delete(index, key)
	}
}

func (s *State) count(env *api.Env, by int) {
	for _, node := range env.Keepers() {
		s.placed[envName{env.GetOwner(), node}] += by
		s.kept[node] += by
	}
	s.onNode[env.GetNode()] += by
	s.quota[envName{env.GetCreator(), env.GetProfile()}] += by
}

func (s *State) note(index uint64, env *api.Env) {
	if len(s.changes) == 2*recentChanges {
		s.wholeAt = max(s.wholeAt, s.changes[recentChanges-1].index)
		s.changes = slices.Clone(s.changes[recentChanges:])
	}
	s.changes = append(s.changes, change{index, env})
}

func (s *State) setRoster(index uint64, r Roster) {
	// Who may see what can have changed, so followers start over.
	s.roster, s.wholeAt, s.changes = r.Roster, index, nil
}

func clone[M proto.Message](m M) M { return proto.CloneOf(m) }
