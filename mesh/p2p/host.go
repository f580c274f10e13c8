// Package p2p connects nodes with libp2p: encrypted streams between keys, over
// any Network. It has no discovery, relay or DHT; addresses come from the caller.
package p2p

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/peerstore"
	"github.com/libp2p/go-libp2p/core/sec"
	"github.com/libp2p/go-libp2p/p2p/host/eventbus"
	"github.com/libp2p/go-libp2p/p2p/host/peerstore/pstoremem"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"
	"github.com/libp2p/go-libp2p/p2p/net/upgrader"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
	"github.com/multiformats/go-multistream"

	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/identity"
)

// Protocol names what a stream carries.
type Protocol string

// The mesh's protocols.
const (
	// ProtocolEnrol is the only one that a stranger may open.
	ProtocolEnrol Protocol = "/meshd/enrol/1"
	ProtocolAPI   Protocol = "/meshd/api/1"
	ProtocolRaft  Protocol = "/meshd/raft/1"
	// ProtocolRelay is how a host passes a device another node's connection.
	ProtocolRelay Protocol = "/meshd/relay/1"
)

const dialTimeout = 5 * time.Second

// Host is one node's end of the mesh.
//
// libp2p keeps one connection per peer, and a transfer that fills it would
// delay Raft's heartbeats into an election. So a Host is two swarms with one
// key and one port, and a connection's first byte says which it is for.
type Host struct {
	id       string
	key      crypto.PrivKey
	peers    peerstore.Peerstore
	main     *lane
	raft     *lane
	listener net.Listener
	unproved unproved
	// isMember is what Guard was given.
	isMember atomic.Pointer[func(id string) bool]
}

type lane struct {
	*swarm.Swarm
	mux   *multistream.MultistreamMuxer[Protocol]
	inbox *tunnel.Inbox
}

// New returns a host that can dial.
func New(id *identity.Identity, over Network) (*Host, error) {
	peers, err := pstoremem.NewPeerstore()
	if err != nil {
		return nil, err
	}
	h := &Host{id: id.ID, key: id.Key, peers: peers}
	if h.main, err = h.newLane(id, over, tagMain); err != nil {
		return nil, errors.Join(err, peers.Close())
	}
	if h.raft, err = h.newLane(id, over, tagRaft); err != nil {
		return nil, errors.Join(err, h.main.Close(), peers.Close())
	}
	return h, nil
}

func (h *Host) newLane(id *identity.Identity, over Network, tag byte) (*lane, error) {
	self, err := peer.Decode(id.ID)
	if err != nil {
		return nil, err
	}
	muxers := []upgrader.StreamMuxer{{ID: yamux.ID, Muxer: muxer{h}}}
	security, err := libp2ptls.New(libp2ptls.ID, id.Key, muxers)
	if err != nil {
		return nil, err
	}
	// libp2p's resource manager limits connections by subnet, which a tailnet
	// or a rack soon exceeds. Strangers are limited by key instead; see Guard.
	up, err := upgrader.New([]sec.SecureTransport{batching{security}}, muxers, nil, &network.NullResourceManager{}, nil)
	if err != nil {
		return nil, err
	}
	s, err := swarm.NewSwarm(self, h.peers, eventbus.NewBus(),
		swarm.WithDialTimeout(dialTimeout), swarm.WithDialRanker(swarm.NoDelayDialRanker),
		swarm.WithUDPBlackHoleSuccessCounter(nil), swarm.WithIPv6BlackHoleSuccessCounter(nil))
	if err != nil {
		return nil, err
	}
	l := &lane{Swarm: s, mux: multistream.NewMultistreamMuxer[Protocol](), inbox: tunnel.NewInbox(Addr{ID: id.ID})}
	s.SetStreamHandler(func(stream network.Stream) {
		_ = stream.SetDeadline(time.Now().Add(dialTimeout))
		if l.mux.Handle(stream) != nil {
			_ = stream.Reset()
		}
	})
	err = s.AddTransport(&netTransport{network: over, upgrader: up, tag: tag, inbox: l.inbox})
	if err == nil {
		// The address is only a label. With the real one, libp2p would refuse
		// to dial a peer that has the same address on another network.
		err = s.Listen(multiaddrs([]string{"0.0.0.0:0"})...)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return l, nil
}

func (h *Host) lane(p Protocol) *lane {
	if p == ProtocolRaft {
		return h.raft
	}
	return h.main
}

// Connect makes sure of the connection that carries a protocol, by any of the
// node's addresses. Either end can then open streams on it, so a host behind
// NAT can be called. An earlier failure never delays the attempt.
func (h *Host) Connect(ctx context.Context, id string, addrs []string, p Protocol) (network.Conn, error) {
	remote, err := peer.Decode(id)
	if err != nil {
		return nil, err
	}
	h.peers.AddAddrs(remote, multiaddrs(addrs), 2*dialTimeout)
	h.lane(p).Backoff().Clear(remote)
	return h.lane(p).DialPeer(ctx, remote)
}

// Dial opens a stream to a node.
func (h *Host) Dial(ctx context.Context, id string, addrs []string, p Protocol) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := h.Connect(ctx, id, addrs, p)
	if err != nil {
		return nil, err
	}
	stream, err := conn.NewStream(ctx)
	if err != nil {
		return nil, err
	}
	deadline, _ := ctx.Deadline()
	_ = stream.SetDeadline(deadline)
	if err := multistream.SelectProtoOrFail(p, stream); err != nil {
		return nil, errors.Join(err, stream.Reset())
	}
	return h.wrap(stream), nil
}

// Connected lists the nodes that this one has a connection with.
func (h *Host) Connected() []string {
	var ids []string
	for _, p := range h.main.Peers() {
		ids = append(ids, p.String())
	}
	return ids
}

// IsConnected reports whether the connection that carries a protocol to a node is there.
func (h *Host) IsConnected(id string, p Protocol) bool {
	remote, err := peer.Decode(id)
	return err == nil && h.lane(p).Connectedness(remote) == network.Connected
}

// Disconnect cuts every stream to and from a node.
func (h *Host) Disconnect(id string) {
	if remote, err := peer.Decode(id); err == nil {
		_, _ = h.main.ClosePeer(remote), h.raft.ClosePeer(remote)
	}
}

// Close ends every connection and the listener.
func (h *Host) Close() error {
	if h.listener != nil {
		_ = h.listener.Close()
	}
	return errors.Join(h.main.Close(), h.raft.Close(), h.peers.Close())
}
