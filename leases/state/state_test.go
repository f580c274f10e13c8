package state_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
)

// mesh is a state and its log. Each member has one node, with the member's name as its id.
type mesh struct {
	*state.State
	t   *testing.T
	now time.Time
	log []*api.Command
}

func (m *mesh) do(caller string, cmd *api.Command) error {
	cmd.Caller, cmd.Time = caller, timestamppb.New(m.now)
	m.log = append(m.log, cmd)
	_, err := m.Apply(uint64(len(m.log)), cmd)
	return err
}

func (m *mesh) enrol(member, login string) error {
	return m.admit(&api.Node{Id: member, Name: member, Role: api.Role_ROLE_DEVICE}, member, login)
}

func (m *mesh) admit(node *api.Node, member, login string) error {
	hash := invite.Hash(fmt.Append(nil, len(m.log)))
	err := m.do("alice", &api.Command{Op: &api.Command_AddInvite{AddInvite: &api.Invite{
		Hash: hash, Member: member, Team: "core", Host: node.IsHost(), ExpiresAt: timestamppb.New(m.now.Add(time.Hour)),
	}}})
	if err != nil {
		return err
	}
	return m.do("alice", &api.Command{Op: &api.Command_Enrol_{Enrol: &api.Command_Enrol{InviteHash: hash, Node: node, Login: login}}})
}

func register(id, name, owner string) *api.Command {
	env := &api.Env{Id: id, Name: name, Owner: owner, Team: owner == "core", Creator: "alice", Profile: "standard"}
	return &api.Command{Op: &api.Command_RegisterEnv_{RegisterEnv: &api.Command_RegisterEnv{Env: env}}}
}

func hold(env, id string) *api.Command_HoldChange {
	return &api.Command_HoldChange{Env: env, Hold: &api.Hold{Id: id, Ttl: durationpb.New(time.Minute)}}
}

func newMesh(t *testing.T) *mesh {
	m := &mesh{State: state.New(), t: t, now: time.Unix(1e9, 0)}
	require.NoError(t, m.do("alice", &api.Command{Op: &api.Command_Found_{Found: &api.Command_Found{
		MeshId: "mesh", Profiles: state.DefaultProfiles(), Login: "alice@example.test",
		Node: &api.Node{Id: "alice", Name: "alice", Member: "alice", Role: api.Role_ROLE_SERVER},
	}}}))
	require.NoError(t, m.do("alice", &api.Command{Op: &api.Command_CreateTeam{CreateTeam: &api.Team{Name: "core"}}}))
	require.NoError(t, m.enrol("bob", ""))
	require.NoError(t, m.do("alice", register("env_0", "api", "core")))
	return m
}

func (m *mesh) randomStep(r *rand.Rand) error {
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	people := []string{"alice", "bob", "carol", "dave"}
	caller, other, env, name := pick(people...), pick(people...), fmt.Sprint("env_", r.IntN(5)), pick("api", "web", "db")
	change := hold(env, pick("a", "b"))
	m.now = m.now.Add(time.Duration(r.IntN(7200)-1800) * time.Second)
	switch r.IntN(16) {
	case 0:
		return m.enrol(other, "")
	case 1:
		return m.do(caller, &api.Command{Op: &api.Command_RemoveMember{RemoveMember: &api.Removal{Name: other, Force: r.IntN(2) == 0}}})
	case 2:
		return m.do(caller, &api.Command{Op: &api.Command_ChangeTeam{ChangeTeam: &api.TeamChange{Team: "core", Member: other, Action: api.TeamChange_Action(r.IntN(4))}}})
	case 3, 4:
		return m.do("alice", register(env, name, pick("core", "core", other)))
	case 5:
		return m.do(caller, &api.Command{Op: &api.Command_EditEnv_{EditEnv: &api.Command_EditEnv{Id: env, Name: &name}}})
	case 6:
		return m.do(caller, &api.Command{Op: &api.Command_DeleteEnv_{DeleteEnv: &api.Command_DeleteEnv{Id: env, Purge: r.IntN(4) == 0}}})
	case 7:
		return m.do(caller, &api.Command{Op: &api.Command_UndeleteEnv{UndeleteEnv: &api.Command_EnvId{Id: env}}})
	case 8:
		return m.do(caller, &api.Command{Op: &api.Command_ForgetEnv_{ForgetEnv: &api.Command_ForgetEnv{Id: env, Gone: r.IntN(2) == 0}}})
	case 9:
		return m.do(caller, &api.Command{Op: &api.Command_Renew{Renew: change}})
	case 10, 11:
		return m.do(caller, &api.Command{Op: &api.Command_Release{Release: change}})
	}
	change.Wait, change.Force = r.IntN(2) == 0, r.IntN(8) == 0
	return m.do(caller, &api.Command{Op: &api.Command_Acquire{Acquire: change}})
}

func TestRandomLogsKeepEveryInvariant(t *testing.T) {
	grants := 0
	for seed := range uint64(50) {
		m, r := newMesh(t), rand.New(rand.NewPCG(seed, 0))
		device, restored, seen := state.New(), state.New(), map[string]*api.Lease{}
		for step := range 600 {
			before := proto.CloneOf(m.Snapshot())
			kept := m.Snapshot()
			err := m.randomStep(r)
			require.True(t, proto.Equal(before, kept), "seed %d step %d: a record was changed in place", seed, step)
			if before.Index++; err != nil && before.GetIndex() == m.Index() {
				require.True(t, proto.Equal(before, m.Snapshot()), "seed %d step %d: a refusal left a trace: %v", seed, step, err)
			}
			for _, env := range m.Leased() {
				lease, last := env.GetLease(), seen[env.GetId()]
				require.True(t, lease.GetToken() > last.GetToken() || lease.GetToken() == last.GetToken() && lease.GetHolder() == last.GetHolder())
				require.True(t, m.Roster().MayUse(lease.GetHolder(), env) && len(lease.GetHolds()) > 0 && env.GetDeletedAt() == nil)
				if seen[env.GetId()] = lease; lease.GetToken() > last.GetToken() {
					grants++
				}
			}
			if r.IntN(5) == 0 {
				device.Adopt(m.Since(device.Index(), "bob"))
				require.True(t, proto.Equal(m.Since(0, "bob"), device.Since(0, "bob")), "seed %d step %d: the device's copy differs", seed, step)
				for _, name := range []string{"api", "web", "db"} {
					want, _ := m.Resolve("bob", name)
					got, _ := device.Resolve("bob", name)
					require.Equal(t, want.GetId(), got.GetId())
				}
			}
			if step == 300 {
				restored.Adopt(m.Snapshot())
			}
		}
		// One replica starts from nothing and one from a snapshot, and each is given the whole log.
		for _, replica := range []*state.State{state.New(), restored} {
			for i, cmd := range m.log {
				_, _ = replica.Apply(uint64(i+1), cmd)
			}
			require.True(t, proto.Equal(m.Snapshot(), replica.Snapshot()), "seed %d", seed)
		}
	}
	assert.Greater(t, grants, 300)
}

func TestExpiryEndsOnlyTheRevisionThatWasJudged(t *testing.T) {
	m := newMesh(t)
	require.NoError(t, m.do("bob", &api.Command{Op: &api.Command_Acquire{Acquire: hold("env_0", "a")}}))
	expire := func(caller string, h *api.Hold) error {
		return m.do(caller, &api.Command{Op: &api.Command_Expire{Expire: &api.Command_HoldChange{Env: "env_0", Hold: h}}})
	}
	stale := m.Env("env_0").GetLease().GetHolds()[0]
	require.NoError(t, m.do("bob", &api.Command{Op: &api.Command_Renew{Renew: hold("env_0", "a")}}))
	require.NoError(t, expire("alice", stale))
	current := m.Env("env_0").GetLease().GetHolds()[0]
	assert.True(t, fault.Is(expire("bob", current), fault.NotAllowed), "a device cannot expire anything")
	require.NoError(t, expire("alice", current))
	assert.Nil(t, m.Env("env_0").GetLease())
}

func TestARetriedCommandIsAppliedOnce(t *testing.T) {
	m := newMesh(t)
	acquire := func() *api.Command {
		return &api.Command{Id: "once", Op: &api.Command_Acquire{Acquire: hold("env_0", "a")}}
	}
	require.NoError(t, m.do("bob", acquire()))
	require.NoError(t, m.do("bob", &api.Command{Op: &api.Command_Release{Release: hold("env_0", "a")}}))
	require.NoError(t, m.do("bob", acquire()))
	assert.Nil(t, m.Env("env_0").GetLease())
}

func TestADeletedWorkspaceIsKeptForADay(t *testing.T) {
	m := newMesh(t)
	require.NoError(t, m.do("bob", &api.Command{Op: &api.Command_DeleteEnv_{DeleteEnv: &api.Command_DeleteEnv{Id: "env_0"}}}))
	purge := func() error {
		return m.do("alice", &api.Command{Op: &api.Command_ForgetEnv_{ForgetEnv: &api.Command_ForgetEnv{Id: "env_0"}}})
	}
	m.now = m.now.Add(24*time.Hour - time.Second)
	require.Error(t, purge())
	m.now = m.now.Add(time.Second)
	require.NoError(t, purge())
	assert.True(t, m.Env("env_0").GetPurge())
	assert.Error(t, m.do("bob", &api.Command{Op: &api.Command_UndeleteEnv{UndeleteEnv: &api.Command_EnvId{Id: "env_0"}}}))
}

func TestALoginThatTwoMembersShareAdmitsNobody(t *testing.T) {
	m := newMesh(t)
	byLogin := &api.Command_Enrol{Login: "Alice@example.test", Node: &api.Node{Id: "new"}}
	admitted, err := m.Admits(byLogin, m.now)
	require.NoError(t, err)
	assert.Equal(t, "alice", admitted.GetMember())
	require.NoError(t, m.enrol("carol", "alice@example.test"))
	require.NoError(t, m.enrol("dave", "alice@example.test"))
	_, err = m.Admits(byLogin, m.now)
	assert.True(t, fault.Is(err, fault.InviteInvalid))
}

func TestARemovalRevokesTheInvitesThatWouldUndoIt(t *testing.T) {
	for name, removal := range map[string]*api.Command{
		"from a team": {Op: &api.Command_ChangeTeam{ChangeTeam: &api.TeamChange{Team: "core", Member: "bob", Action: api.TeamChange_ACTION_REMOVE}}},
		"of a node":   {Op: &api.Command_RemoveNode{RemoveNode: &api.Removal{Name: "bob"}}},
	} {
		m, again := newMesh(t), &api.Command_Enrol{InviteHash: invite.Hash([]byte("kept")), Node: &api.Node{Id: "new"}}
		require.NoError(t, m.do("bob", &api.Command{Op: &api.Command_AddInvite{AddInvite: &api.Invite{
			Hash: again.GetInviteHash(), Team: "core", ExpiresAt: timestamppb.New(m.now.Add(time.Hour)),
		}}}))
		_, err := m.Admits(again, m.now)
		require.NoError(t, err)
		require.NoError(t, m.do("alice", removal))
		_, err = m.Admits(again, m.now)
		assert.True(t, fault.Is(err, fault.InviteInvalid), name)
	}
}

func TestAReplicaStaysWhereItIsWhenAServerJoins(t *testing.T) {
	m := newMesh(t)
	require.NoError(t, m.admit(&api.Node{Id: "desk", Name: "desk", Role: api.Role_ROLE_HOST}, "alice", ""))
	require.NoError(t, m.admit(&api.Node{Id: "rack", Name: "rack", Role: api.Role_ROLE_SERVER}, "alice", ""))
	assert.Equal(t, []string{"desk"}, m.Env("env_0").GetReplicaNodes())
}
