package destination_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api/destination"
)

func TestOnlyThePublicInternetIsPublic(t *testing.T) {
	own := []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24"), netip.MustParsePrefix("2001:db8:1::/64")}
	for want, addrs := range map[string]string{
		"":           "1.1.1.1 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 2606:4700::1 64:ff9b::1.1.1.1 ::ffff:1.1.1.1",
		"loopback":   "127.0.0.1 127.255.255.254 0.0.0.0 0.1.2.3 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1",
		"private":    "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 198.19.0.1 fd00:ec2::254 ::ffff:10.0.0.1",
		"tailnet":    "100.64.0.0 100.100.100.100 100.127.255.255 fd7a:115c:a1e0::1",
		"link-local": "169.254.169.254 168.63.129.16 192.0.0.1 192.0.0.192 fe80::1 fe80::1%eth0 64:ff9b::a9fe:a9fe",
		"reserved":   "224.0.0.1 240.0.0.1 255.255.255.255 ff02::1 fec0::1 2002:a00:1::1 2001::1 ::10.0.0.1 64:ff9b:1::1",
		"the host":   "198.51.100.7 198.51.100.255 2001:db8:1::9 ::ffff:198.51.100.7",
	} {
		for addr := range strings.FieldsSeq(addrs) {
			got := destination.Private(netip.MustParseAddr(addr), own)
			assert.True(t, strings.Contains(got, want) && (got == "") == (want == ""), "%s is %q, not %q", addr, got, want)
		}
	}
}

func TestPatternsAsUsersTypeThem(t *testing.T) {
	for given, want := range map[string]string{
		"Example.COM.": "example.com", "https://example.com/": "example.com", "*.example.com:8443": "*.example.com:8443", "bücher.example": "xn--bcher-kva.example",
		"10.1.2.3/8": "10.0.0.0/8", "10.0.0.0/8:443": "10.0.0.0/8:443", "[fd00::1]:80": "[fd00::1]:80", "fd00::/8": "fd00::/8", "registry": "registry",
	} {
		p, err := destination.Parse(given)
		require.NoError(t, err, given)
		assert.Equal(t, want, p.String())
	}
	for _, given := range []string{"", "*", "*.", "a.*.com", "example.com/path", "example.com:0", "example.com:http", "a b.com", "user@example.com", "a..com", "a\n.com"} {
		_, err := destination.Parse(given)
		assert.Error(t, err, "%q", given)
	}
	wild, _ := destination.Parse("*.example.com")
	assert.True(t, wild.HasName("a.b.example.com"))
	assert.False(t, wild.HasName("example.com") || wild.HasName("badexample.com") || wild.HasName("a.example.com.evil.test"))
}
