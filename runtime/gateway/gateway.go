//go:build linux

// Package gateway is a workspace's way out: a TUN device served by a TCP/IP
// stack in this process. The host's routes and firewall are never touched, and
// every connection passes the policy in route.go.
package gateway

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	maxFlows    = 4096
	maxRefusals = 500
	// Buffers are the node's memory, outside the workspace's limit. So past roomyFlows connections, they are crampedBuffer.
	roomyFlows, crampedBuffer = 64, 32 << 10
)

// Rules are what one workspace may do just now.
type Rules struct {
	Egress *api.Egress
	// Opened are the private destinations that the host's owner allows.
	Opened []string
	// Secrets are in order of precedence.
	Secrets []Secret
}

// Closed lets nothing out.
var Closed = Rules{Egress: &api.Egress{Mode: api.Egress_MODE_NONE}}

// Secret is one that may serve in the workspace.
type Secret struct {
	*api.Secret
	// Value fails, with the reason, if the secret may not be used just now.
	Value func(context.Context) (string, error)
}

// Tailnet is a network that only this process is on.
type Tailnet interface {
	DialAddr(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error)
	// Lookup returns the address of one of its machines, which is invalid if none has that name.
	Lookup(ctx context.Context, name string) netip.Addr
}

// Host is what all of a node's gateways share.
type Host struct {
	// Tailnet is nil on plain TCP.
	Tailnet   Tailnet
	authority *authority
	proxy     func(*url.URL) (*url.URL, error)
}

// NewHost loads the certificate authority under dir, creating it at first use.
func NewHost(dir string, tailnet Tailnet) (*Host, error) {
	a, err := loadAuthority(dir)
	return &Host{Tailnet: tailnet, authority: a, proxy: proxyFromEnvironment()}, err
}

// Trusted is the certificates, in PEM, that workspaces have to accept.
func (h *Host) Trusted() []byte { return slices.Concat(systemRoots(), h.authority.pem) }

// Gateway serves one container.
type Gateway struct {
	host   *Host
	device *os.File
	// ctx ends at Close.
	ctx   context.Context
	close context.CancelFunc
	names names
	// direct and proxied make the requests of the connections that the gateway reads.
	direct, proxied *http.Transport

	mu    sync.Mutex
	rules func() Rules
	log   *Log
	// checked is the rules that every flow is known to pass.
	checked Rules
	flows   map[*flow]struct{}
	// roomy counts the TCP flows that have full-sized buffers.
	roomy int
}

// flow is one connection of the workspace's.
type flow struct {
	end context.CancelFunc
	// cramped flows have small buffers.
	cramped bool
	// route is nil until it leads anywhere.
	route *route
}

// Attach serves a container, and lets nothing out until Assign. inside runs a function in its network namespace.
func (h *Host) Attach(inside func(func() error) error) (g *Gateway, err error) {
	g = &Gateway{host: h, rules: func() Rules { return Closed }, log: &Log{}, flows: map[*flow]struct{}{}}
	if err := inside(func() (err error) { g.device, err = openDevice(); return err }); err != nil {
		return nil, err
	}
	g.ctx, g.close = context.WithCancel(context.Background())
	g.direct, g.proxied = g.transports()
	go g.serve()
	return g, nil
}

// Assign makes it a workspace's gateway. Each new connection asks for the rules.
func (g *Gateway) Assign(rules func() Rules, log *Log) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.rules, g.log = rules, log
}

func (g *Gateway) current() Rules {
	g.mu.Lock()
	rules := g.rules
	g.mu.Unlock()
	return rules()
}

// Close cuts every connection. The device stays, for the next Attach.
func (g *Gateway) Close() {
	g.close()
	_ = g.device.Close()
	g.direct.CloseIdleConnections()
	g.proxied.CloseIdleConnections()
}

var errTooMany = errors.New("the workspace has too many open connections")

// track counts a flow until its context ends, which the caller must see to.
func (g *Gateway) track() (context.Context, *flow, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.flows) >= maxFlows {
		g.log.add("any", errTooMany.Error())
		return nil, nil, errTooMany
	}
	ctx, end := context.WithCancel(g.ctx)
	f := &flow{end: end}
	g.flows[f] = struct{}{}
	context.AfterFunc(ctx, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.flows, f)
	})
	return ctx, f, nil
}

// follow ties a flow to where it leads, and ends it if the rules have changed meanwhile.
func (g *Gateway) follow(ctx context.Context, f *flow, r route) {
	g.mu.Lock()
	f.route = &r
	g.mu.Unlock()
	if !g.allows(ctx, g.current(), r) {
		f.end()
	}
}

// Recheck cuts the connections that the rules no longer allow.
func (g *Gateway) Recheck() {
	rules, routes := g.current(), map[*flow]route{}
	g.mu.Lock()
	same := proto.Equal(rules.Egress, g.checked.Egress) && slices.Equal(rules.Opened, g.checked.Opened)
	g.checked = rules
	for f := range g.flows {
		if !same && f.route != nil {
			routes[f] = *f.route
		}
	}
	g.mu.Unlock()
	if !same {
		g.direct.CloseIdleConnections()
	}
	for f, r := range routes {
		if !g.allows(g.ctx, rules, r) {
			f.end()
		}
	}
}

// refusal is an error that the policy caused.
type refusal string

func (r refusal) Error() string { return string(r) }

func (g *Gateway) refuse(destination, reason string) error {
	g.mu.Lock()
	log := g.log
	g.mu.Unlock()
	log.add(destination, reason)
	return refusal(destination + " is refused: " + reason)
}

// Log is a workspace's latest refusals, each counted once. The zero value is empty.
type Log struct {
	mu    sync.Mutex
	items []*api.Refusal
}

func (l *Log) add(destination, reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// The workspace chose the name.
	item := &api.Refusal{Destination: strings.ToValidUTF8(destination[:min(len(destination), 300)], "?"), Reason: reason, Count: 1, Last: timestamppb.Now()}
	if i := slices.IndexFunc(l.items, func(r *api.Refusal) bool {
		return r.GetDestination() == item.GetDestination() && r.GetReason() == reason
	}); i >= 0 {
		item.Count += l.items[i].GetCount()
		l.items = slices.Delete(l.items, i, i+1)
	}
	l.items = append(l.items[max(0, len(l.items)-maxRefusals+1):], item)
}

// List returns them, oldest first.
func (l *Log) List() []*api.Refusal {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.items)
}

// findRoom reports whether a flow may have full-sized buffers, until ctx ends.
func (g *Gateway) findRoom(ctx context.Context) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.roomy >= roomyFlows {
		return false
	}
	g.roomy++
	context.AfterFunc(ctx, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.roomy--
	})
	return true
}
