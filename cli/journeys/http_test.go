//go:build linux

package journeys

import (
	"bufio"
	"net/http"
	"os"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type endpoint struct{ URL, TokenFile string }

// serving starts a meshctl that goes on until the test ends, and returns where it serves.
func (m *machine) serving(args ...string) endpoint {
	m.t.Helper()
	cmd := m.meshctl(append(args, "-o", "json")...)
	out, err := cmd.StdoutPipe()
	require.NoError(m.t, err)
	require.NoError(m.t, cmd.Start())
	m.t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	line, _ := bufio.NewReader(out).ReadString('\n')
	r := parseReport[endpoint](m.t, outcome{stdout: line})
	require.Nil(m.t, r.Failure)
	return r.Data
}

type bearer string

func (token bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set("Authorization", "Bearer "+string(token))
	return http.DefaultTransport.RoundTrip(r)
}

func httpAgent(t *testing.T, url string, over http.RoundTripper) *agent {
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).
		Connect(t.Context(), &sdk.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: over}}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = session.Close() })
	return &agent{t: t, session: session}
}

func TestToolsOverHTTP(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m = m.with("MESHCTL_ENV=", "XDG_CONFIG_HOME="+t.TempDir())
	m.refused("USAGE", "mcp", "--http", "0.0.0.0:0")
	at := m.serving("mcp", "--http", "127.0.0.1:0")
	token := func() string {
		text, err := os.ReadFile(at.TokenFile)
		require.NoError(t, err)
		return strings.TrimSpace(string(text))
	}
	a := httpAgent(t, at.URL, bearer(token()))
	assert.Contains(t, a.call("shell_exec", args{"command": "echo $USER", "environment": env}), "\ndev\n")
	a.refused("NO_ENV_SELECTED", "shell_exec", args{"command": "true"})
	a.call("file_write", args{"path": "big", "content": strings.Repeat("x", 8<<20), "environment": env})
	a.refused("NOT_ALLOWED", "agent_run", args{"prompt": "x", "attach": "file", "environment": env})
	_, err := a.session.CallTool(t.Context(), &sdk.CallToolParams{Name: "file_upload"})
	assert.ErrorContains(t, err, "unknown tool")

	v, old := newVisitor(t, dialLocalhost, nil), "Authorization: Bearer "+token()
	assert.Equal(t, http.StatusMethodNotAllowed, v.status(at.URL, old), "past the guards")
	assert.Equal(t, http.StatusUnauthorized, v.status(at.URL))
	assert.Equal(t, http.StatusForbidden, v.status(at.URL, old, "Origin: http://localhost:3000"))
	assert.Equal(t, http.StatusForbidden, v.status(strings.Replace(at.URL, "127.0.0.1", "site.test", 1), old))
	m.ctl("mcp", "--rotate-token")
	assert.Equal(t, http.StatusUnauthorized, v.status(at.URL, old))
	httpAgent(t, at.URL, bearer(token())).call("list_environments", nil)
}

func TestToolsOnTheTailnet(t *testing.T) {
	t.Parallel()
	control := startTailnet(t)
	rack := onTailnet(t, "rack").start("up", "--name=rack", "--member=alice", "--storage=dir", "--login-server", control.HTTPTestServer.URL)
	url := rack.serving("mcp", "--http", "tailnet:7400").URL
	own, other := newVisitor(t, joinTailnet(t, control, "phone", "rack").Dial, nil), newVisitor(t, joinTailnet(t, control, "tablet").Dial, nil)
	own.await(http.StatusMethodNotAllowed, url)
	assert.Contains(t, httpAgent(t, url, own.Transport).call("profiles_list", nil), "(default)")
	assert.Equal(t, http.StatusForbidden, own.status(url, "Origin: http://site.test"))
	other.await(http.StatusForbidden, url)
}
