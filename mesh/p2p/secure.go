package p2p

import (
	"context"
	"net"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/sec"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
)

// Secure encrypts a connection that has come through a third node, and has each end prove its key. The end
// that has made it gives the id that it expects. The result's RemoteAddr is an Addr.
func (h *Host) Secure(ctx context.Context, conn net.Conn, expected string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	security, err := libp2ptls.New(libp2ptls.ID, h.key, nil)
	if err != nil {
		return nil, err
	}
	var secured sec.SecureConn
	if id, none := peer.Decode(expected); none != nil {
		secured, err = security.SecureInbound(ctx, conn, "")
	} else {
		secured, err = security.SecureOutbound(ctx, conn, id)
	}
	if err != nil {
		return nil, err
	}
	return securedConn{secured, Addr{ID: secured.RemotePeer().String()}}, nil
}

type securedConn struct {
	net.Conn
	remote Addr
}

func (c securedConn) RemoteAddr() net.Addr { return c.remote }
