package previews

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/socket"
)

const (
	firstLocalPort, localPorts = 7421, 500
	// portFile remembers the port that the node chose for itself, so that its URLs stay the same.
	portFile = "preview-port"
	idPrefix = "env_"
	macSize  = 12
)

func (e *Edge) listenLocally() error {
	if port := e.Config.PreviewPort; port != 0 {
		if err := e.bind(port); err != nil {
			return fault.New(fault.Setup, "cannot serve previews on port %d: %v", port, err).Fix("stop what uses it, or choose another with --preview-port")
		}
		return nil
	}
	stored, _ := os.ReadFile(e.Directory.Dir.Join(portFile))
	remembered, _ := strconv.Atoi(string(stored))
	if remembered != 0 && e.bind(remembered) == nil {
		return nil
	}
	// Several nodes may share a machine, so each prefers a port that the others are unlikely to take while it is off.
	first := 0
	if e.bind(firstLocalPort) != nil {
		first = int(e.Key[0]) + 1
	}
	for next := first; e.localPort == 0 && next < first+localPorts; next++ {
		_ = e.bind(firstLocalPort + next)
	}
	switch {
	case e.localPort == 0:
		return fault.New(fault.Setup, "no port is free for previews").Fix("choose one with --preview-port")
	case remembered != 0:
		slog.Warn("another program has the port of this machine's preview URLs, so they differ until the next start", "was", remembered, "now", e.localPort)
		return nil
	}
	return os.WriteFile(e.Directory.Dir.Join(portFile), []byte(strconv.Itoa(e.localPort)), 0o600)
}

// bind takes both loopback addresses: a browser tries either, and would tell whoever has the other the secret name.
func (e *Edge) bind(port int) error {
	v4, err := net.Listen("tcp4", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return err
	}
	if v6, err := net.Listen("tcp6", fmt.Sprint("[::1]:", port)); err == nil {
		e.serve(socket.Tuned(v6), e.findLocal)
	} else if probe, unusable := net.Listen("tcp6", "[::1]:0"); unusable == nil {
		return errors.Join(err, probe.Close(), v4.Close())
	}
	e.localPort = port
	e.serve(socket.Tuned(v4), e.findLocal)
	return nil
}

// site is a workspace's name on this machine: its id, and a code that only this node can work out.
func (e *Edge) site(id string) string {
	mac := hmac.New(sha256.New, e.Key)
	mac.Write([]byte("meshd preview " + id))
	return strings.TrimPrefix(id, idPrefix) + hex.EncodeToString(mac.Sum(nil)[:macSize])
}

// localOrigin gives each workspace a site of its own, and each port an origin within it.
func (e *Edge) localOrigin(env *api.Env, p *api.Preview) string {
	return e.originOn(e.site(env.GetId()), p)
}

func (e *Edge) originOn(site string, p *api.Preview) string {
	return withPort(fmt.Sprintf("http://%d.%s.localhost", p.GetPort(), site), uint32(e.localPort))
}

// findLocal takes whoever knows the name for the node's member.
func (e *Edge) findLocal(r *http.Request) (*visit, error) {
	name, prefix := strings.TrimSuffix(hostname(r), ".localhost"), ""
	// Programs other than browsers may not resolve such names, so for their WebSockets the name can lead the path instead.
	if hostname(r) == "127.0.0.1" && r.Header.Get("Upgrade") != "" && r.Header.Get("Origin") == "" {
		name, _, _ = strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
		prefix = "/" + name
	}
	port, site, _ := strings.Cut(name, ".")
	id := idPrefix + site[:max(0, len(site)-2*macSize)]
	if !hmac.Equal([]byte(site), []byte(e.site(id))) {
		return nil, errNoPreview
	}
	number, _ := strconv.ParseUint(port, 10, 16)
	env := e.Directory.Env(id)
	if env.Preview(uint32(number)) == nil || !e.Directory.Roster().MayUse(e.Directory.Self().GetMember(), env) {
		return nil, errNoPreview
	}
	origin := func(_ *api.Env, p *api.Preview) string { return e.originOn(site, p) }
	return &visit{env: env, preview: env.Preview(uint32(number)), origin: origin, marked: true, prefix: prefix}, nil
}
