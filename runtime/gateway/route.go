//go:build linux

package gateway

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/destination"
)

const (
	dialTime = 30 * time.Second
	// nextAddressTime is how long an address has to answer while there are others to try.
	nextAddressTime = 3 * time.Second
)

// target is where a workspace wants to go. It has a name, an address or both.
type target struct {
	name string
	addr netip.Addr
	port uint16
}

func (t target) String() string {
	return net.JoinHostPort(cmp.Or(t.name, t.addr.String()), strconv.Itoa(int(t.port)))
}

// route is an allowed way to a target.
type route struct {
	target
	// addrs is empty if only the proxy can resolve the name.
	addrs []netip.Addr
	proxy *url.URL
}

// forbids says why the workspace's own policy does not cover a name. Port zero is any.
func (r Rules) forbids(name string, port uint16) string {
	switch r.Egress.GetMode() {
	case api.Egress_MODE_OPEN:
		return ""
	case api.Egress_MODE_LIST:
		if destination.Any(r.Egress.GetDomains(), func(p destination.Pattern) bool { return p.HasName(name) && (port == 0 || p.HasPort(port)) }) {
			return ""
		}
		return "it is not among the workspace's domains"
	}
	return "the workspace's egress is none"
}

// class says what an address is, unless it is public. It reads the host's addresses each time, since they change.
func class(addr netip.Addr) string {
	if standIns.Contains(addr) {
		return ""
	}
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return "an address that cannot be told from the host's"
	}
	var own []netip.Prefix
	for _, a := range assigned {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, prefix.Masked())
		}
	}
	return destination.Private(addr, own)
}

// private says why an address is out of bounds, or is empty if it is public or the host's owner has opened it.
func (g *Gateway) private(ctx context.Context, rules Rules, to netip.AddrPort) string {
	what := class(to.Addr())
	if what == "" || destination.Any(rules.Opened, func(p destination.Pattern) bool {
		if !p.HasPort(to.Port()) || p.Range.IsValid() {
			return p.HasPort(to.Port()) && p.Range.Contains(to.Addr())
		}
		// The workspace may have looked an opened name up before this process started.
		return slices.ContainsFunc(append(g.names.of(to.Addr()), p.Name), func(name string) bool {
			if name[0] == '*' || !p.HasName(name) {
				return false
			}
			addrs, _ := g.lookup(ctx, rules, name)
			return slices.Contains(addrs, to.Addr())
		})
	}) {
		return ""
	}
	return "it is " + what
}

// recall finds the name under which the workspace learnt an address, preferring one that it may use.
func (g *Gateway) recall(rules Rules, to netip.AddrPort) target {
	t := target{addr: to.Addr(), port: to.Port()}
	for _, name := range g.names.of(to.Addr()) {
		if t.name == "" || rules.forbids(name, t.port) == "" {
			t.name = name
		}
	}
	if standIns.Contains(t.addr) && t.name != "" {
		t.addr = netip.Addr{}
	}
	return t
}

// route is the policy. The check is on the addresses that will be dialled, whatever DNS has said.
func (g *Gateway) route(ctx context.Context, network string, t target) (r route, err error) {
	rules := g.current()
	if why := rules.forbids(t.name, t.port); why != "" {
		return r, g.refuse(t.String(), why)
	}
	r.target, r.addrs = t, []netip.Addr{t.addr}
	if !t.addr.IsValid() {
		if r.addrs, err = g.lookup(ctx, rules, t.name); err != nil {
			if r.proxy = g.host.proxyFor(t); r.proxy == nil || network != "tcp" || !soundsPublic(t.name) {
				return r, err
			}
			return r, nil
		}
	}
	why := "it is a reserved address"
	if r.addrs = slices.DeleteFunc(r.addrs, func(addr netip.Addr) bool {
		private := g.private(ctx, rules, netip.AddrPortFrom(addr, t.port))
		why = cmp.Or(private, why)
		return private != "" || standIns.Contains(addr)
	}); len(r.addrs) == 0 {
		return r, g.refuse(t.String(), why)
	}
	if network == "tcp" && (t.port == portHTTP || t.port == portHTTPS) && g.host.proxy != nil && class(r.addrs[0]) == "" {
		r.proxy = g.host.proxyFor(t)
	}
	return r, nil
}

// allows reports whether a route that was allowed still is.
func (g *Gateway) allows(ctx context.Context, rules Rules, r route) bool {
	return rules.forbids(r.name, r.port) == "" &&
		!slices.ContainsFunc(r.addrs, func(addr netip.Addr) bool { return g.private(ctx, rules, netip.AddrPortFrom(addr, r.port)) != "" })
}

func (g *Gateway) dial(ctx context.Context, network string, t target) (conn net.Conn, r route, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	if r, err = g.route(ctx, network, t); err != nil {
		return nil, r, err
	}
	if r.proxy != nil {
		if conn, err = throughProxy(ctx, r.proxy, t.String()); errors.As(err, new(refusal)) {
			err = g.refuse(t.String(), err.Error())
		}
		return conn, r, err
	}
	for i, addr := range r.addrs {
		limit := dialTime
		if i+1 < len(r.addrs) {
			limit = nextAddressTime
		}
		trying, cancel := context.WithTimeout(ctx, limit)
		conn, err = g.host.dialAddr(trying, network, netip.AddrPortFrom(addr, t.port))
		if cancel(); err == nil {
			break
		}
	}
	return conn, r, err
}

func (h *Host) dialAddr(ctx context.Context, network string, to netip.AddrPort) (net.Conn, error) {
	if h.Tailnet != nil && destination.OnTailnet(to.Addr()) {
		return h.Tailnet.DialAddr(ctx, network, to)
	}
	return new(net.Dialer).DialContext(ctx, network, to.String())
}
