// Package replica runs Raft for one host: the log, its snapshots, the choice
// of voters and the expiry of leases. It knows nothing of how bytes reach a
// peer. A Raft server's id and address are both the node's id.
package replica

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// electionTimeout rides out 600 ms of jitter, and still elects within the
	// time that a write waits for a leader.
	electionTimeout = 750 * time.Millisecond
	rpcTimeout      = 5 * time.Second
	maxCommand      = 64 << 10
)

// Options are a replica's dependencies.
type Options struct {
	Dir   string
	ID    string
	State *state.State
	Layer raft.StreamLayer
	// Found makes this host the only voter of a new log, if it has none.
	Found bool
	// Report asks another host how far its log has come.
	Report func(ctx context.Context, id string) (*api.PeerReport, error)
	// Record receives what each applied command changed.
	Record func(*api.AuditRecord)
	// Now is the wall clock that commands carry.
	Now func() time.Time
	// Outdated is called when the log has an entry that this version cannot apply. Nothing is applied after it.
	Outdated func(error)
}

// Replica is one host's Raft.
type Replica struct {
	Options
	store     *store
	transport *leaderTransport
	raft      *raft.Raft
	// started is raft, for what that may call while it is being made.
	started atomic.Pointer[raft.Raft]
	// leading is true once this host leads and has applied all earlier terms.
	leading atomic.Bool
	stop    context.CancelFunc
	done    sync.WaitGroup

	mu      sync.Mutex
	changed chan struct{}
}

// Open brings the state up to date from disk and starts Raft.
func Open(o Options) (_ *Replica, err error) {
	r := &Replica{Options: o, changed: make(chan struct{})}
	if r.store, err = openStore(o.Dir, o.State, o.Record); err != nil {
		return nil, err
	}
	r.store.fsm.outdated = o.Outdated
	lost := make(chan string, 1)
	layer := watchedLayer{o.Layer, func(id string) {
		if self := r.started.Load(); self != nil && leaderOf(self) == id {
			select {
			case lost <- id:
			default:
			}
		}
	}}
	r.transport = &leaderTransport{log: r.store.log, followers: map[raft.ServerID]*follower{}}
	r.transport.NetworkTransport = raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: layer, MaxPool: 3, Timeout: rpcTimeout, Logger: logger(), MsgpackUseNewTimeFormat: true,
		// No pipelining: when a follower refuses an entry with more in flight, Raft's
		// sender can block for good, which stalls that follower and any shutdown.
		MaxRPCsInFlight: 1,
	})
	leadership := make(chan bool, 16)
	if r.raft, err = r.startRaft(leadership); err != nil {
		return nil, errors.Join(err, r.transport.Close(), r.store.close())
	}
	ctx, stop := context.WithCancel(context.Background())
	r.stop = stop
	r.raft.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		switch o.Data.(type) {
		case raft.LeaderObservation, raft.PeerObservation:
			r.notify()
		}
		return false
	}))
	r.done.Go(func() { r.followLeadership(ctx, leadership) })
	r.done.Go(func() { r.keepMarkSynced(ctx) })
	r.done.Go(func() { r.hastenElections(ctx, lost) })
	return r, nil
}

func (r *Replica) startRaft(leadership chan<- bool) (*raft.Raft, error) {
	c := raft.DefaultConfig()
	c.LocalID, c.Logger, c.NotifyCh = raft.ServerID(r.ID), logger(), leadership
	c.HeartbeatTimeout, c.ElectionTimeout, c.LeaderLeaseTimeout = electionTimeout, electionTimeout, electionTimeout
	// Followers hear of a commit at once from the transport, so this can be long and an idle mesh quiet.
	c.CommitTimeout = 500 * time.Millisecond
	c.NoSnapshotRestoreOnStart, c.ShutdownOnRemove, c.BatchApplyCh = true, false, true
	c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 20*time.Second, 8192, 4096
	st := r.store
	if r.Found {
		err := raft.BootstrapCluster(c, st.log, st.bolt, st.snapshots, r.transport, soleVoter(r.ID))
		if err != nil && !errors.Is(err, raft.ErrCantBootstrap) {
			return nil, err
		}
	}
	r.transport.committed = func(term uint64, id raft.ServerID) (uint64, bool) {
		self := r.started.Load()
		if self == nil {
			return 0, false
		}
		return self.CommitIndex(), self.State() == raft.Leader && self.CurrentTerm() == term && r.State.Roster().Node(string(id)) != nil
	}
	r.transport.votes = func(id raft.ServerID) bool {
		self := r.started.Load()
		return self == nil || slices.Contains(voters(self.GetConfiguration().Configuration().Servers), string(id))
	}
	st.log.overlaps = func() bool {
		self := r.started.Load()
		return self != nil && self.State() == raft.Leader && len(voters(self.GetConfiguration().Configuration().Servers)) > 1
	}
	// A barrier is written before Raft goes on, so if the disk still fails another voter takes over.
	st.log.stumbled = func() { r.started.Load().Barrier(rpcTimeout) }
	self, err := raft.NewRaft(c, st.fsm, st.log, st.bolt, st.snapshots, r.transport)
	r.started.Store(self)
	return self, err
}

func soleVoter(id string) raft.Configuration {
	return raft.Configuration{Servers: []raft.Server{{Suffrage: raft.Voter, ID: raft.ServerID(id), Address: raft.ServerAddress(id)}}}
}

// Close stops Raft, first handing the lead to another voter if there is one.
func (r *Replica) Close() error {
	if r.leading.Load() && len(r.Quorum().GetVoters()) > 1 {
		_ = r.raft.LeadershipTransfer().Error()
	}
	r.stop()
	stopped := r.raft.Shutdown()
	// Calls to hosts that do not answer would hold up the shutdown.
	r.transport.CloseStreams()
	err := errors.Join(r.transport.Close(), stopped.Error())
	r.done.Wait()
	return errors.Join(err, r.store.close())
}

var errNotLeader = fault.New(fault.NotLeader, "this host is not the leader")

// Propose commits a command from the given node, and returns its index and
// its outcome. After NOT_LEADER the command may yet commit; its id makes
// sending it again safe.
func (r *Replica) Propose(ctx context.Context, caller string, cmd *api.Command) (uint64, error) {
	if !r.leading.Load() {
		return 0, errNotLeader
	}
	data, err := proto.Marshal(&api.Command{Id: cmd.GetId(), Op: cmd.GetOp(), Caller: caller, Time: timestamppb.New(r.Now())})
	if err != nil {
		return 0, fault.New(fault.Invalid, "%v", err)
	}
	if len(data) > maxCommand {
		return 0, fault.New(fault.TooLarge, "the change is over the limit of %d KiB", maxCommand>>10)
	}
	if _, known := parse(data); !known || len(cmd.ProtoReflect().GetUnknown()) > 0 {
		return 0, fault.New(fault.Unsupported, "the leader, %s, has version %s, which is too old for this change", r.State.Roster().Node(r.ID).GetName(), api.Version).
			Fix("upgrade meshd on the hosts")
	}
	future := r.raft.Apply(data, rpcTimeout)
	if err := await(ctx, future); err != nil {
		return 0, err
	}
	// A host waits for a grant when a call needs it. Other changes, such as a removal, have to count there at once.
	lease := cmp.Or(cmd.GetAcquire(), cmd.GetRenew(), cmd.GetRelease()) != nil
	r.transport.announce(func(id string) bool { return !lease || id == caller })
	refusal, _ := future.Response().(error)
	return future.Index(), refusal
}

// ReadIndex returns an index that reflects every write acknowledged before the call.
func (r *Replica) ReadIndex(ctx context.Context) (uint64, error) {
	if !r.leading.Load() {
		return 0, errNotLeader
	}
	// Raft's check counts hosts with no vote too, which may be cut off along with a former leader. So it serves to send the heartbeats.
	index, began, voters := r.State.Index(), time.Now(), r.Quorum().GetVoters()
	for pause := 100 * time.Microsecond; ; pause *= 2 {
		if err := await(ctx, r.raft.VerifyLeader()); err != nil || 1+r.transport.obeyedSince(began, voters) > len(voters)/2 {
			return index, err
		}
		time.Sleep(min(pause, resendPause))
	}
}

func await(ctx context.Context, future raft.Future) error {
	done := make(chan error, 1)
	go func() { done <- future.Error() }()
	select {
	case err := <-done:
		if err != nil {
			return fault.New(fault.NotLeader, "%v", err)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Durable returns once a restart, even after a power cut, would reach an index that has been applied.
func (r *Replica) Durable(index uint64) error { return r.store.fsm.sync(index) }

// keepMarkSynced follows each change with a sync, off the path of the commit.
func (r *Replica) keepMarkSynced(ctx context.Context) {
	const pause = 50 * time.Millisecond
	for {
		changed := r.State.Changed()
		_ = r.Durable(r.State.Index())
		select {
		case <-changed:
			time.Sleep(pause)
		case <-ctx.Done():
			return
		}
	}
}

// Quorum is who leads and who votes, as far as this host knows.
func (r *Replica) Quorum() *api.Quorum {
	return &api.Quorum{Leader: leaderOf(r.raft), Voters: voters(r.servers())}
}

func leaderOf(r *raft.Raft) string {
	_, id := r.LeaderWithID()
	return string(id)
}

// Has reports whether a node is in Raft's configuration. A removed voter is, until it has handed over.
func (r *Replica) Has(id string) bool {
	return slices.ContainsFunc(r.servers(), func(s raft.Server) bool { return string(s.ID) == id })
}

func (r *Replica) servers() []raft.Server { return r.raft.GetConfiguration().Configuration().Servers }

// QuorumChanged returns a channel that closes when the leader next changes.
func (r *Replica) QuorumChanged() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

func (r *Replica) notify() {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.changed)
	r.changed = make(chan struct{})
}

// Progress is how far this host's log has come.
func (r *Replica) Progress() *api.PeerReport {
	term, _ := strconv.ParseUint(r.raft.Stats()["last_log_term"], 10, 64)
	return &api.PeerReport{LastTerm: term, LastIndex: r.raft.LastIndex()}
}

// Snapshot writes a snapshot now.
func (r *Replica) Snapshot() error { return r.raft.Snapshot().Error() }
