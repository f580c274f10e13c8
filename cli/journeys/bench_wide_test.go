//go:build linux

package journeys

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

func show(name, through string, w work) { fmt.Printf("| %s | %s | %s |\n", name, through, w.time()) }

// BenchmarkWide times the tools and the commands that BenchmarkPeers does not, on small inputs and on large.
func BenchmarkWide(b *testing.B) {
	m := newBenchMesh(b, newMachine)
	fmt.Println("| Work | Through | ms |\n|---|---|---|")
	b.Run("tools", func(b *testing.B) { timeTools(m.in(b)) })
	b.Run("commands", func(b *testing.B) { timeCommands(m.in(b)) })
	b.Run("large", func(b *testing.B) { timeLarge(m.in(b)) })
	b.Run("inside", func(b *testing.B) { timeInside(m.in(b)) })
}

func timeTools(m *machine) {
	a := m.agent()
	require.NoError(m.t, os.WriteFile(filepath.Join(a.dir, "small"), make([]byte, 4096), 0o644))
	m.sh("api", "git init -q; echo a >f")
	task := field(m.t, a.call("shell_exec", args{"command": "echo up", "run_in_background": true}), "task_id")
	a.open("cat")
	for _, call := range []struct {
		tool  string
		given args
	}{
		{"list_environments", nil}, {"profiles_list", nil}, {"env_status", nil}, {"env_update", args{"description": "x"}}, {"env_wake", nil}, {"env_stats", nil},
		{"env_lease", args{"environment": "shared"}}, {"env_diff", nil}, {"env_checkpoint", nil},
		{"shell_list", nil}, {"shell_task_output", args{"task_id": task}}, {"shell_task_stop", args{"task_id": task}}, {"shell_send_raw", args{"input": "a\n"}},
		{"shell_resize", args{"columns": 100, "rows": 30}}, {"code_run", args{"language": "python", "code": "1"}},
		{"file_write", args{"path": "f", "content": strings.Repeat("line\n", 800) + "end"}}, {"file_read", args{"path": "f"}}, {"file_edit", args{"path": "f", "old_string": "end", "new_string": "end."}},
		{"file_list", nil}, {"file_grep", args{"pattern": "end"}}, {"file_upload", args{"local_path": "small", "remote_path": "small"}}, {"file_download", args{"remote_path": "small", "local_path": "small"}},
		{"port_expose", args{"port": 8000}}, {"port_list", nil}, {"agent_list", nil}, {"agent_providers", nil}, {"env_cold_reset", args{"reason": "timing"}},
	} {
		show("`"+call.tool+"`", "MCP", work{30, nil, func() { a.call(call.tool, call.given) }})
	}
	show("Start a stopped workspace and run a command", "MCP", work{15, func() { m.ctl("env", "stop") }, func() { a.exec("true") }})
	w := m.client().Workspace("api")
	show("Run `true`", "Go", work{500, nil, func() {
		_, err := w.Run(m.t.Context(), &api.StartRequest{Shell: "true"}, client.Streams{Stdout: io.Discard, Stderr: io.Discard})
		require.NoError(m.t, err)
	}})
	show("Write 4 KiB", "Go", work{200, nil, func() {
		_, err := w.Files.Write(m.t.Context(), &api.WriteFileRequest{Path: "f", Data: make([]byte, 4096)})
		require.NoError(m.t, err)
	}})
}

func timeCommands(m *machine) {
	m.ctl("cp", testdata(m.t, "acp.py"), ":")
	m.ctl("env", "checkpoint", "api", "timed")
	for _, line := range []string{
		"version", "status", "ping", "node list", "member list", "team list", "lease list", "audit", "invite", "doctor", "image list", "secret list", "egress show", "folder list",
		"env list", "env checkpoints api", "env restore api timed", "task list", "exec -e shared true", "file read acp.py", "cp :acp.py copy", "preview add 8000", "ssh -- true", "__complete env use +",
	} {
		show("`"+line+"`", "meshctl", work{15, nil, func() { m.ctl(strings.Fields(line)...) }})
	}
	show("`agent run`, with an agent that does nothing", "meshctl", work{10, nil, func() { m.ctl("agent", "run", "true", scripted) }})
	show("`env create`", "meshctl", work{10, m.settle, func() { m.ctl("env", "create", "--node=rack2", "--replicas=0") }})
	show("`env delete --purge`", "meshctl", work{10, func() { m.ctl("env", "create", "doomed", "--node=rack2", "--replicas=0") }, func() { m.ctl("env", "delete", "doomed", "--purge") }})
}

func timeLarge(m *machine) {
	a := m.agent()
	m.sh("api", `head -c 1000000000 /dev/urandom >big; python3 -c '
import os
for i in range(100000):
    os.makedirs(f"tree/{i // 100}", exist_ok=True)
    open(f"tree/{i // 100}/{i}", "w").write(f"{i:1000}\nline {i}\n")'; sync`)
	show("1 GB of a command's output", "meshctl", work{3, nil, func() {
		cmd := m.meshctl("exec", "cat big")
		cmd.Stdout = io.Discard
		m.must(cmd)
	}})
	show("The same, keeping its ends", "MCP", work{3, nil, func() { a.exec("cat big") }})
	show("Search 100,000 files", "MCP", work{5, nil, func() {
		require.Contains(m.t, a.call("file_grep", args{"pattern": "line 9{5}", "path": "tree"}), "99999")
	}})
	show("The same with ripgrep inside", "MCP", work{5, nil, func() { a.exec("rg 'line 9{5}' tree") }})
	show("Match a glob in them", "MCP", work{5, nil, func() { a.call("file_list", args{"path": "tree/**/99999"}) }})
	a.open("bash")
	show("A million lines on a terminal", "MCP", work{3, nil, func() {
		require.Contains(m.t, a.call("shell_provide_input", args{"input": "seq 1000000"}), "1000000\n")
	}})
	show("A line to that terminal afterwards", "MCP", work{100, nil, func() { a.call("shell_provide_input", args{"input": ":"}) }})
	show("Checkpoint all of it", "MCP", work{5, nil, func() { a.call("env_checkpoint", nil) }})
	show("Export it", "meshctl", work{1, nil, func() { m.ctl("env", "export", "api", "api.tar") }})
	show("Move it to another host", "meshctl", work{1, nil, func() { m.ctl("env", "move", "api", "rack1", "--yes") }})
}

// timeInside compares a workspace with its image unpacked on the host's own file system.
func timeInside(m *machine) {
	m.ctl("env", "create", "inside", "--node=rack2", "--replicas=0")
	writeTree(m.t, filepath.Join(m.home(), "work", "repo"), 30_000, 2000)
	m.local(`cp -r ` + testdata(m.t, "tsclient/node_modules") + ` work/modules; mkdir work/packs; cd work/modules
		for p in */package.json @*/*/package.json; do tar -czf "../packs/$(dirname "$p" | tr @/ __).tgz" --exclude=node_modules --transform 's,^\.,package,' -C "$(dirname "$p")" .; done
		cd ~; rm -r work/modules; mkdir root; tar -xf ` + filepath.Join(bin, "bench.tar") + ` -C root; cp -r work root/`)
	m.ctl("cp", "-r", "work", "inside:")
	a := m.with("MESHCTL_ENV=inside").agent()
	for where, sh := range map[string]func(string){
		"a workspace": func(text string) { require.Contains(m.t, a.exec("cd work; "+text), "exit_code: 0") },
		"the host":    func(text string) { m.must(m.command("chroot", "root", "bash", "-c", "cd /work; "+text)) },
	} {
		sh("cd repo; git init -q; git add .; git -c user.name=a -c user.email=a@a.test -c gc.auto=0 commit -qm all")
		time.Sleep(time.Second)
		m.settle()
		show("`git status` in 30,000 files", where, work{15, nil, func() { sh("cd repo; git status") }})
		show("`npm install` of local packages", where, work{3, func() { sh("rm -rf app; mkdir app; echo {} >app/package.json") }, func() {
			sh("cd app; for p in ../packs/*; do tar -xOf $p package/package.json | grep -q '\"dependencies\"' || echo $p; done | xargs npm install --offline --no-audit --ignore-scripts --legacy-peer-deps")
		}})
	}
}
