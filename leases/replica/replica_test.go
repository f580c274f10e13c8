package replica_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/replica"
	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/invite"
)

// cluster is replicas that reach each other over Unix sockets.
type cluster struct {
	t       *testing.T
	dir     string
	running sync.Map
}

type layer struct {
	net.Listener
	dir, id string
}

func (l layer) Addr() net.Addr { return &net.UnixAddr{Name: l.id} }

func (l layer) Dial(id raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	return net.DialTimeout("unix", filepath.Join(l.dir, string(id)+".sock"), timeout)
}

func newCluster(t *testing.T) (*cluster, *replica.Replica) {
	c := &cluster{t: t, dir: t.TempDir()}
	t.Cleanup(func() {
		c.running.Range(func(id, _ any) bool {
			c.stop(id.(string))
			return true
		})
	})
	first := c.start("one")
	profiles := state.DefaultProfiles()
	profiles[1].MaxEnvs = 20000
	c.propose(&api.Command{Op: &api.Command_Found_{Found: &api.Command_Found{
		MeshId: "mesh", Profiles: profiles, Node: &api.Node{Id: "one", Name: "one", Member: "alice", Role: api.Role_ROLE_SERVER},
	}}})
	c.propose(&api.Command{Op: &api.Command_CreateTeam{CreateTeam: &api.Team{Name: "core"}}})
	return c, first
}

func (c *cluster) start(id string) *replica.Replica {
	listener, err := net.Listen("unix", filepath.Join(c.dir, id+".sock"))
	require.NoError(c.t, err)
	r, err := replica.Open(replica.Options{
		Dir: filepath.Join(c.dir, id), ID: id, State: state.New(), Layer: layer{listener, c.dir, id}, Found: id == "one",
		Record: func(*api.AuditRecord) {}, Now: time.Now,
		Report: func(_ context.Context, id string) (*api.PeerReport, error) {
			if other, ok := c.running.Load(id); ok {
				return other.(*replica.Replica).Progress(), nil
			}
			return nil, net.ErrClosed
		},
	})
	require.NoError(c.t, err)
	c.running.Store(id, r)
	return r
}

func (c *cluster) stop(id string) {
	r, _ := c.running.LoadAndDelete(id)
	require.NoError(c.t, r.(*replica.Replica).Close())
}

func (c *cluster) propose(cmd *api.Command) {
	require.Eventually(c.t, func() (done bool) {
		c.running.Range(func(id, r any) bool {
			_, err := r.(*replica.Replica).Propose(c.t.Context(), id.(string), cmd)
			done = err == nil
			return !done
		})
		return done
	}, 20*time.Second, 10*time.Millisecond)
}

func (c *cluster) addServer(id string) *replica.Replica {
	hash := invite.Hash([]byte(id))
	c.propose(&api.Command{Op: &api.Command_AddInvite{AddInvite: &api.Invite{Hash: hash, Host: true, ExpiresAt: timestamppb.New(time.Now().Add(time.Hour))}}})
	c.propose(&api.Command{Op: &api.Command_Enrol_{Enrol: &api.Command_Enrol{InviteHash: hash, Node: &api.Node{Id: id, Name: id, Role: api.Role_ROLE_SERVER}}}})
	return c.start(id)
}

func register(n int) *api.Command {
	env := &api.Env{Id: fmt.Sprint("env_", n), Name: fmt.Sprint("api-", n), Owner: "core", Team: true, Creator: "alice", Profile: "standard"}
	return &api.Command{Op: &api.Command_RegisterEnv_{RegisterEnv: &api.Command_RegisterEnv{Env: env}}}
}

func TestTenThousandWorkspacesSurviveSnapshotAndRestore(t *testing.T) {
	c, one := newCluster(t)
	var writers errgroup.Group
	writers.SetLimit(64)
	for n := range 10000 {
		writers.Go(func() error {
			_, err := one.Propose(t.Context(), "one", register(n))
			return err
		})
	}
	require.NoError(t, writers.Wait())
	require.NoError(t, one.Snapshot())
	c.propose(register(10000))

	// The log is compacted, so the newcomer can only be sent the snapshot.
	two := c.addServer("two")
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	require.True(t, two.State.Reach(ctx, one.State.Index()))
	want := one.State.Snapshot()
	require.Len(t, want.GetEnvs(), 10001)
	snapshots, err := filepath.Glob(filepath.Join(c.dir, "two", "snapshots", "*"))
	require.NoError(t, err)
	assert.Len(t, snapshots, 1)

	c.stop("one")
	c.stop("two")
	began := time.Now()
	assert.True(t, proto.Equal(want, c.start("two").State.Snapshot()), "restored with no leader to hear from")
	t.Logf("restored %d KiB in %s", proto.Size(want)>>10, time.Since(began).Round(time.Millisecond))
	assert.True(t, proto.Equal(want, c.start("one").State.Snapshot()))
}

func TestAnElectionEndsNoLeaseEarly(t *testing.T) {
	c, one := newCluster(t)
	two := c.addServer("two")
	c.addServer("three")
	require.Eventually(t, func() bool { return len(one.Quorum().GetVoters()) == 3 }, 20*time.Second, 10*time.Millisecond)
	c.propose(register(0))
	const ttl = 2 * time.Second
	c.propose(&api.Command{Op: &api.Command_Acquire{Acquire: &api.Command_HoldChange{Env: "env_0", Hold: &api.Hold{Id: "a", Ttl: durationpb.New(ttl)}}}})
	require.Eventually(t, func() bool { return len(two.State.Leased()) == 1 }, 20*time.Second, time.Millisecond)

	// For longer than the lease lasts, nobody could have taken a renewal.
	c.stop("three")
	c.stop("one")
	time.Sleep(ttl + time.Second)
	back := time.Now()
	c.start("one")
	require.Eventually(t, func() bool { return len(two.State.Leased()) == 0 }, 30*time.Second, 10*time.Millisecond)
	assert.Greater(t, time.Since(back), ttl)
}

func TestAHostWithNoVoteConfirmsNoLeader(t *testing.T) {
	c, one := newCluster(t)
	c.addServer("two")
	c.addServer("three")
	require.Eventually(t, func() bool { return len(one.Quorum().GetVoters()) == 3 }, 20*time.Second, 10*time.Millisecond)
	four := c.addServer("four")
	require.Eventually(t, func() bool { return four.State.Index() > 0 }, 20*time.Second, 10*time.Millisecond)
	_, err := one.ReadIndex(t.Context())
	require.NoError(t, err)
	c.stop("two")
	c.stop("three")
	_, err = one.ReadIndex(t.Context())
	assert.Error(t, err)
}

func TestNothingCommitsBeforeTheLeaderHasItOnDisk(t *testing.T) {
	for _, voters := range [][]string{{"one"}, {"one", "two", "three"}} {
		c, one := newCluster(t)
		all := []*replica.Replica{one}
		for _, id := range voters[1:] {
			all = append(all, c.addServer(id))
		}
		require.Eventually(t, func() bool { return len(one.Quorum().GetVoters()) == len(voters) }, 20*time.Second, 10*time.Millisecond)
		c.propose(register(0))
		next, stalled := one.Progress().GetLastIndex()+1, make(chan struct{})
		resume := sync.OnceFunc(func() { close(stalled) })
		t.Cleanup(resume)
		one.Intercept(func() error {
			<-stalled
			return nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		_, err := one.Propose(ctx, "one", register(1))
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		for _, r := range all[1:] {
			require.Eventually(t, func() bool { return r.Progress().GetLastIndex() >= next }, 20*time.Second, time.Millisecond, "it is sent meanwhile")
		}
		for _, r := range all {
			assert.Nil(t, r.State.Env("env_1"))
		}
		resume()
		for _, r := range all {
			require.Eventually(t, func() bool { return r.State.Env("env_1") != nil }, 20*time.Second, time.Millisecond)
		}
	}
}

func TestALeaderWhoseJournalFailsKeepsTheEntryElsewhere(t *testing.T) {
	c, one := newCluster(t)
	c.addServer("two")
	c.addServer("three")
	require.Eventually(t, func() bool { return len(one.Quorum().GetVoters()) == 3 }, 20*time.Second, 10*time.Millisecond)
	one.Intercept(func() error { return syscall.EIO })
	_, err := one.Propose(t.Context(), "one", register(0))
	require.NoError(t, err)
	for _, id := range []string{"two", "three", "one"} {
		c.stop(id)
	}
	assert.NotNil(t, c.start("one").State.Env("env_0"))
}
