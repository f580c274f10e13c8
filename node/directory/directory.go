// Package directory is a node's access to the mesh's state: a local copy to
// read, kept fresh by Raft on a host and by following one on a device, and
// writes that go straight to the leader.
package directory

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/replica"
	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/links"
)

const (
	// quorumTime is how long a write waits for a leader, and probeTime how long
	// it then takes to see who is missing. Together they are under three seconds.
	quorumTime = 2600 * time.Millisecond
	probeTime  = 250 * time.Millisecond
	// slowTime is how long it waits while there is a leader and every voter answers, as when a disk is busy.
	slowTime = 30 * time.Second
	// syncTime is how long a read waits for the leader's word before it settles for the local copy.
	syncTime = 700 * time.Millisecond
	// catchUpTime is how long a call waits for the local copy to show a write that is known to be committed.
	catchUpTime = time.Second
	retryPause  = 25 * time.Millisecond
)

// Directory is one node's.
type Directory struct {
	*state.State
	Dir   statedir.Dir
	Links *links.Links
	// Replica is nil on a device.
	Replica *replica.Replica
	// Unregistered lists this host's workspaces that the directory lacks.
	Unregistered func() []*api.Env

	// seen is the highest index that this node knows to be committed.
	seen atomic.Uint64
	// conditions are what While has been asked to watch.
	conditions sync.Map
	// proposed has when each node last sent this one a write.
	proposed sync.Map

	mu sync.Mutex
	// heard is the quorum as the followed host has it.
	heard *api.Quorum
	// failed is true from when a write runs out of time until a quorum is within reach.
	failed   bool
	selected *string
}

// Self is this node's record, or nil if it was removed.
func (d *Directory) Self() *api.Node {
	if d.Links.IsShut() {
		return nil
	}
	return d.Roster().Node(d.Links.Self)
}

// Quorum is who leads and who votes, as far as this node knows.
func (d *Directory) Quorum() *api.Quorum {
	d.mu.Lock()
	heard := d.heard
	d.mu.Unlock()
	if d.Replica != nil {
		// A host that has only just joined has yet to get the configuration.
		if q := d.Replica.Quorum(); len(q.GetVoters()) > 0 {
			return q
		}
	}
	return heard
}

// Hear notes what a host has said of the quorum.
func (d *Directory) Hear(q *api.Quorum) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.heard = q
}

// Saw notes that an index is committed, so that Fresh waits for it.
func (d *Directory) Saw(index uint64) {
	for old := d.seen.Load(); old < index && !d.seen.CompareAndSwap(old, index); {
		old = d.seen.Load()
	}
}

// Seen is the highest index that this node knows to be committed.
func (d *Directory) Seen() uint64 { return max(d.seen.Load(), d.Index()) }

// Stamp makes a call to a host wait until that has caught up with this node.
func (d *Directory) Stamp(ctx context.Context) context.Context {
	return api.HeaderIndex.SetNumber(ctx, d.Seen())
}

// CatchUp waits briefly for the local copy to reach an index, and reports whether it has.
func (d *Directory) CatchUp(ctx context.Context, index uint64) bool {
	if d.Index() >= index {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTime)
	defer cancel()
	return d.Reach(ctx, index)
}

// Fresh waits briefly for the local copy to show this node's own writes.
func (d *Directory) Fresh(ctx context.Context) bool {
	seen := d.seen.Load()
	fresh := d.CatchUp(ctx, seen)
	if !fresh && ctx.Err() == nil {
		// Cut off, then. Every further call would wait in vain too.
		d.seen.CompareAndSwap(seen, 0)
	}
	return fresh
}

// Tell waits briefly for this node and a host to have applied this node's writes, and reports whether the host answered.
func (d *Directory) Tell(ctx context.Context, host string) bool {
	d.Fresh(ctx)
	ctx, cancel := context.WithTimeout(d.Stamp(ctx), 2*catchUpTime)
	defer cancel()
	_, err := api.NewHostingClient(d.Links.To(host)).Inspect(ctx, &api.InspectRequest{})
	return err == nil
}

// Sync brings the local copy up to the leader's, and reports whether it could.
func (d *Directory) Sync(ctx context.Context) bool {
	leader := d.Quorum().GetLeader()
	if leader == "" || !d.Links.Online(leader) {
		return false
	}
	asking, cancel := context.WithTimeout(ctx, syncTime)
	defer cancel()
	at, err := api.NewPeerClient(d.Links.To(leader)).ReadIndex(asking, &emptypb.Empty{})
	d.Saw(at.GetIndex())
	return err == nil && d.Fresh(ctx) && d.Index() >= at.GetIndex()
}

// Propose commits a command as this node. After NO_QUORUM it may yet take effect.
func (d *Directory) Propose(ctx context.Context, cmd *api.Command) (*api.Committed, error) {
	cmd = &api.Command{Id: api.NewID("cmd"), Op: cmd.GetOp()}
	for began := time.Now(); ; {
		if committed, err := d.offer(ctx, cmd); !errors.Is(err, errSlow) || time.Since(began) > slowTime {
			return committed, err
		}
	}
}

var errSlow = fault.New(fault.NoQuorum, "every voter answers, but the leader has not committed the change").Fix("check the servers' disks and load, and try again")

func (d *Directory) offer(ctx context.Context, cmd *api.Command) (*api.Committed, error) {
	trying, cancel := context.WithTimeout(ctx, quorumTime)
	defer cancel()
	for {
		if d.Links.IsShut() {
			return nil, state.NotMember()
		}
		q := d.Quorum()
		if d.hopeless(q) {
			return nil, d.noQuorum()
		}
		if leader := q.GetLeader(); leader != "" {
			committed, err := d.send(trying, leader, cmd)
			if !fault.Is(err, fault.NotLeader, fault.NodeOffline, fault.Disconnected, fault.Timeout, fault.Cancelled) {
				d.Saw(committed.GetIndex())
				return committed, fault.Wrap(err)
			}
		}
		select {
		case <-time.After(retryPause):
		case <-trying.Done():
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
			d.mu.Lock()
			d.failed = true
			d.mu.Unlock()
			return nil, d.noQuorum()
		}
	}
}

// hopeless spares a write the wait for a leader when one has waited in vain, and the voters are still missing.
func (d *Directory) hopeless(q *api.Quorum) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failed = d.failed && !d.Links.Online(q.GetLeader()) && Tolerance(q, d.Links.Online) < 0
	return d.failed
}

// send gives up on a leader as soon as another is known.
func (d *Directory) send(ctx context.Context, leader string, cmd *api.Command) (*api.Committed, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(4*retryPause, func() {
		for now := leader; ctx.Err() == nil && (now == leader || now == ""); now = d.Quorum().GetLeader() {
			time.Sleep(retryPause)
		}
		cancel()
	}).Stop()
	if leader == d.Links.Self && d.Replica != nil {
		return d.commit(ctx, leader, cmd)
	}
	return api.NewPeerClient(d.Links.To(leader)).Propose(ctx, cmd)
}

// commit is the leader's side of Propose.
func (d *Directory) commit(ctx context.Context, from string, cmd *api.Command) (*api.Committed, error) {
	d.proposed.Store(from, time.Now())
	index, err := d.Replica.Propose(ctx, from, cmd)
	if err != nil {
		return nil, err
	}
	committed := &api.Committed{Index: index}
	roster := d.Roster()
	if env := d.Env(subject(cmd)); env != nil && roster.MayUse(roster.Node(from).GetMember(), env) {
		committed.Env = env
	}
	return committed, nil
}

// subject is the id of the workspace that a member's command is about, if any.
func subject(cmd *api.Command) string {
	return cmd.GetEditEnv().GetId() + cmd.GetDeleteEnv().GetId() + cmd.GetUndeleteEnv().GetId() +
		cmd.GetChangePreview().GetEnv() + cmd.GetSetEgress().GetEnv() + cmd.GetRecoverEnv().GetEnv() + cmd.GetGiveLease().GetEnv() + cmd.GetTransferEnv().GetEnv() +
		cmd.GetAcquire().GetEnv() + cmd.GetRenew().GetEnv() + cmd.GetRelease().GetEnv()
}

func (d *Directory) noQuorum() error {
	q := d.Quorum()
	missing := make([]string, len(q.GetVoters()))
	var probes sync.WaitGroup
	for i, id := range q.GetVoters() {
		probes.Go(func() {
			if id != d.Links.Self && !d.answers(id) {
				missing[i] = d.Roster().Node(id).GetName()
			}
		})
	}
	probes.Wait()
	missing = slices.DeleteFunc(missing, func(name string) bool { return name == "" })
	slices.Sort(missing)
	switch {
	case len(missing) > 0:
		return fault.New(fault.NoQuorum, "the mesh has no quorum: of its %d voters, %s cannot be reached", len(q.GetVoters()), strings.Join(missing, " and ")).
			Fix("bring them back or, if they are gone for good, run `meshd recover` on a host")
	case slices.Contains(q.GetVoters(), q.GetLeader()):
		return errSlow
	case q == nil:
		return fault.New(fault.NoQuorum, "no host of the mesh can be reached").Fix("check this machine's network, and that meshd runs on the servers")
	}
	return fault.New(fault.NoQuorum, "the mesh has no leader that answers").Fix("try again, and check the voters with `meshctl ping`")
}

// answers is stricter than being online: the connection to a host that is cut off takes some seconds to break.
func (d *Directory) answers(id string) bool {
	if !d.Links.Online(id) {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), probeTime)
	defer cancel()
	_, err := d.Links.Report(ctx, id)
	return err == nil
}

// Tolerance is how many more voters can be lost, given who is online. It is negative with no quorum.
func Tolerance(q *api.Quorum, online func(string) bool) int {
	present := 0
	for _, id := range q.GetVoters() {
		if online(id) {
			present++
		}
	}
	return present - (len(q.GetVoters())/2 + 1)
}

// WithoutLease is a workspace as its host stores it.
func WithoutLease(env *api.Env) *api.Env {
	env = proto.CloneOf(env)
	env.Lease = nil
	return env
}
