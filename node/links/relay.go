package links

import (
	"context"
	"errors"
	"net"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/p2p"
)

// A device does not listen. It is called over a connection that it has made to some host.

// Relay is that host's part.
func (l *Links) Relay(ctx context.Context, device string) (net.Conn, error) {
	if !l.Online(device) {
		return nil, l.offline(device)
	}
	return l.dial(ctx, device, p2p.ProtocolRelay)
}

func (l *Links) dialDevice(ctx context.Context, id string) (net.Conn, error) {
	for _, host := range l.State.Roster().Hosts() {
		if !l.Online(host.GetId()) {
			continue
		}
		trying, cancel := context.WithTimeout(ctx, greetTime)
		conn, err := tunnel.Dial(trying, api.NewPeerClient(l.To(host.GetId())).Relay, id)
		if cancel(); err == nil {
			return l.Host.Secure(ctx, conn, id)
		}
	}
	return nil, l.offline(id)
}

// ListenRelayed is the device's.
func (l *Links) ListenRelayed() net.Listener {
	streams := l.Host.Listen(p2p.ProtocolRelay, func(id string) bool { return l.State.Roster().Node(id).IsHost() })
	inbox := tunnel.NewInbox(streams.Addr())
	go func() {
		for stream, err := streams.Accept(); err == nil; stream, err = streams.Accept() {
			go func(stream net.Conn) {
				if conn, err := l.Host.Secure(context.Background(), stream, ""); err == nil {
					inbox.Deliver(conn)
				}
			}(stream)
		}
	}()
	return relayed{inbox, streams}
}

type relayed struct {
	*tunnel.Inbox
	streams net.Listener
}

func (r relayed) Close() error { return errors.Join(r.streams.Close(), r.Inbox.Close()) }
