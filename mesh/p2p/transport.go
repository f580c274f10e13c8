package p2p

import (
	"context"
	"net"
	"net/netip"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/transport"
	ma "github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
)

// netTransport carries libp2p over a Network.
type netTransport struct {
	network  Network
	upgrader transport.Upgrader
	tag      byte
	inbox    net.Listener
}

func dialTagged(ctx context.Context, over Network, addr string, tag byte) (net.Conn, error) {
	conn, err := over.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Write([]byte{tag}); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (t *netTransport) Dial(ctx context.Context, addr ma.Multiaddr, id peer.ID) (transport.CapableConn, error) {
	_, hostPort, err := manet.DialArgs(addr)
	if err != nil {
		return nil, err
	}
	raw, err := dialTagged(ctx, t.network, hostPort, t.tag)
	if err != nil {
		return nil, err
	}
	conn, err := manet.WrapNetConn(raw)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return t.upgrader.Upgrade(ctx, t, conn, network.DirOutbound, id, &network.NullScope{})
}

func (t *netTransport) Listen(addr ma.Multiaddr) (transport.Listener, error) {
	return t.upgrader.UpgradeGatedMaListener(t, t.upgrader.GateMaListener(&netListener{t.inbox, addr})), nil
}

func (*netTransport) CanDial(ma.Multiaddr) bool { return true }
func (*netTransport) Protocols() []int          { return []int{ma.P_TCP} }
func (*netTransport) Proxy() bool               { return false }

type netListener struct {
	net.Listener
	addr ma.Multiaddr
}

func (l *netListener) Multiaddr() ma.Multiaddr { return l.addr }

func (l *netListener) Accept() (manet.Conn, error) {
	for {
		raw, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		// A connection that is reset at once has no address, which is no
		// reason for the listener to end.
		if conn, err := manet.WrapNetConn(raw); err == nil {
			return conn, nil
		}
		_ = raw.Close()
	}
}

// multiaddrs converts HOST:PORT pairs, leaving out what does not parse.
func multiaddrs(addrs []string) []ma.Multiaddr {
	var converted []ma.Multiaddr
	for _, addr := range addrs {
		host, port, err := net.SplitHostPort(addr)
		if err != nil {
			continue
		}
		family := "dns"
		if ip, err := netip.ParseAddr(host); err == nil && ip.Is4() {
			family = "ip4"
		} else if err == nil {
			family = "ip6"
		}
		if m, err := ma.NewMultiaddr("/" + family + "/" + host + "/tcp/" + port); err == nil {
			converted = append(converted, m)
		}
	}
	return converted
}
