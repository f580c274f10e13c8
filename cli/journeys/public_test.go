//go:build linux

package journeys

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"tailscale.com/tsnet"
)

// ingress connects to a machine as one of Funnel's relays does.
func ingress(from *tsnet.Server, to string) dialer {
	return func(ctx context.Context, _, address string) (net.Conn, error) {
		client, _ := from.LocalClient()
		status, err := client.Status(ctx)
		if err != nil {
			return nil, err
		}
		var peerAPI string
		for _, peer := range status.Peer {
			if peer.HostName == to && len(peer.PeerAPIURL) > 0 {
				peerAPI = strings.TrimPrefix(peer.PeerAPIURL[0], "http://")
			}
		}
		conn, err := from.Dial(ctx, "tcp", peerAPI)
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(conn, "POST /v0/ingress HTTP/1.1\r\nHost: %s\r\nTailscale-Ingress-Src: %s:1234\r\nTailscale-Ingress-Target: %s\r\n\r\n", peerAPI, publicIP, address)
		// The client speaks first from here on, so nothing more is buffered.
		if response, err := http.ReadResponse(bufio.NewReader(conn), nil); err != nil || response.StatusCode != http.StatusSwitchingProtocols { //nolint:bodyclose // Its body is the connection.
			return nil, errors.Join(errors.New("the host takes no such connection"), err, conn.Close())
		}
		return conn, nil
	}
}

func funnel(admin, member *machine, outsider *visitor) {
	t, a := admin.t, member.with("MESHCTL_ENV=web").agent()
	const url = "https://rack.test.ts.net/"
	a.refused("NOT_ALLOWED", "port_expose", args{"port": 8000, "to": "public"})
	member.refused("NOT_ALLOWED", "preview", "agents", "allow")
	assert.Zero(t, outsider.status(url))
	admin.ctl("preview", "agents", "allow")
	assert.Contains(t, a.call("port_expose", args{"port": 8000, "to": "public"}), "port 8000 exposed: "+url+"\nopens for: anyone on the internet")
	outsider.await(http.StatusOK, url)
	assert.Equal(t, "https://hooks.example.com", outsider.seen(http.MethodPost, url, "Origin: https://hooks.example.com").Origin, "a foreign origin is not vouched for")

	// This tailnet allows Funnel on one port only.
	assert.Contains(t, a.refused("NOT_ALLOWED", "port_expose", args{"port": 8001, "to": "public"}), "does not let rack use Funnel on port 8443")
	assert.Equal(t, 1, strings.Count(member.ctl("preview", "list", "-e", "web"), " public "))
	a.call("port_expose", args{"port": 8000, "to": "members"})
	assert.NotEqual(t, http.StatusOK, outsider.status(url))
}

func TestAPreviewUnderADomain(t *testing.T) {
	t.Parallel()
	n := newInternet(t)
	rack := n.rack()
	n.records.Store("app.example.com", n.addr(1))
	n.records.Store("acme.example.com", "127.0.0.1")
	certificate, key := n.ca.issuePEM("acme.example.com")
	require.NoError(t, os.WriteFile(filepath.Join(rack.home(), "acme.pem"), append(certificate, key...), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(rack.home(), "pebble.json"), []byte(`{"pebble": {"listenAddress": "127.0.0.1:14000",
		"managementListenAddress": "127.0.0.1:15000", "certificate": "acme.pem", "privateKey": "acme.pem", "httpPort": 80, "tlsPort": 443}}`), 0o600))
	pebble := rack.with("PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0").command("nsenter", "--net="+rack.netns, "pebble", "-config=pebble.json", "-dnsserver=127.0.0.53:53")
	background(t, pebble)
	onRack := func(_ context.Context, _, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		return inNamespace(rack.netns, func() (net.Conn, error) { return net.Dial("tcp", "127.0.0.1:"+port) })
	}
	management := newVisitor(t, onRack, n.ca.trusting())
	management.await(http.StatusOK, "https://acme.example.com:15000/roots/0")
	_, root := management.do(http.MethodGet, "https://acme.example.com:15000/roots/0")
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM([]byte(root)))
	v := newVisitor(t, onRack, &tls.Config{RootCAs: roots})

	rack.start("up", "--name=rack", "--member=alice", slim(), "--storage=dir", "--acme-server=https://acme.example.com:14000/dir")
	rack.ctl("env", "create", "web")
	rack.ctl("cp", testdata(t, "server.py"), ":")
	rack.ctl("exec", "--background", "python3 server.py 0.0.0.0 8000")
	const url = "https://app.example.com/"
	assert.Contains(t, rack.refused("SETUP", "preview", "add", "8000", "--domain=elsewhere.example.com").Hint, "point the domain at rack")
	assert.Empty(t, items[previewRow](rack, "preview", "list"))
	assert.Equal(t, url, data[previewRow](rack, "preview", "add", "8000", "--domain=https://App.Example.com/").URL)
	assert.Equal(t, "localhost:8000", v.seen(http.MethodGet, url).Host)
	rack.refused("NAME_TAKEN", "preview", "add", "8001", "--domain=app.example.com")

	t.Log("the certificate is kept, and the port is open only while it is needed")
	require.NoError(t, pebble.Process.Kill())
	rack.kill()
	rack.start("up")
	v.await(http.StatusOK, url)
	rack.ctl("preview", "remove", "8000", "--domain=app.example.com")
	assert.NotEqual(t, http.StatusOK, v.status(url))
	eventually(t, 10*time.Second, "port 443 to close", func() bool {
		conn, err := onRack(t.Context(), "tcp", ":443")
		return err != nil || conn.Close() != nil
	})
}
