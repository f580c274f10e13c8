//go:build linux

package journeys

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

func TestClientsAcceptTheirEntries(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "laptop")
	m.local(`mkdir -p .claude .codex .config/opencode .cursor dotfiles; printf '# mine\r\nmodel = "o"\r\n' >dotfiles/codex; chmod 640 dotfiles/codex
		ln -s ../dotfiles/codex .codex/config.toml; echo '{"mcpServers": {' >.cursor/mcp.json`)
	assert.Contains(t, m.ctl("config", "codex", "--dry-run"), "\n+[mcp_servers.meshd]\n")
	assert.Equal(t, "2", m.local("wc -l <dotfiles/codex"))
	partly := m.try("config")
	assert.Regexp(t, `codex +changed.*\ncursor +failed`, partly.stdout)
	assertSentence(t, outcome{stderr: partly.stderr, code: partly.code}, 1, ".cursor/mcp.json", "correct it")
	assert.Equal(t, "{\"mcpServers\": {\n640\n../dotfiles/codex", m.local("cat .cursor/mcp.json; stat -c %a dotfiles/codex; readlink .codex/config.toml"))
	assert.Regexp(t, `client codex +runs /\S+/meshctl mcp --state-dir`, m.try("doctor").stdout)

	for client, want := range map[string]string{"claude": `meshd: .*Connected`, "codex": `meshd +/\S+/meshctl +mcp .* enabled`, "opencode": `meshd.*connected`} {
		cmd := m.command(agentProgram(t, client), "mcp", "list")
		cmd.Env = []string{"HOME=" + m.home(), "PATH=/usr/bin:/bin", "ANTHROPIC_API_KEY=" + dummyKey}
		assert.Regexp(t, want, m.must(cmd), client)
	}
	m.ctl("config", "--remove", "codex", "claude-code", "opencode")
	assert.Equal(t, "# mine\r\nmodel = \"o\"\r\n.", m.local("cat dotfiles/codex; echo .; ! grep -l meshctl .claude.json .config/opencode/*.json"))
	assertSentence(t, m.try("config", "vscod"), 2, `did you mean "vscode"?`)
}

func (m *machine) finding(name string) fault.Finding {
	m.t.Helper()
	all := parseReport[struct{ Items []fault.Finding }](m.t, m.try("doctor", "-o", "json")).Data.Items
	i := slices.IndexFunc(all, func(f fault.Finding) bool { return f.Name == name })
	require.GreaterOrEqual(m.t, i, 0, "no %s in %v", name, all)
	return all[i]
}

func TestDoctorStatusAndMetrics(t *testing.T) {
	t.Parallel()
	rack, metrics := newMachine(t, "rack"), freeAddr()
	assert.Equal(t, fault.OK, rack.finding("kernel").Status, "with no node")
	assert.Contains(t, rack.finding("node").Fix, "meshd up")
	assert.Equal(t, fault.Finding{Name: "programs", Status: fault.Failed, Detail: "runc is not installed", Fix: "run `sudo apt install runc`"}, rack.with("PATH=/none").finding("programs"))

	require.NoError(t, os.MkdirAll(rack.dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(rack.dir, "config.json"), []byte(`{"max_runs": 3, "storage": "btrfs", "name": "other"}`), 0o600))
	rack.env = append(rack.env, "MESHD_STORAGE=dir", "MESHD_NAME=other")
	rack.start("up", "--name=rack", "--member=alice", "--listen", freeAddr(), "--metrics", metrics, slim())
	for _, line := range []string{`name +rack +from --name`, `storage +dir +from \$MESHD_STORAGE`, `max_runs +3 +from config.json`, `state_dir .* from \$MESHD_STATE_DIR`} {
		assert.Regexp(t, `(?m)^`+line+`$`, rack.ctl("status"))
	}
	assert.NotContains(t, rack.ctl("doctor"), "failed")

	desk := newMachine(t, "desk").with("MESHD_TEST_SKEW=-1m")
	desk.meshd += "-faulty"
	rack.admit(desk, "--host", "--storage=dir")
	assert.Regexp(t, `clock -(59|60)\.`, rack.finding("host desk").Detail)
	assert.Equal(t, fault.Warning, rack.finding("host desk").Status)

	rack.ctl("env", "create", "api")
	rack.sh("api", "true")
	rack.refused("ENV_NOT_FOUND", "exec", "-e", "absent", "true")
	_, page := newVisitor(t, dialLocalhost, nil).do(http.MethodGet, "http://"+metrics+"/metrics")
	for _, line := range []string{
		`meshd_has_leader 1`, `meshd_workspaces{state="running"} 1`, `meshd_host_connected{host="desk"} 1`, `meshd_workspace_memory_bytes{id="env_\w+"} [1-9].*`,
		`meshd_call_seconds_count{code="OK",method="Tasks/Start"} 1`, `meshd_call_seconds_count{code="ENV_NOT_FOUND",method="Tasks/Start"} 1`, `go_goroutines \d+`,
	} {
		assert.Regexp(t, `(?m)^`+line+`$`, page)
	}

	rack.down()
	assert.Contains(t, desk.finding("host rack").Detail, "no answer at 127.0.0.1:")
	assert.Equal(t, "none; missing rack", desk.finding("quorum").Detail)
	assert.Equal(t, 1, desk.try("doctor").code)
	assert.Regexp(t, `^time=\S+ level=INFO msg=stopping\n$`, rack.must(rack.command(rack.meshd, "service", "logs", "-n", "1")))
}

func TestDoctorSeesATailnetKeyExpire(t *testing.T) {
	t.Parallel()
	control := startTailnet(t)
	rack := onTailnet(t, "rack").start("up", "--name=rack", "--member=alice", "--storage=dir", "--login-server", control.HTTPTestServer.URL)
	node := control.AllNodes()[0]
	node.KeyExpiry = time.Now().Add(73 * time.Hour)
	control.UpdateNode(node)
	eventually(t, 30*time.Second, "a warning", func() bool { return rack.finding("tailnet key").Status == fault.Warning })
	assert.Equal(t, "expires 3 days from now", rack.finding("tailnet key").Detail)
}

func TestALaptopStartsItsNodesAndSwitchesBetweenThem(t *testing.T) {
	t.Parallel()
	laptop := newMachine(t, "laptop").with("MESHD_STATE_DIR=")
	meshd := func(args ...string) { laptop.must(laptop.command(laptop.meshd, args...)) }
	for _, name := range []string{"home", "work"} {
		t.Cleanup(func() { meshd("down", "--all", "--context", name) })
		rack := found(t, name+"-rack", "--storage=dir")
		laptop.start("join", rack.ctl("invite"), "--name", name+"-laptop", "--context", name, "--leave-idle=1s")
	}
	eventually(t, 20*time.Second, "the idle node to leave", func() bool { return !alive(laptop.pid) })
	assert.Contains(t, laptop.ctl("doctor", "--context", "work"), "not running", "doctor starts nothing")

	laptop.ctl("context", "use", "work")
	var waits []func() outcome
	for range 4 {
		waits = append(waits, background(t, laptop.meshctl("status", "--jq", ".Data.Node")))
	}
	for _, wait := range waits {
		assert.Equal(t, outcome{stdout: "work-laptop\n"}, wait())
	}
	assert.Equal(t, "home-laptop", laptop.ctl("status", "--jq", ".Data.Node", "--context", "home"))
	assert.Equal(t, "work", laptop.ctl("context", "list", "--jq", ".Data.Items[] | select(.Current) | .Name"))
	assert.Contains(t, laptop.refused("NOT_FOUND", "context", "use", "wark").Hint, `"work"`)

	t.Log("a client keeps it from leaving, and does not bring it back after it is stopped")
	meshd("down")
	laptop.start("up", "--leave-idle=2s")
	a := laptop.agent()
	a.call("list_environments", nil)
	time.Sleep(3 * time.Second)
	a.call("list_environments", nil)
	meshd("down")
	a.refused("NODE_NOT_RUNNING", "list_environments", nil)

	laptop.refused("CONFLICT", "context", "remove", "work")
	laptop.ctl("status")
	meshd("leave")
	laptop.ctl("context", "remove", "work")
	assert.Equal(t, `["default","home"]`, laptop.ctl("context", "list", "--jq", "[.Data.Items[].Name]"))
}

func TestShellsCompleteWorkspaces(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	m.ctl("env", "edit", "--name", "completed-name")
	m = m.with("MESHCTL_ENV=")
	for _, start := range []string{
		`env PS1='$ ' bash --norc -c 'exec bash --rcfile <(meshctl completion bash; echo echo ready)'`,
		`mkdir -p zsh; echo 'autoload compinit; compinit -u; source <(meshctl completion zsh); echo ready' >zsh/.zshrc; ZDOTDIR=zsh zsh`,
		`mkdir -p .local/share/fish/generated_completions; fish -C 'meshctl completion fish | source; echo ready'`,
	} {
		s := m.onScreen(start)
		s.await("ready")
		s.tmux("send-keys", "meshctl env statu\t")
		s.await("meshctl env status")
		s.tmux("send-keys", "complet\t")
		s.await("meshctl env status completed-name")
	}
	var schema []struct{ Command string }
	require.NoError(t, json.Unmarshal([]byte(m.ctl("schema", "env", "create", "--jq", ".Data.Items")), &schema))
	assert.Equal(t, []struct{ Command string }{{"meshctl env create"}}, schema)
}
