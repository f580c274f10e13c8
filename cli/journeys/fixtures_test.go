//go:build linux

package journeys

import (
	"errors"
	"fmt"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"
	"tailscale.com/derp/derpserver"
	"tailscale.com/net/stun/stuntest"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
	"tailscale.com/types/logger"
)

// shared is a host with the full image and a device, for the tests of what happens inside a workspace.
var shared sharedMesh

type sharedMesh struct {
	once         sync.Once
	host, laptop *machine
	serial       atomic.Int32
}

func (s *sharedMesh) close() error {
	var errs []error
	for _, m := range []*machine{s.laptop, s.host} {
		if m != nil {
			errs = append(errs, m.destroy())
		}
	}
	return errors.Join(errs...)
}

// workspace returns the shared mesh's device, with a new workspace on the host as its default one.
func workspace(t testing.TB, flags ...string) (laptop *machine, env string) {
	t.Helper()
	shared.once.Do(func() {
		shared.host = unmanaged(t, "rack")
		shared.host.start("up", "--name=rack", "--member=alice", "--listen", freeAddr(), full())
		shared.laptop = shared.host.admit(unmanaged(t, "laptop"), "")
	})
	require.NotNil(t, shared.laptop, "the shared mesh did not start")
	env = fmt.Sprint("work-", shared.serial.Add(1))
	laptop = shared.laptop.in(t).with("MESHCTL_ENV=" + env)
	id := data[envRow](laptop, append([]string{"env", "create", env}, flags...)...).Id
	t.Cleanup(func() {
		if crash := laptop.try("file", "read", "-e", id, "/.meshd/crash.log"); crash.stdout != "" {
			t.Errorf("the guest crashed:\n%.3000s", crash.stdout)
		}
		laptop.try("env", "delete", id, "--purge")
	})
	return laptop, env
}

// agent is an MCP client of `meshctl mcp`.
type agent struct {
	t       testing.TB
	session *sdk.ClientSession
	bridge  *exec.Cmd
	// dir is the bridge's working directory.
	dir string
}

// args are a tool's, as a client sends them: untyped, so that tests can send the wrong types.
type args = map[string]any

func (m *machine) agent() *agent {
	m.t.Helper()
	a := &agent{t: m.t, bridge: m.meshctl("mcp"), dir: m.t.TempDir()}
	a.bridge.Dir, a.bridge.Stderr = a.dir, os.Stderr
	return a.connect()
}

func (a *agent) connect() *agent {
	a.t.Helper()
	var err error
	a.session, err = sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(a.t.Context(), &sdk.CommandTransport{Command: a.bridge}, nil)
	require.NoError(a.t, err)
	a.t.Cleanup(func() { _ = a.session.Close() })
	return a
}

func (a *agent) in(t testing.TB) *agent {
	c := *a
	c.t = t
	return &c
}

func (a *agent) raw(tool string, given args) (*sdk.CallToolResult, string) {
	a.t.Helper()
	result, err := a.session.CallTool(a.t.Context(), &sdk.CallToolParams{Name: tool, Arguments: given})
	require.NoError(a.t, err)
	return result, result.Content[0].(*sdk.TextContent).Text
}

func (a *agent) call(tool string, given args) string {
	a.t.Helper()
	result, text := a.raw(tool, given)
	require.False(a.t, result.IsError, "%s: %s", tool, text)
	return text
}

func (a *agent) refused(code, tool string, given args) string {
	a.t.Helper()
	result, text := a.raw(tool, given)
	require.True(a.t, result.IsError, "%s: %s", tool, text)
	require.True(a.t, strings.HasPrefix(text, "error: "+code+": "), text)
	return text
}

func (a *agent) exec(command string) string {
	a.t.Helper()
	return a.call("shell_exec", args{"command": command})
}

// field returns the value of a result's last `name: value` line.
func field(t testing.TB, text, name string) string {
	t.Helper()
	found := regexp.MustCompile(`(?m)^`+name+`: (.*)$`).FindAllStringSubmatch(text, -1)
	require.NotEmpty(t, found, "no %s in:\n%s", name, text)
	return found[len(found)-1][1]
}

const tailnetKey = "tskey-test"

// startRelay runs DERP and STUN. Tailscale's own helper imports all of tailscaled, which is a quarter more to compile.
func startRelay(t testing.TB) *tailcfg.DERPMap {
	relay := derpserver.New(key.NewNode(), logger.Discard)
	https := httptest.NewTLSServer(derpserver.Handler(relay))
	stun, stopSTUN := stuntest.Serve(t)
	t.Cleanup(func() {
		https.CloseClientConnections()
		https.Close()
		_ = relay.Close()
		stopSTUN()
	})
	relays := stuntest.DERPMapOf(stun.String())
	node := relays.Regions[1].Nodes[0]
	node.STUNOnly, node.InsecureForTests, node.DERPPort = false, true, https.Listener.Addr().(*net.TCPAddr).Port
	return relays
}

// startTailnet runs Tailscale's test control server.
func startTailnet(t testing.TB, configure ...func(*testcontrol.Server)) *testcontrol.Server {
	control := &testcontrol.Server{
		DERPMap: startRelay(t), Logf: logger.Discard,
		DNSConfig: &tailcfg.DNSConfig{Proxied: true}, MagicDNSDomain: "test.ts.net", RequireAuthKey: tailnetKey,
	}
	for _, f := range configure {
		f(control)
	}
	control.HTTPTestServer = httptest.NewServer(control)
	t.Cleanup(func() {
		control.HTTPTestServer.CloseClientConnections()
		control.HTTPTestServer.Close()
	})
	return control
}

// onTailnet returns a machine with a key for the tailnet. tsnet takes a
// machine with only loopback for one with no network, unless it is told.
func onTailnet(t testing.TB, name string) *machine {
	m := newMachine(t, name)
	m.env = append(m.env, "TS_AUTHKEY="+tailnetKey, "TS_ASSUME_NETWORK_UP_FOR_TEST=true", "TS_DISABLE_PORTMAPPER=true")
	return m
}
