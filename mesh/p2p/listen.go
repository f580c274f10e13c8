package p2p

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	manet "github.com/multiformats/go-multiaddr/net"

	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

// A connection's first byte.
const (
	tagMain = 'M'
	tagRaft = 'R'
	// tagWho asks for the host's id and nothing else.
	tagWho = '?'
)

const (
	// strangerTime is how long a key has to enrol before it is cut off.
	strangerTime = 15 * time.Second
	maxStrangers = 256
	acceptPause  = 100 * time.Millisecond
)

// Serve accepts connections from a listener of the host's Network, and owns it from then on.
func (h *Host) Serve(l net.Listener) {
	h.listener = l
	go func() {
		for {
			conn, err := l.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(acceptPause)
			default:
				go h.sort(h.unproved.add(conn))
			}
		}
	}()
}

func (h *Host) sort(conn net.Conn) {
	var tag [1]byte
	_ = conn.SetDeadline(time.Now().Add(dialTimeout))
	_, _ = conn.Read(tag[:])
	_ = conn.SetDeadline(time.Time{})
	switch tag[0] {
	case tagMain:
		h.main.inbox.Deliver(conn)
	case tagRaft:
		h.raft.inbox.Deliver(conn)
	case tagWho:
		_, _ = io.WriteString(conn, h.id)
		fallthrough
	default:
		_ = conn.Close()
	}
}

// Who asks an address for its node's id. The answer is only as good as the
// network's word that the address is the one meant, so this is for tailnets.
func Who(ctx context.Context, over Network, addr string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*dialTimeout)
	defer cancel()
	conn, err := dialTagged(ctx, over, addr, tagWho)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(dialTimeout))
	id, err := io.ReadAll(io.LimitReader(conn, 128))
	return string(id), err
}

// Guard bounds the number of connections from keys that are not members, and how long they last.
func (h *Host) Guard(isMember func(id string) bool) {
	h.isMember.Store(&isMember)
	strangers := make(chan struct{}, maxStrangers)
	watch := &network.NotifyBundle{ConnectedF: func(_ network.Network, c network.Conn) {
		id := c.RemotePeer().String()
		if c.Stat().Direction == network.DirOutbound || isMember(id) {
			return
		}
		select {
		case strangers <- struct{}{}:
			time.AfterFunc(strangerTime, func() {
				<-strangers
				if !isMember(id) {
					_ = c.Close()
				}
			})
		default:
			go func() { _ = c.Close() }()
		}
	}}
	h.main.Notify(watch)
	h.raft.Notify(watch)
}

// Listen accepts the streams of one protocol from the nodes that admit
// approves, and resets the rest. A stream's RemoteAddr is an Addr.
func (h *Host) Listen(p Protocol, admit func(id string) bool) net.Listener {
	l := tunnel.NewInbox(Addr{ID: h.id})
	h.lane(p).mux.AddHandler(p, func(_ Protocol, raw io.ReadWriteCloser) error {
		stream := raw.(network.Stream)
		if !admit(stream.Conn().RemotePeer().String()) {
			return stream.Reset()
		}
		l.Deliver(h.wrap(stream))
		return nil
	})
	return l
}

// Addr is one end of a stream.
type Addr struct {
	// ID is proved by the connection's key.
	ID string
	// HostPort is where the connection comes from, on the Network.
	HostPort string
}

// Network implements net.Addr.
func (Addr) Network() string { return "libp2p" }

// String is the node's id.
func (a Addr) String() string { return a.ID }

type streamConn struct {
	network.Stream
	local, remote Addr
}

func (h *Host) wrap(s network.Stream) net.Conn {
	_ = s.SetDeadline(time.Time{})
	_, from, _ := manet.DialArgs(s.Conn().RemoteMultiaddr())
	return &streamConn{s, Addr{ID: h.id}, Addr{ID: s.Conn().RemotePeer().String(), HostPort: from}}
}

func (c *streamConn) LocalAddr() net.Addr  { return c.local }
func (c *streamConn) RemoteAddr() net.Addr { return c.remote }
