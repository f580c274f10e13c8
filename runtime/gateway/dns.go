//go:build linux

package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/meshd-project/meshd/mesh/api/destination"
)

const (
	dnsTime    = 10 * time.Second
	dnsIdle    = 2 * time.Second
	dnsSeconds = 30
	// A workspace's latest answers are remembered, with a few names for each address.
	maxAddresses, maxNames = 8192, 8
)

// standIns are given to the workspace, which has IPv4 only, for a name that has
// no such address or that only the host's proxy can resolve.
var standIns = netip.MustParsePrefix("240.0.0.0/5")

func standIn(name string) netip.Addr {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(name))
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, 240<<24|hash.Sum32()>>5)))
}

// names remembers which names led a workspace to an address.
type names struct {
	mu          sync.Mutex
	now, before map[netip.Addr][]string
}

func (n *names) add(addr netip.Addr, name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.now == nil || len(n.now) >= maxAddresses {
		n.before, n.now = n.now, map[netip.Addr][]string{}
	}
	if known := n.now[addr]; !slices.Contains(known, name) {
		n.now[addr] = append(known[max(0, len(known)-maxNames+1):], name)
	}
}

func (n *names) of(addr netip.Addr) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Concat(n.now[addr], n.before[addr])
}

// lookup uses the host's own resolver, which follows changes to its settings. IPv4 comes first.
func (g *Gateway) lookup(ctx context.Context, rules Rules, name string) ([]netip.Addr, error) {
	if g.host.Tailnet != nil && destination.Any(rules.Opened, func(p destination.Pattern) bool {
		return p.HasName(name) || destination.OnTailnet(p.Range.Addr()) && !soundsPublic(name)
	}) {
		if addr := g.host.Tailnet.Lookup(ctx, name); addr.IsValid() {
			return []netip.Addr{addr}, nil
		}
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	for i, addr := range addrs {
		addrs[i] = addr.Unmap()
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return addrs, err
}

// soundsPublic is all that can be said of a name that the host cannot resolve.
func soundsPublic(name string) bool {
	top := name[strings.LastIndexByte(name, '.')+1:]
	// A last label that starts with a digit is some way of writing an address.
	return top != name && top != "" && top[0] >= 'a' && !strings.HasSuffix(name, ".ts.net") &&
		!slices.Contains([]string{"localhost", "localdomain", "local", "internal", "intranet", "lan", "home", "corp", "arpa"}, top)
}

func (g *Gateway) serveDNS(ctx context.Context, raw net.Conn) {
	conn := &dns.Conn{Conn: raw, UDPSize: dns.DefaultMsgSize}
	for {
		_ = conn.SetReadDeadline(time.Now().Add(dnsIdle))
		query, err := conn.ReadMsg()
		if err != nil || len(query.Question) != 1 {
			return
		}
		reply := g.answer(ctx, query)
		if _, isUDP := raw.(net.PacketConn); isUDP {
			reply.Truncate(dns.MinMsgSize)
		}
		if conn.WriteMsg(reply) != nil {
			return
		}
	}
}

func (g *Gateway) answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	ctx, cancel := context.WithTimeout(ctx, dnsTime)
	defer cancel()
	question, reply, rules := query.Question[0], new(dns.Msg).SetReply(query), g.current()
	name := strings.ToLower(strings.TrimSuffix(question.Name, "."))
	reply.RecursionAvailable = true
	switch why := rules.forbids(name, 0); {
	case question.Qtype == dns.TypeAAAA:
	case why != "":
		// The question itself would carry data out.
		_ = g.refuse(name, why)
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA:
		reply.Rcode = g.answerA(ctx, rules, name, reply)
	default:
		if passed := passOn(ctx, query); passed != nil {
			return passed
		}
		reply.Rcode = dns.RcodeServerFailure
	}
	return reply
}

func (g *Gateway) answerA(ctx context.Context, rules Rules, name string, reply *dns.Msg) (code int) {
	addrs, err := g.lookup(ctx, rules, name)
	switch failure, _ := errors.AsType[*net.DNSError](err); {
	case err == nil && addrs[0].Is4():
	case err == nil, soundsPublic(name) && g.host.proxyFor(target{name: name, port: portHTTPS}) != nil:
		addrs = []netip.Addr{standIn(name)}
	case failure != nil && failure.IsNotFound:
		return dns.RcodeNameError
	default:
		return dns.RcodeServerFailure
	}
	for _, addr := range addrs {
		if addr.Is4() {
			g.names.add(addr, name)
			reply.Answer = append(reply.Answer, &dns.A{
				Hdr: dns.RR_Header{Name: reply.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: dnsSeconds}, A: addr.AsSlice(),
			})
		}
	}
	return dns.RcodeSuccess
}

// passOn asks the host's name servers for a kind of record that its resolver has no call for.
func passOn(ctx context.Context, query *dns.Msg) *dns.Msg {
	settings, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	// An update or a zone transfer would be made in the host's name.
	if kind := query.Question[0].Qtype; err != nil || query.Opcode != dns.OpcodeQuery || kind == dns.TypeAXFR || kind == dns.TypeIXFR {
		return nil
	}
	own := new(dns.Msg).SetQuestion(query.Question[0].Name, query.Question[0].Qtype).SetEdns0(dns.DefaultMsgSize, false)
	for _, server := range settings.Servers {
		if reply, err := dns.ExchangeContext(ctx, own, net.JoinHostPort(server, settings.Port)); err == nil {
			reply.Id, reply.Extra = query.Id, nil
			return reply
		}
	}
	return nil
}
