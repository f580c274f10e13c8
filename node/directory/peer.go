package directory

import (
	"context"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/node/caller"
)

// PeerService implements api.PeerServer on a host.
type PeerService struct {
	api.UnimplementedPeerServer
	Directory *Directory
	// Now is the wall clock.
	Now func() time.Time
}

// Propose implements api.PeerServer.
func (s PeerService) Propose(ctx context.Context, cmd *api.Command) (*api.Committed, error) {
	return s.Directory.commit(ctx, caller.From(ctx).ID, cmd)
}

// ReadIndex implements api.PeerServer.
func (s PeerService) ReadIndex(ctx context.Context, _ *emptypb.Empty) (*api.LogIndex, error) {
	index, err := s.Directory.Replica.ReadIndex(ctx)
	return &api.LogIndex{Index: index}, err
}

// Report implements api.PeerServer.
func (s PeerService) Report(ctx context.Context, w *api.Whereabouts) (*api.PeerReport, error) {
	links := s.Directory.Links
	links.Hear(&api.Whereabouts{Id: caller.From(ctx).ID, Addrs: w.GetAddrs()})
	report := s.Directory.Replica.Progress()
	report.Connected, report.Hosts, report.Quorum = links.Host.Connected(), links.Whereabouts(), s.Directory.Quorum()
	report.Now = timestamppb.New(s.Now())
	return report, nil
}

// Follow implements api.PeerServer.
func (s PeerService) Follow(from *api.LogIndex, stream grpc.ServerStreamingServer[api.Update]) error {
	d, ctx := s.Directory, stream.Context()
	follower, index := caller.From(ctx).Node, from.GetIndex()
	for {
		changed, elected := d.Changed(), d.Replica.QuorumChanged()
		update := &api.Update{Quorum: d.Quorum()}
		if d.Index() > index {
			update.View = d.ViewFor(follower, index)
			index = update.GetView().GetIndex()
		}
		if err := stream.Send(update); err != nil {
			return err
		}
		// A node that is writing waits to read each write.
		if at, ok := d.proposed.Load(follower.GetId()); update.View != nil && (!ok || time.Since(at.(time.Time)) > pulse) {
			time.Sleep(state.BurstPause)
		}
		select {
		case <-changed:
		case <-elected:
		case <-beat.Next(pulse):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// ViewFor returns what a node lacks whose copy reflects an index.
func (d *Directory) ViewFor(node *api.Node, index uint64) *api.View {
	if node.IsHost() {
		return d.Snapshot()
	}
	return d.Since(index, node.GetMember())
}

// HandOver waits until this node, which has been removed, no longer votes.
func (d *Directory) HandOver(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for d.Replica != nil && !d.Links.IsShut() && slices.Contains(d.Replica.Quorum().GetVoters(), d.Links.Self) {
		select {
		case <-time.After(4 * retryPause):
		case <-ctx.Done():
			return fault.New(fault.NoQuorum, "this node is removed, but no other server has taken its vote yet").
				Fix("bring another server online, and keep this one running until `meshctl status` there shows a leader")
		}
	}
	return nil
}

// Relay implements api.PeerServer.
func (s PeerService) Relay(stream grpc.BidiStreamingServer[api.Packet, api.Packet]) error {
	ctx := stream.Context()
	return tunnel.Serve(ctx, stream, func(id string) (net.Conn, error) {
		if to := s.Directory.Roster().Node(id); to == nil || to.GetMember() != caller.From(ctx).Member() {
			return nil, fault.New(fault.NotAllowed, "a host relays only between one member's machines")
		}
		return s.Directory.Links.Relay(ctx, id)
	})
}
