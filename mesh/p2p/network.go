package p2p

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/socket"
)

// Network is what the mesh rides on: the machine's own TCP, or a tailnet.
type Network interface {
	Dial(ctx context.Context, addr string) (net.Conn, error)
	Listen(addr string) (net.Listener, error)
	// Advertise lists the addresses at which others reach a listener.
	Advertise(net.Listener) ([]string, error)
	Close() error
}

// TCP is the machine's own network.
type TCP struct{}

// Dial implements Network.
func (TCP) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return socket.Tune(conn), nil
}

// Listen implements Network.
func (TCP) Listen(addr string) (net.Listener, error) {
	l, err := net.Listen("tcp", addr)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fault.New(fault.Setup, "another program is listening on %s", addr).
			Fix("stop it, or choose another port with --listen HOST:PORT")
	case err != nil:
		return nil, fault.New(fault.Setup, "%v", err).Fix("give an address of this machine with --listen HOST:PORT")
	}
	return socket.Tuned(l), nil
}

// Advertise implements Network.
func (TCP) Advertise(l net.Listener) ([]string, error) {
	bound := l.Addr().(*net.TCPAddr).AddrPort()
	if !bound.Addr().IsUnspecified() {
		return []string{l.Addr().String()}, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var addrs []string
	for _, i := range interfaces {
		if i.Flags&net.FlagUp == 0 || isContainerBridge(i.Name) {
			continue
		}
		assigned, _ := i.Addrs()
		for _, a := range assigned {
			if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() {
				addrs = append(addrs, netip.AddrPortFrom(p.Addr(), bound.Port()).String())
			}
		}
	}
	addrs = addrs[:min(len(addrs), MaxAddrs-1)]
	return append(addrs, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), bound.Port()).String()), nil
}

// MaxAddrs bounds how many addresses a node advertises.
const MaxAddrs = 8

// isContainerBridge tells the interfaces whose addresses mean something else
// on every other machine.
func isContainerBridge(name string) bool {
	return slices.ContainsFunc([]string{"docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"},
		func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// Close implements Network.
func (TCP) Close() error { return nil }
