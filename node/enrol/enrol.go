// Package enrol is both sides of joining a mesh.
package enrol

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
	"github.com/meshd-project/meshd/mesh/p2p"
	"github.com/meshd-project/meshd/mesh/tailnet"
	"github.com/meshd-project/meshd/node/directory"
)

const (
	maxRequest = 8 << 10
	enrolTime  = 15 * time.Second
	// tries is how often each host is dialled: a tailnet takes a moment to tell its nodes of a new one.
	tries = 3
)

type service struct {
	api.UnimplementedEnrolmentServer
	dir     *directory.Directory
	tailnet *tailnet.Network
}

// NewServer returns a host's server for strangers. The network is nil off a tailnet.
func NewServer(dir *directory.Directory, network *tailnet.Network) *grpc.Server {
	server := grpc.NewServer(grpc.MaxRecvMsgSize(maxRequest), grpc.MaxConcurrentStreams(2), grpc.WaitForHandlers(true))
	api.RegisterEnrolmentServer(server, &service{dir: dir, tailnet: network})
	return server
}

func remote(ctx context.Context) p2p.Addr {
	from, _ := peer.FromContext(ctx)
	addr, _ := from.Addr.(p2p.Addr)
	return addr
}

func (s *service) Enrol(ctx context.Context, r *api.EnrolRequest) (*api.EnrolReply, error) {
	reply, err := s.enrol(ctx, r)
	return reply, fault.Wrap(err)
}

func (s *service) enrol(ctx context.Context, r *api.EnrolRequest) (*api.EnrolReply, error) {
	from := remote(ctx)
	if s.dir.Self() == nil {
		return nil, fault.New(fault.NodeOffline, "the host has left the mesh")
	}
	if err := state.CheckNode(r.GetNode()); err != nil {
		return nil, err
	}
	op := &api.Command_Enrol{Node: proto.CloneOf(r.GetNode())}
	op.Node.Id = from.ID
	if len(r.GetSecret()) > 0 {
		op.InviteHash = invite.Hash(r.GetSecret())
	}
	if s.tailnet != nil {
		person, err := s.tailnet.WhoIs(ctx, from.HostPort)
		if err != nil {
			return nil, err
		}
		op.Login, op.Tagged = person.Login, person.Tagged
	}
	if _, err := directory.Confirm(ctx, s.dir, func() (*api.Invite, error) { return s.dir.Admits(op, time.Now()) }); err != nil {
		return nil, err
	}
	if _, err := s.dir.Propose(ctx, &api.Command{Op: &api.Command_Enrol_{Enrol: op}}); err != nil {
		return nil, err
	}
	if !s.dir.Until(ctx, func() bool { return s.dir.Roster().Node(from.ID) != nil }) {
		return nil, ctx.Err()
	}
	view := s.dir.ViewFor(s.dir.Roster().Node(from.ID), 0)
	return &api.EnrolReply{Update: &api.Update{View: view, Quorum: s.dir.Quorum()}}, nil
}

// Standing says "not a member" only when this host knows at least as much as the node that asks.
func (s *service) Standing(ctx context.Context, at *api.LogIndex) (*emptypb.Empty, error) {
	if s.dir.Self() != nil && s.dir.Index() >= at.GetIndex() && !s.dir.Links.Known(remote(ctx).ID) {
		return nil, state.NotMember()
	}
	return &emptypb.Empty{}, nil
}

// Join redeems an invite with the first of its hosts that answers.
func Join(ctx context.Context, through *p2p.Host, token *api.InviteToken, self *api.Node) (*api.Update, error) {
	var err error
	for range tries {
		for _, host := range token.GetHosts() {
			var reply *api.EnrolReply
			reply, err = ask(ctx, through, host, &api.EnrolRequest{Secret: token.GetSecret(), Node: self})
			if ctx.Err() != nil || !fault.Is(err, fault.NodeOffline, fault.Disconnected, fault.Timeout, fault.NoQuorum) {
				return reply.GetUpdate(), fault.Wrap(err)
			}
		}
	}
	return nil, fault.From(err)
}

func ask(ctx context.Context, through *p2p.Host, host *api.Node, r *api.EnrolRequest) (*api.EnrolReply, error) {
	conn := api.NewConn(func(ctx context.Context) (net.Conn, error) {
		stream, err := through.Dial(ctx, host.GetId(), host.GetAddrs(), p2p.ProtocolEnrol)
		if err != nil {
			return nil, fault.New(fault.NodeOffline, "cannot reach host %s at %v", host.GetName(), host.GetAddrs()).
				Fix("check that meshd runs there, and that no firewall or tailnet rule blocks the port")
		}
		return stream, nil
	})
	// The host has set this connection up for a stranger.
	defer through.Disconnect(host.GetId())
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, enrolTime)
	defer cancel()
	return api.NewEnrolmentClient(conn).Enrol(ctx, r)
}
