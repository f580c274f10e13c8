// Package destination reads the patterns with which users name places on the
// network, and tells public addresses from private ones.
package destination

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Pattern is a name, every name under one, or a range of addresses.
type Pattern struct {
	// Name is in lower case, and may start with "*.". It is empty for a range.
	Name  string
	Range netip.Prefix
	// Port is zero if none was given.
	Port uint16
}

// Parse reads NAME, *.NAME, ADDRESS or ADDRESS/BITS, with or without :PORT, or a URL that has no path.
func Parse(text string) (p Pattern, err error) {
	invalid := fault.New(fault.Invalid, "%.100q is not a name or an address", text).Fix("write it as example.com, *.example.com or 10.0.0.0/24, with no path")
	host := strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(strings.TrimSpace(text), "https://"), "http://"), "/")
	if before, port, err := net.SplitHostPort(host); err == nil {
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || number == 0 {
			return p, invalid
		}
		host, p.Port = before, uint16(number)
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		p.Range = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
		return p, nil
	}
	if prefix, err := netip.ParsePrefix(host); err == nil {
		p.Range = prefix.Masked()
		return p, nil
	}
	name, wild := strings.CutPrefix(strings.TrimSuffix(host, "."), "*.")
	if p.Name, err = idna.New(idna.MapForLookup(), idna.VerifyDNSLength(true)).ToASCII(name); err != nil {
		return p, invalid
	}
	if wild {
		p.Name = "*." + p.Name
	}
	return p, nil
}

// String is the one way to write the pattern.
func (p Pattern) String() string {
	host := p.Name
	if p.Range.IsSingleIP() {
		host = p.Range.Addr().String()
	} else if p.Range.IsValid() {
		host = p.Range.String()
	}
	if p.Port == 0 {
		return host
	}
	return net.JoinHostPort(host, strconv.Itoa(int(p.Port)))
}

// HasName reports whether the pattern covers a name in lower case. "*.a.b" does not cover "a.b".
func (p Pattern) HasName(name string) bool {
	if suffix, wild := strings.CutPrefix(p.Name, "*"); wild {
		return strings.HasSuffix(name, suffix)
	}
	return name != "" && name == p.Name
}

// HasPort reports whether the pattern covers a port. With none of its own, it covers all.
func (p Pattern) HasPort(port uint16) bool { return p.Port == 0 || p.Port == port }

// Clean returns the patterns as they are stored: each written the one way, once, in order.
func Clean(texts []string, check func(Pattern) error) (clean []string, _ error) {
	for _, text := range texts {
		p, err := Parse(text)
		if err == nil && check != nil {
			err = check(p)
		}
		if err != nil {
			return nil, err
		}
		clean = append(clean, p.String())
	}
	slices.Sort(clean)
	return slices.Compact(clean), nil
}

// NameOnly is a check for Clean.
func NameOnly(p Pattern) error {
	if p.Name == "" {
		return fault.New(fault.Invalid, "%s is an address, and this takes names", p).Fix("write it as example.com or *.example.com")
	}
	return nil
}

// Any reports whether one of some stored patterns matches.
func Any(stored []string, match func(Pattern) bool) bool {
	return slices.ContainsFunc(stored, func(text string) bool {
		p, err := Parse(text)
		return err == nil && match(p)
	})
}
