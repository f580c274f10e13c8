package p2p

import (
	"net"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
)

const (
	// A silent peer is dropped after keepAlive plus writeTimeout.
	keepAlive    = 3 * time.Second
	writeTimeout = 7 * time.Second
	// A node opens one API stream and a few Raft streams to each peer.
	maxStreams = 64
)

// muxer is yamux, set up for whoever is at the other end.
type muxer struct{ host *Host }

func (m muxer) NewConn(conn net.Conn, inbound bool, scope network.PeerScope) (network.MuxedConn, error) {
	if inbound {
		m.host.unproved.remove(ends(conn))
	}
	config := *yamux.DefaultTransport
	config.KeepAliveInterval, config.ConnectionWriteTimeout = keepAlive, writeTimeout
	config.MaxIncomingStreams, config.MaxMessageSize = maxStreams, batchSize
	// While a window grows by itself TCP sends in bursts, and it does not recover from them: on a long link that
	// costs two fifths of the rate. A stranger does not get to fill so much memory.
	secure, _ := conn.(network.ConnSecurity)
	if isMember := m.host.isMember.Load(); !inbound || secure != nil && isMember != nil && (*isMember)(secure.RemotePeer().String()) {
		config.InitialStreamWindowSize = config.MaxStreamWindowSize
	}
	return config.NewConn(conn, inbound, scope)
}
