//go:build linux

package journeys

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

// packages makes an apt repository, an npm registry and a git repository, and returns what serves them.
func packages(m *machine) http.Handler {
	m.local(`mkdir -p web/apt web/npm deb/DEBIAN deb/usr/bin package
		printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: greets\n' >deb/DEBIAN/control
		printf '#!/bin/sh\necho from-apt\n' >deb/usr/bin/greet; chmod -R 755 deb; dpkg-deb -b deb web/apt/greet.deb
		{ cat deb/DEBIAN/control; echo Filename: ./greet.deb; echo Size: $(stat -c%s web/apt/greet.deb); echo SHA256: $(sha256sum <web/apt/greet.deb | cut -c-64); } >web/apt/Packages
		echo '{"name":"greet","version":"1.0.0"}' >package/package.json; echo 'console.log("from-npm")' >package/index.js; tar czf web/npm/greet.tgz package
		echo '{"name":"greet","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"greet","version":"1.0.0","dist":{"tarball":"https://files.example.com/npm/greet.tgz"}}}}' >web/npm/greet
		echo hello >web/hello; head -c 50000000 /dev/urandom >web/big
		git init -q repos/app; echo from-git >repos/app/README; git -C repos/app add .; git -C repos/app -c user.name=a -c user.email=a@example.com commit -qm first`)
	mux := http.NewServeMux()
	mux.Handle("/", http.FileServer(http.Dir(filepath.Join(m.home(), "web"))))
	mux.Handle("/app/", gitServer(m.t, filepath.Join(m.home(), "repos"), func(*http.Request) string { return "anyone" }))
	return mux
}

// installs checks the three things that a new workspace is first asked to do.
func installs(m *machine, env string) {
	assert.Equal(m.t, "from-apt\nfrom-npm\nfrom-git", m.sh(env, `set -e
		for scheme in https http; do
			echo "deb [trusted=yes] $scheme://files.example.com/apt ./" | sudo tee /etc/apt/sources.list >&2
			sudo apt-get update >&2; sudo apt-get install -y --reinstall greet >&2
		done; greet
		npm install --no-audit --no-update-notifier --registry https://files.example.com/npm/ greet >&2; node -e 'require("greet")'
		git clone -q https://files.example.com/app; cat app/README`))
}

func (m *machine) reaches(curl string) bool {
	return m.try("exec", "-e", "api", "curl -sSf -m 10 "+curl).stdout == "hello\n"
}

func TestTheWayOut(t *testing.T) {
	t.Parallel()
	n := newInternet(t)
	rack := n.rack().start("up", "--name=rack", "--member=alice", full(), "--storage=dir")
	files := packages(rack)
	n.web(publicIP, files, "files.example.com", "shared.example.org")
	n.web(n.addr(0), files, "registry.corp.example", "rebound.example.com")
	serveHTTP(t, n.listen(n.router, publicIP+":8000"), files)
	serveHTTP(t, n.listen(rack, ":8000"), files)
	rack.ctl("env", "create", "api")
	early := background(t, rack.meshctl("exec", "--timeout=30s", `python3 -c '
import select, socket
c = socket.socket(type=socket.SOCK_DGRAM)
while c.sendto(b"again", ("files.example.com", 7)) and not select.select([c], [], [], 0.2)[0]: open("refused", "w")
print(c.recv(9).decode())'`))
	rack.awaitFile("api", "refused")
	echo, err := inNamespace(n.router.netns, func() (net.PacketConn, error) { return net.ListenPacket("udp", publicIP+":7") })
	require.NoError(t, err)
	defer echo.Close()
	go func() {
		datagram := make([]byte, 2000)
		for size, from, err := echo.ReadFrom(datagram); err == nil; size, from, err = echo.ReadFrom(datagram) {
			_, _ = echo.WriteTo(datagram[:size], from)
		}
	}()
	assert.Equal(t, "again\n", early().stdout, "a UDP socket that was refused hears a server that starts later")

	t.Log("the public internet is open, with the host's resolver and its private CA")
	installs(rack, "api")
	assert.Equal(t, rack.local("sha256sum <web/big"), rack.sh("api", "curl -s https://files.example.com/big | sha256sum"))
	const udp = `python3 -c 'import socket as s; c = s.socket(type=s.SOCK_DGRAM); c.settimeout(1); c.sendto(b"ping", ("files.example.com", 7)); print(c.recv(9).decode())'`
	assert.Equal(t, "ping", rack.sh("api", udp))
	assert.Equal(t, "some text", rack.sh("api", `node -e 'dns.resolveTxt("files.example.com", (e, r) => console.log(e ?? r[0][0]))'`))
	assert.Equal(t, 6, rack.try("exec", "curl absent.example.com").code, "a name that does not exist")
	assert.Equal(t, 7, rack.try("exec", "curl files.example.com:81").code, "a closed port")

	t.Log("the LAN and the host are not, whatever DNS says")
	n.run("nsenter --net=%s ip addr add 198.51.100.7/32 dev lo", rack.netns)
	for _, url := range []string{"rebound.example.com/hello", n.addr(0) + "/hello", n.addr(1) + ":8000/hello", "198.51.100.7:8000/hello", "192.0.0.1:8000/hello", "https://registry.corp.example/hello"} {
		assert.False(t, rack.reaches(url), url)
	}
	assert.Regexp(t, `rebound.example.com:80 +it is a private address\n(?s:.*)198.51.100.7:8000 +it is the host or its local network`, rack.ctl("egress", "log"))

	t.Log("the host's owner opens one private destination, and nobody else can")
	bob := rack.admit(n.add("bobs"), "--member bob --admin")
	bob.refused("NOT_ALLOWED", "egress", "allow", "--node=rack", "198.18.0.0/24")
	rack.ctl("egress", "allow", "https://Registry.corp.example:443/")
	assert.True(t, rack.reaches("https://registry.corp.example/hello"))
	assert.False(t, rack.reaches("http://registry.corp.example/hello"))
	rack.ctl("egress", "allow", "--remove", "registry.corp.example:443")
	assert.False(t, rack.reaches("https://registry.corp.example/hello"))

	t.Log("a list lets its domains through, and no other site at the same address")
	rack.ctl("egress", "set", "*.example.com")
	for _, url := range []string{"https://files.example.com/hello", "files.example.com/hello", "files.example.com:8000/hello"} {
		assert.True(t, rack.reaches(url), url)
	}
	for _, url := range []string{
		"https://shared.example.org/hello", "--resolve shared.example.org:443:" + publicIP + " https://shared.example.org/hello",
		"-H Host:shared.example.org files.example.com/hello", "-k https://" + publicIP + "/hello", "rebound.example.com/hello",
	} {
		assert.False(t, rack.reaches(url), url)
	}
	assert.Regexp(t, `shared.example.org +it is not among`, rack.ctl("egress", "log"), "not even its name gets out")

	t.Log("none cuts what is open, and lasts through a restart, after which the way out comes back")
	download := background(t, rack.meshctl("exec", "touch begun; curl -s --limit-rate 2M -o /dev/null https://files.example.com/big"))
	rack.awaitFile("api", "begun")
	time.Sleep(300 * time.Millisecond)
	rack.ctl("egress", "set", "none")
	assert.NotZero(t, download().code)
	rack.kill()
	rack.start("up")
	assert.False(t, rack.reaches(publicIP+":8000/hello"))
	assert.NotZero(t, rack.try("exec", strings.Replace(udp, "files.example.com", publicIP, 1)).code)
	rack.ctl("egress", "set", "open")
	assert.True(t, rack.reaches("https://shared.example.org/hello"))
	assert.Equal(t, `did you mean "none"?`, rack.refused("USAGE", "egress", "set", "non").Hint)
	rack.refused("INVALID_ARGUMENT", "egress", "set", "example.com/path")
}

func TestTheWayOutBehindAProxy(t *testing.T) {
	t.Parallel()
	n := newInternet(t)
	// This host has no route and no resolver.
	rack := n.add("rack")
	rack.env = append(rack.env, "SSL_CERT_FILE="+n.ca.file, "HTTPS_PROXY=http://user:word@"+n.addr(0)+":3128")
	n.web(publicIP, packages(rack), "files.example.com")
	dial := func(address string) (net.Conn, error) {
		return inNamespace(n.router.netns, func() (net.Conn, error) {
			return net.Dial("tcp", strings.Replace(address, "files.example.com", publicIP, 1))
		})
	}
	var unexpected atomic.Value
	serveHTTP(t, n.listen(n.router, ":3128"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Proxy-Authorization") != "Basic dXNlcjp3b3Jk" || r.URL.Hostname() != "files.example.com":
			unexpected.Store(r.URL.Host)
			w.WriteHeader(http.StatusForbidden)
		case r.Method != http.MethodConnect:
			transport := &http.Transport{DisableKeepAlives: true, DialContext: func(_ context.Context, _, address string) (net.Conn, error) { return dial(address) }}
			(&httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, Transport: transport}).ServeHTTP(w, r)
		default:
			if server, err := dial(r.Host); err == nil {
				conn, _, _ := http.NewResponseController(w).Hijack()
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
				tunnel.Join(conn, server)
			}
		}
	}))
	rack.start("up", "--name=rack", "--member=alice", full(), "--storage=dir")
	rack.ctl("env", "create", "api")
	installs(rack, "api")
	for _, url := range []string{
		n.addr(0) + ":3128/hello", "wiki.internal/hello", fmt.Sprint("-H Host:", n.addr(0), " files.example.com/hello"), "-H Host:0x7f.1 files.example.com/hello",
	} {
		assert.False(t, rack.reaches(url), url)
	}
	assert.Nil(t, unexpected.Load(), "the proxy is not a way into the LAN")
}

func TestAnOpenedDestinationOnTheTailnet(t *testing.T) {
	t.Parallel()
	control := startTailnet(t)
	rack := onTailnet(t, "rack").start("up", "--name=rack", "--member=alice", "--storage=dir", slim(), "--login-server", control.HTTPTestServer.URL)
	registry := joinTailnet(t, control, "registry")
	l, err := registry.Listen("tcp", ":5000")
	require.NoError(t, err)
	serveHTTP(t, l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
	rack.ctl("env", "create", "api")
	fetch := func(host string) string {
		return rack.try("exec", "--", "python3", "-c", "import urllib.request as r; print(r.urlopen('http://"+host+":5000', timeout=20).read().decode())").stdout
	}
	ip, _ := registry.TailscaleIPs()
	assert.Empty(t, fetch(ip.String()))
	assert.Contains(t, rack.ctl("egress", "log"), "it is a tailnet address")
	rack.ctl("egress", "allow", "registry.test.ts.net:5000")
	eventually(t, 30*time.Second, "the registry", func() bool { return fetch("registry.test.ts.net") == "hello\n" })
}
