// Package tailnet is the mesh's Network on Tailscale or Headscale, through
// tsnet. Nothing of the mesh then listens outside the tailnet.
package tailnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/envknob"
	"tailscale.com/health"
	"tailscale.com/ipn"
	"tailscale.com/logtail"
	"tailscale.com/tsnet"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// answerTime is how long the control server has to accept or refuse the node.
	answerTime = 30 * time.Second
	// loginTime is how long a person has to log in or approve it.
	loginTime = 10 * time.Minute
)

// Options say which tailnet to join, and as what.
type Options struct {
	Dir      string
	Hostname string
	// LoginServer is empty for Tailscale's own.
	LoginServer string
	// AuthKey is needed once. Without it a person logs in at a URL.
	AuthKey string
	// Tell shows a line to the person who started the node.
	Tell func(string)
}

// Network is a running tailnet node.
type Network struct {
	server server
	client *local.Client
}

// server is a *tsnet.Server. Were that type named here, each package that imports this one would compile Tailscale's generic code again.
type server interface {
	Dial(ctx context.Context, network, addr string) (net.Conn, error)
	Listen(network, addr string) (net.Listener, error)
	ListenFunnel(network, addr string, options ...tsnet.FunnelOption) (net.Listener, error)
	RegisterFallbackTCPHandler(tsnet.FallbackTCPHandler) func()
	TailscaleIPs() (v4, v6 netip.Addr)
	Close() error
}

// Up joins the tailnet, and returns once the node has an address on it.
func Up(ctx context.Context, o Options) (*Network, error) {
	envknob.SetNoLogsNoSupport()
	logtail.Disable()
	server := &tsnet.Server{
		Dir: o.Dir, Hostname: o.Hostname, ControlURL: o.LoginServer, AuthKey: o.AuthKey,
		UserLogf: func(format string, args ...any) { slog.Debug("tailnet: " + fmt.Sprintf(format, args...)) },
	}
	if err := server.Start(); err != nil {
		return nil, fault.New(fault.Setup, "the tailnet node did not start: %v", err)
	}
	if err := awaitRunning(ctx, server, o); err != nil {
		_ = server.Close()
		return nil, err
	}
	client, err := server.LocalClient()
	return &Network{server, client}, err
}

// awaitRunning differs from tsnet's Up in that it ends when the key is refused.
func awaitRunning(ctx context.Context, server *tsnet.Server, o Options) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	late := errors.New("no answer")
	deadline := time.AfterFunc(answerTime, func() { cancel(late) })
	defer deadline.Stop()

	client, err := server.LocalClient()
	if err != nil {
		return err
	}
	watcher, err := client.WatchIPNBus(ctx, ipn.NotifyInitialState|ipn.NotifyInitialHealthState)
	if err != nil {
		return err
	}
	defer watcher.Close()
	refused := func(why string) error {
		return fault.New(fault.Setup, "the tailnet refused this node: %s", why).
			Fix("put a valid key in TS_AUTHKEY, or unset it to log in with a browser")
	}
	for {
		n, err := watcher.Next()
		switch {
		case errors.Is(context.Cause(ctx), late):
			return fault.New(fault.Setup, "the tailnet's control server did not admit this node in time").
				Fix("check the network, --login-server and TS_AUTHKEY")
		case err != nil:
			return err
		case n.ErrMessage != nil:
			return refused(*n.ErrMessage)
		case n.State != nil && *n.State == ipn.Running:
			_, err := server.Up(ctx)
			return err
		case n.State != nil && *n.State == ipn.NeedsMachineAuth:
			deadline.Reset(loginTime)
			o.Tell("Waiting for an admin of the tailnet to approve this machine.")
		case n.BrowseToURL != nil:
			deadline.Reset(loginTime)
			o.Tell("To add this node to your tailnet, log in at " + *n.BrowseToURL)
		case n.Health != nil:
			if w, ok := n.Health.Warnings[health.LoginStateWarnable.Code]; ok && w.Args[health.ArgError] != "" {
				return refused(w.Args[health.ArgError])
			}
		}
	}
}

// Dial implements p2p.Network.
func (n *Network) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return n.server.Dial(ctx, "tcp", addr)
}

// Listen implements p2p.Network. Only the port of the address counts.
func (n *Network) Listen(addr string) (net.Listener, error) {
	_, port, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	ip, _ := n.server.TailscaleIPs()
	return n.server.Listen("tcp", net.JoinHostPort(ip.String(), port))
}

// Advertise implements p2p.Network.
func (*Network) Advertise(l net.Listener) ([]string, error) { return []string{l.Addr().String()}, nil }

// Close leaves the tailnet, keeping the node's identity on it for the next start.
func (n *Network) Close() error { return n.server.Close() }

// Person is whom the tailnet says a machine belongs to.
type Person struct {
	// Login is empty for a tagged machine, which is nobody's.
	Login  string
	Tagged bool
}

// WhoIs identifies the machine at a tailnet address.
func (n *Network) WhoIs(ctx context.Context, addr string) (Person, error) {
	who, err := n.client.WhoIs(ctx, addr)
	switch {
	case err != nil:
		return Person{}, fmt.Errorf("ask the tailnet who %s is: %w", addr, err)
	case who.Node.IsTagged():
		return Person{Tagged: true}, nil
	}
	return Person{Login: who.UserProfile.LoginName}, nil
}

// Self identifies this machine.
func (n *Network) Self(ctx context.Context) (Person, error) {
	ip, _ := n.server.TailscaleIPs()
	return n.WhoIs(ctx, ip.String())
}

// KeyExpiry is when this machine has to log in again, or nil.
func (n *Network) KeyExpiry(ctx context.Context) *time.Time {
	status, err := n.client.StatusWithoutPeers(ctx)
	if err != nil || status.Self == nil {
		return nil
	}
	return status.Self.KeyExpiry
}

// Resolve turns NAME:PORT into the address of that machine on the tailnet, and of no other.
func (n *Network) Resolve(ctx context.Context, addr string) (string, error) {
	name, port, err := net.SplitHostPort(addr)
	if err != nil {
		return "", err
	}
	if ip := n.Lookup(ctx, name); ip.IsValid() {
		return net.JoinHostPort(ip.String(), port), nil
	}
	return "", errors.New("this machine sees none of that name")
}

// Lookup returns the address of the machine with a name, which is invalid if this one sees none.
func (n *Network) Lookup(ctx context.Context, name string) netip.Addr {
	status, err := n.client.Status(ctx)
	if err != nil {
		return netip.Addr{}
	}
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	for _, peer := range status.Peer {
		full := strings.ToLower(strings.TrimSuffix(peer.DNSName, "."))
		short, _, _ := strings.Cut(full, ".")
		if len(peer.TailscaleIPs) > 0 && slices.Contains([]string{full, short, peer.TailscaleIPs[0].String()}, name) {
			return peer.TailscaleIPs[0]
		}
	}
	return netip.Addr{}
}

// DialAddr connects to an address on the tailnet.
func (n *Network) DialAddr(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
	return n.server.Dial(ctx, network, addr.String())
}
