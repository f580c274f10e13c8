package destination

import (
	"net/netip"
	"sync"
)

const tailnet = "a tailnet address"

type class struct {
	prefix netip.Prefix
	what   string
}

// classes are the ranges that are not the public internet. The first that matches counts.
var classes = sync.OnceValue(func() (all []class) {
	for _, c := range []struct {
		what     string
		prefixes []string
	}{
		{"a loopback address", []string{"0.0.0.0/8", "127.0.0.0/8", "::/127"}},
		{tailnet, []string{"100.64.0.0/10", "fd7a:115c:a1e0::/48"}},
		{"a private address", []string{"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15", "fc00::/7"}},
		// Azure has its machines' agent service at a public-looking address.
		{"a link-local or metadata address", []string{"169.254.0.0/16", "168.63.129.16/32", "192.0.0.0/24", "fe80::/10"}},
		// Teredo and 6to4 addresses lead to the IPv4 address inside them.
		{"a reserved address", []string{"224.0.0.0/3", "2001::/32", "2002::/16", "::/3", "4000::/2", "8000::/1"}},
	} {
		for _, prefix := range c.prefixes {
			all = append(all, class{netip.MustParsePrefix(prefix), c.what})
		}
	}
	return all
})

// Private says what an address is if it is not on the public internet, and is
// otherwise empty. The host's own addresses, with their subnets, are in own.
func Private(addr netip.Addr, own []netip.Prefix) string {
	addr = addr.Unmap().WithZone("")
	if bytes := addr.As16(); netip.MustParsePrefix("64:ff9b::/96").Contains(addr) {
		// NAT64.
		addr = netip.AddrFrom4([4]byte(bytes[12:]))
	}
	for _, c := range classes() {
		if c.prefix.Contains(addr) {
			return c.what
		}
	}
	for _, prefix := range own {
		if prefix.Contains(addr) {
			return "the host or its local network"
		}
	}
	return ""
}

// OnTailnet reports whether an address is in the ranges that tailnets use.
func OnTailnet(addr netip.Addr) bool { return Private(addr, nil) == tailnet }
