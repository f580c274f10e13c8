//go:build linux

package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	portDNS, portHTTP, portHTTPS = 53, 80, 443
	// helloTime is how long a client has to begin TLS, before it is taken for one that waits for the server.
	helloTime = 2 * time.Second
	udpIdle   = time.Minute
)

var nameServer = netip.AddrPortFrom(netip.MustParseAddr(layout.Gateway), portDNS)

func (g *Gateway) acceptTCP(request *tcp.ForwarderRequest) {
	ctx, f, err := g.track()
	if err != nil {
		request.Complete(true)
		return
	}
	defer f.end()
	f.cramped = !g.findRoom(ctx)
	to := asked(request.ID())
	serve, err := g.planTCP(ctx, f, to)
	if err != nil {
		request.Complete(true)
		return
	}
	var queue waiter.Queue
	endpoint, failure := request.CreateEndpoint(&queue)
	if request.Complete(failure != nil); failure != nil {
		return
	}
	// The workspace may have gone without a word, as when it was stopped.
	endpoint.SocketOptions().SetKeepAlive(true)
	if f.cramped {
		endpoint.SocketOptions().SetReceiveBufferSize(crampedBuffer, true)
		endpoint.SocketOptions().SetSendBufferSize(crampedBuffer, true)
	}
	conn := gonet.NewTCPConn(&queue, endpoint)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	serve(conn)
}

// planTCP decides before the handshake, so that a refusal or a closed port looks to the workspace as it would anywhere.
// Only where the name matters does that wait for the first bytes.
func (g *Gateway) planTCP(ctx context.Context, f *flow, to netip.AddrPort) (serve func(*gonet.TCPConn), _ error) {
	rules := g.current()
	mode := rules.Egress.GetMode()
	byName := mode == api.Egress_MODE_LIST || g.host.proxy != nil
	switch {
	case to == nameServer:
		return func(conn *gonet.TCPConn) { g.serveDNS(ctx, conn) }, nil
	case mode == api.Egress_MODE_NONE || g.private(ctx, rules, to) != "":
	case to.Port() == portHTTP && byName:
		return func(conn *gonet.TCPConn) { g.serveHTTP(ctx, f, conn, target{addr: to.Addr(), port: portHTTP}) }, nil
	case to.Port() == portHTTPS && byName, rules.hasSecret("", to.Port()):
		return func(conn *gonet.TCPConn) { g.serveTLS(ctx, f, conn, to, byName) }, nil
	}
	out, err := g.connect(ctx, f, "tcp", g.recall(rules, to))
	return func(conn *gonet.TCPConn) { tunnel.Join(conn, out) }, err
}

// connect dials for a flow, and closes the connection when that ends.
func (g *Gateway) connect(ctx context.Context, f *flow, network string, t target) (net.Conn, error) {
	conn, r, err := g.dial(ctx, network, t)
	if socket, ok := conn.(*net.TCPConn); ok && f.cramped {
		_, _ = socket.SetReadBuffer(crampedBuffer), socket.SetWriteBuffer(crampedBuffer)
	}
	if err == nil {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		g.follow(ctx, f, r)
	}
	return conn, err
}

// serveTLS goes by the name in the client's hello. It ends TLS only for a name that has a secret.
func (g *Gateway) serveTLS(ctx context.Context, f *flow, conn *gonet.TCPConn, to netip.AddrPort, byName bool) {
	name, replayed := readHello(ctx, conn)
	rules := g.current()
	t := target{name: name, port: to.Port()}
	switch {
	case name != "" && rules.hasSecret(name, to.Port()):
		g.serveHTTP(ctx, f, replayed, t)
		return
	case !byName || to.Port() != portHTTPS, name == "" && rules.Egress.GetMode() != api.Egress_MODE_LIST:
		t = g.recall(rules, to)
	case name == "":
		// Many sites share an address, so that one of them is listed proves nothing.
		t.addr = to.Addr()
	}
	if out, err := g.connect(ctx, f, "tcp", t); err == nil {
		tunnel.Join(replayed, out)
	}
}

// replay is a connection with what has been read from it put back.
type replay struct {
	*gonet.TCPConn
	from io.Reader
}

func (r replay) Read(buffer []byte) (int, error) { return r.from.Read(buffer) }

type discard struct{ io.Writer }

func (discard) Close() error { return nil }

// readHello returns the name that a TLS client asks for, if it is one and does.
func readHello(ctx context.Context, conn *gonet.TCPConn) (name string, _ replay) {
	var seen bytes.Buffer
	_ = conn.SetReadDeadline(time.Now().Add(helloTime))
	_ = tls.Server(tunnel.Over(io.TeeReader(conn, &seen), discard{io.Discard}), &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = strings.ToLower(hello.ServerName)
			return nil, errors.ErrUnsupported
		},
	}).HandshakeContext(ctx)
	_ = conn.SetReadDeadline(time.Time{})
	return name, replay{conn, io.MultiReader(&seen, conn)}
}

// acceptUDP runs on the stack's one feeding goroutine, so it must not wait.
func (g *Gateway) acceptUDP(request *udp.ForwarderRequest) (handled bool) {
	ctx, f, err := g.track()
	if err != nil {
		return false
	}
	var queue waiter.Queue
	endpoint, failure := request.CreateEndpoint(&queue)
	if failure != nil {
		f.end()
		return false
	}
	endpoint.SocketOptions().SetReceiveBufferSize(2*crampedBuffer, true)
	conn, to := gonet.NewUDPConn(&queue, endpoint), asked(request.ID())
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		defer f.end()
		if to == nameServer {
			g.serveDNS(ctx, conn)
			return
		}
		rules := g.current()
		t := g.recall(rules, to)
		if to.Port() == portHTTPS && rules.Egress.GetMode() == api.Egress_MODE_LIST {
			// QUIC hides the name. Its clients fall back to TCP.
			t.name = ""
		}
		if out, err := g.connect(ctx, f, "udp", t); err == nil {
			idle := time.AfterFunc(udpIdle, f.end)
			defer idle.Stop()
			go func() {
				// After a refusal no reply would be passed on. The next datagram begins a new flow.
				defer f.end()
				relay(conn, out, idle)
			}()
			relay(out, conn, idle)
		}
	}()
	return true
}

func relay(to, from net.Conn, idle *time.Timer) {
	datagram := packets.Get().(*[mtu]byte)
	defer packets.Put(datagram)
	for {
		n, err := from.Read(datagram[:])
		if err != nil {
			return
		}
		idle.Reset(udpIdle)
		_, _ = to.Write(datagram[:n])
	}
}
