package tailnet

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"tailscale.com/tsnet"
)

// Origin is the scheme and the name under which browsers on the tailnet reach this
// machine: HTTPS where the tailnet issues certificates, and its address where it has no MagicDNS.
func (n *Network) Origin() string {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	status, err := n.client.StatusWithoutPeers(ctx)
	switch ip, _ := n.server.TailscaleIPs(); {
	case err != nil || status.CurrentTailnet == nil || !status.CurrentTailnet.MagicDNSEnabled || !strings.Contains(strings.TrimSuffix(status.Self.DNSName, "."), "."):
		return "http://" + ip.String()
	case len(status.CertDomains) > 0:
		return "https://" + status.CertDomains[0]
	}
	return "http://" + strings.TrimSuffix(status.Self.DNSName, ".")
}

// Certificate returns this machine's, which is fetched once and then kept and renewed.
func (n *Network) Certificate(ctx context.Context, name string) (*tls.Certificate, error) {
	certificate, key, err := n.client.CertPair(ctx, name)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificate, key)
	return &pair, err
}

// Catch asks take about each connection to a port with no listener. It returns nil to refuse one.
func (n *Network) Catch(take func(port uint16) func(net.Conn)) (stop func()) {
	return n.server.RegisterFallbackTCPHandler(func(_, to netip.AddrPort) (func(net.Conn), bool) { return take(to.Port()), true })
}

// Funnel listens to the internet, and ends its TLS.
func (n *Network) Funnel(port uint32, settings *tls.Config) (net.Listener, error) {
	return n.server.ListenFunnel("tcp", fmt.Sprint(":", port), tsnet.FunnelTLSConfig(settings))
}
