//go:build linux

package journeys

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

func randomBytes(n int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{1}), n) }

func digest(t *testing.T, r io.Reader) string {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	require.NoError(t, err)
	return fmt.Sprintf("%x", hash.Sum(nil))
}

func TestEachCommandGetsAFreshUnattendedShell(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	assert.Equal(t, "status: completed\nexit_code: 3", a.exec("cd /tmp; export A=1; exit 3"))
	assert.Equal(t, "status: completed\nbody\nexit_code: 0", a.exec("cat <<E\nbody\nE"))
	assert.Equal(t, "2", field(t, a.exec(`echo "open`), "exit_code"))
	assert.Equal(t, "status: completed\n/home/dev []\nstderr: warn\nexit_code: 0", a.exec(`cat; echo "$PWD [$A]"; echo warn >/dev/stderr`))
	assert.Equal(t, "status: completed\nGIVEN\nexit_code: 0", a.call("shell_exec", args{"command": "tr a-z A-Z", "stdin": "given", "cwd": "/tmp"}))
	assert.Equal(t, "status: completed\n€\uFFFD\nexit_code: 0", a.exec(`printf '\342'; sleep 0.2; printf '\202\254\377'`))
	assert.Equal(t, "status: completed\n200000\nexit_code: 0", a.exec("x='"+strings.Repeat("y", 200000)+"'; echo ${#x}"), "past the kernel's limit on an argument")
	assert.Equal(t, "root /tmp a=b,c", m.ctl("exec", `echo $USER $PWD $V`, "--user=root", "--cwd", "/tmp", "--env-var", "V=a=b,c"))
	assert.Equal(t, "$HOME; -n", m.ctl("exec", "--", "echo", "$HOME;", "-n"))

	t.Log("git neither pages nor asks")
	m.sh(env, `git init -q r; cd r; for i in $(seq 40); do git -c user.name=n -c user.email=e commit -q --allow-empty -m $i; done
		python3 -c 'from http.server import *
class H(BaseHTTPRequestHandler):
    def do_GET(s): s.send_response(401); s.send_header("WWW-Authenticate", "Basic"); s.end_headers()
s = HTTPServer(("127.0.0.1", 80), H); open("/tmp/up", "w"); s.serve_forever()' &`)
	m.awaitFile(env, "/tmp/up")
	assert.Equal(t, "0", field(t, a.exec("git -C r log"), "exit_code"))
	assert.Contains(t, a.exec("git clone http://localhost/private"), "terminal prompts disabled")

	t.Log("what installers add is found")
	m.sh(env, `mkdir -p .local/bin .cargo/bin .nvm/v22/bin
		for p in .local/bin/piptool .cargo/bin/cargo .nvm/v22/bin/node; do printf '#!/bin/sh\necho %s\n' $p >$p; chmod +x $p; done
		echo 'PATH=$HOME/.cargo/bin:$PATH' >>.profile
		echo 'echo noise; export NVM_DIR=$HOME/.nvm; PATH=$NVM_DIR/v22/bin:$PATH' >>.bashrc`)
	assert.Equal(t, ".local/bin/piptool\n.cargo/bin/cargo\n.nvm/v22/bin/node\n/home/dev/.nvm", m.sh(env, "piptool; cargo; node; echo $NVM_DIR"))
}

func TestTheStaticBashBehavesAsTheOrdinaryOne(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	const program = "readlink /proc/$$/exe; true"
	require.Equal(t, "/usr/bin/bash-static", m.sh(env, program))
	m.runServer(env, "127.0.0.1", 3000)
	// A module that the static one would have to load.
	m.sh(env, `sudo sed -i 's/^passwd:.*/passwd: files compat/' /etc/nsswitch.conf`)
	for _, text := range []string{
		`echo $0 $BASH $BASH_VERSION $SHLVL $- $BASHOPTS $SHELLOPTS; cat /proc/$$/comm; env | sort; compgen -b`,
		`x=é€; echo ${#x} ${x^^}; [[ $x =~ ^[[:alpha:]].$ ]] && printf '\u20ac %(%F %Z)T\n' 0`,
		`echo ~root ~dev ~nobody-at-all; cat <(echo piped); nosuch`,
		`exec 3<>/dev/tcp/localhost/3000 && echo connected; echo >/dev/tcp/nosuch.invalid/http`,
	} {
		assert.Equal(t, m.try("exec", "--", "/usr/bin/bash", "-c", "--", text), m.try("exec", text), text)
	}
	m.sh(env, "sudo rm /usr/bin/bash-static")
	assert.Equal(t, "/usr/bin/bash", m.sh(env, program))
}

func TestManyCommandsAtOnceKeepTheirOutputAndLeaveNothing(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	w := m.client().Workspace(env)
	var all sync.WaitGroup
	for worker := range 16 {
		all.Go(func() {
			for i := range 64 {
				var out bytes.Buffer
				command := fmt.Sprintf("sleep 0.01 & echo %d-%d; exit %d", worker, i, i)
				result, err := w.Run(t.Context(), &api.StartRequest{Shell: command}, client.Streams{Stdout: &out, Stderr: &out})
				assert.NoError(t, err)
				assert.Equal(t, fmt.Sprintf("%d-%d\n", worker, i), out.String())
				assert.EqualValues(t, i, result.GetTask().GetExit().GetCode())
			}
		})
	}
	all.Wait()
	eventually(t, 10*time.Second, "no zombie, pipe or cgroup to be left", func() bool {
		return m.sh(env, `echo $(ps -e -o stat= | grep -c Z) $(ls -d /.meshd/cgroup/*/ | wc -l) $(( $(sudo ls /proc/1/fd | wc -l) < 30 ))`) == "0 1 1"
	})
}

func TestChildrenOutliveTheCallButNotAStop(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	running := func(pattern string) bool { return m.try("exec", "pgrep -fx '"+pattern+"'").code == 0 }

	assert.Equal(t, "status: completed\nok\nexit_code: 0", a.exec("setsid sleep 601 & echo ok"))
	a.exec("(while head -c 100000 /dev/zero; do echo >>beats; sleep 0.02; done) >&2 &")
	eventually(t, 20*time.Second, "a chatty child to write more than a pipe holds", func() bool { return m.try("exec", "[ $(wc -l <beats) -gt 30 ]").code == 0 })
	assert.True(t, running("sleep 601"))

	timedOut := a.call("shell_exec", args{"command": "trap '' TERM; setsid sleep 602 & echo so far; sudo sleep 603", "timeout_ms": "1500"})
	assert.True(t, strings.HasPrefix(timedOut, "status: timeout\nso far\n"), timedOut)
	assert.False(t, running("sleep 60[23]"))
	o := m.try("exec", "--timeout=1500ms", "echo so far; sleep 604")
	assert.Equal(t, outcome{"so far\n", o.stderr, 124}, o)

	task := m.ctl("exec", "--background", "(setsid sleep 605 &); echo exited")
	assert.Equal(t, "exited", m.ctl("task", "output", task, "--follow"))
	assert.Contains(t, a.call("shell_list", nil), task+"  background  exited, children running")
	assert.Equal(t, "task stopped", a.call("shell_task_stop", args{"task_id": task}))
	assert.False(t, running("sleep 605"))
	assert.True(t, running("sleep 601"), "another command's child")
	m.sh(env, "sudo kill 1; sudo kill -HUP 1; sudo kill -9 1")
	assert.True(t, running("sleep 601"), "the guest shrugs signals off")
}

func TestLimitsSpareTheRestOfTheWorkspace(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	m.ctl("profiles", "set", "tight", "--memory=128M", "--processes=100", "--cpus=0.5", "--disk=100M", "--max-envs=1")
	m, env := workspace(t, "--profile=tight")
	a := m.agent()
	server := m.ctl("exec", "--background", "sleep 600")
	killed := a.exec(`echo start; python3 -c 'x = b"x" * (1 << 30)'`)
	assert.Equal(t, "137", field(t, killed, "exit_code"))
	assert.Contains(t, field(t, killed, "ended"), "out of memory")
	assert.NotContains(t, a.exec("kill -9 $$"), "memory")

	assert.Contains(t, a.call("shell_exec", args{"command": `python3 -c '
import os, time
n = 0
try:
    while os.fork(): n += 1
except OSError: print("stopped in", "time" if n < 100 else n, flush=True)
time.sleep(60)'`, "timeout_ms": 4000}), "stopped in time")
	assert.Contains(t, a.exec("head -c 200M /dev/zero >big"), "Disk quota exceeded")
	m.sh(env, "rm big")
	assert.Equal(t, "running", items[struct{ State string }](m, "task", "list")[0].State, server)
	assert.Contains(t, m.refused("QUOTA_EXCEEDED", "env", "create", "--profile=tight").Message, "1 of the 1")
	assert.Contains(t, a.call("profiles_list", nil), "tight  0.5 CPU  128 MiB memory  100 MiB disk  envs=1/1  sleeps after 15m0s idle")
}

func TestWorkspacesAreIsolated(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	assert.Equal(t, "0 1879048192 16777216", m.sh(env, "echo $(cat /proc/self/uid_map)"))
	assert.Equal(t, "2", m.sh(env, "awk '/^Seccomp:/ {print $2}' /proc/self/status"))
	assert.Equal(t, "/.meshd/meshd-guest", m.sh(env, "cut -d '' -f1 /proc/1/cmdline"))
	assert.Equal(t, "0 root", m.sh(env, "echo $(sudo id -u) $(stat -c %U /usr/bin/sudo)"))
	own, err := os.Readlink("/proc/self/ns/net")
	require.NoError(t, err)
	assert.NotEqual(t, own, m.sh(env, "readlink /proc/self/ns/net"))
	for _, forbidden := range []string{
		"unshare --user true", "sudo unshare --mount true", "sudo mount -t tmpfs x /mnt", "sudo mknod /tmp/disk b 254 0",
		"echo 9 | sudo tee /proc/sys/user/max_user_namespaces", "echo | sudo tee /.meshd/meshd-guest",
		"cd /sys/fs/cgroup; cd pids; echo max | sudo tee pids.max",
		// keyctl, which would reach the keyring of the node itself.
		`sudo python3 -c 'import ctypes, sys; sys.exit(ctypes.CDLL(None).syscall({"x86_64": 250, "aarch64": 219}[__import__("os").uname().machine], 0, -3, 1) < 0)'`,
		// clone3, which seccomp lets through, asked for a user namespace.
		`sudo python3 -c 'import ctypes, sys; a = (ctypes.c_uint64 * 8)(0x10000000, 0, 0, 0, 17); sys.exit(ctypes.CDLL(None).syscall(435, a, 64) < 0)'`,
		`python3 -c 'import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect("\0meshd-guest"); sys.exit(s.recv(1) == b"")'`,
	} {
		assert.NotZero(t, m.try("exec", forbidden).code, forbidden)
	}
}

func TestLongOutputIsPaged(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	a := m.agent()
	summary := a.exec("seq 20000; echo done >&2")
	assert.Less(t, len(summary), 10<<10)
	assert.Less(t, strings.Count(summary, "\n"), 256)
	assert.Regexp(t, `(?s)^status: completed\n1\n2\n.*left out.*\n20000\nstderr: done\nexit_code: 0\ntruncated: showing \d+ of 20001 lines\n`, summary)
	assert.Regexp(t, `^status: completed\n1\n2\n\[….*\]\n100\nexit_code: 0\ntruncated: showing 3 of 100 lines\n`, a.call("shell_exec", args{"command": "seq 100", "head_lines": 2, "tail_lines": 1}))
	assert.Equal(t, "1\n2\n99999\n100000", m.ctl("exec", "--head=2", "--tail=2", "seq 100000"))

	t.Log("a cursor reads every line once")
	task := field(t, a.call("shell_exec", args{"command": "for i in 1 2 3; do seq -f '€%g' ${i}001 ${i}999; sleep 0.1; done", "run_in_background": "true"}), "task_id")
	var lines []string
	for cursor, page := "0", ""; !strings.Contains(page, "exit_code: 0"); cursor = field(t, page, "cursor") {
		page = a.call("shell_task_output", args{"task_id": task, "cursor": cursor, "wait_ms": 10000})
		for line := range strings.Lines(page) {
			if strings.HasPrefix(line, "€") {
				lines = append(lines, line)
			}
		}
	}
	require.Len(t, lines, 3*999)
	assert.Equal(t, []string{"€1001\n", "€2001\n", "€3999\n"}, []string{lines[0], lines[999], lines[3*999-1]})

	t.Log("a log keeps its two ends, and counts the rest")
	flood := m.ctl("exec", "--background", "echo first; yes | head -c 200M; echo last")
	a.call("shell_task_output", args{"task_id": flood, "wait_ms": 40000})
	kept := data[struct {
		Stdout       string
		DroppedBytes int
	}](m, "task", "output", flood)
	assert.Equal(t, 200<<20+len("first\nlast\n"), len(kept.Stdout)+kept.DroppedBytes)
	assert.True(t, strings.HasPrefix(kept.Stdout, "first\n") && strings.HasSuffix(kept.Stdout, "y\nlast\n"))
	assert.Less(t, data[struct{ MemoryBytes int }](m, "env", "stats").MemoryBytes, 96<<20)
}

func TestExecBehavesLikeSSHInAPipe(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	const size = 40 << 20
	echoed := m.pipe(randomBytes(size), "exec", "cat; exit 9")
	assert.Equal(t, 9, echoed.code)
	assert.Empty(t, echoed.stderr)
	assert.Equal(t, digest(t, randomBytes(size)), digest(t, strings.NewReader(echoed.stdout)))
	assert.Equal(t, outcome{"", "", 0}, m.pipe(randomBytes(size), "exec", "true"), "stdin need not be read")

	t.Log("a closed stdout ends the command")
	m.ctl("exec", "--interactive", "cat")
	for _, command := range []string{"exec yes", "sleep 0.3; exec yes"} {
		assert.Equal(t, "y", m.local("meshctl exec -n '"+command+"' | head -1"))
		assert.Equal(t, "cat", m.sh(env, "ps -eo comm | grep -x -e yes -e cat"))
	}
	assert.Equal(t, "141", m.local(`{ sleep 0.3; meshctl exec -n -o json true 2>said || echo $? >>said; } | true; cat said`))
	assert.Equal(t, "20000001", m.local(`meshctl code run -l python -c 'print("x" * 20_000_000)' | { sleep 1; wc -c; }`), "a slow reader loses nothing")

	t.Log("Ctrl-C reaches the command")
	cmd := m.meshctl("exec", "trap 'echo caught; exit 5' INT; touch ready; while :; do sleep 0.05; done")
	wait := background(t, cmd)
	m.awaitFile(env, "ready")
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	assert.Equal(t, outcome{"caught\n", "", 5}, wait())

	t.Log("scripts get JSON")
	r := parseReport[struct {
		Stdout, Stderr string
		ExitCode       int
	}](t, m.try("exec", "-o", "json", "echo out; echo err >&2; exit 7"))
	assert.Equal(t, "failed REMOTE_FAILED {out\n err\n 7}", fmt.Sprint(r.Status, " ", r.Failure.Code, " ", r.Data))
	var events []string
	for line := range strings.Lines(m.ctl("exec", "--stream", "-o", "ndjson", `printf '\342'; sleep 0.3; printf '\202\254'`)) {
		var e struct {
			SchemaVersion, Type string
			Data                struct{ Chunk string }
		}
		require.NoError(t, json.Unmarshal([]byte(line), &e))
		assert.Equal(t, "meshctl.events.v1", e.SchemaVersion)
		events = append(events, e.Type+":"+e.Data.Chunk)
	}
	assert.Equal(t, []string{"started:", "stdout:€", "completed:"}, events)
}

func TestTempWorkspacesAreCleanedUp(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", slim())
	count := func() int {
		return len(items[envRow](m, "env", "list")) + len(items[envRow](m, "env", "list", "--deleted"))
	}
	assert.Equal(t, "hi", m.ctl("exec", "--temp", "echo hi"))
	assert.Equal(t, 3, m.try("exec", "--temp", "exit 3").code)
	cmd := m.meshctl("exec", "--temp", "touch ready; sleep 600")
	wait := background(t, cmd)
	eventually(t, 20*time.Second, "the workspace", func() bool { return count() == 1 })
	m.awaitFile(items[envRow](m, "env", "list")[0].Id, "ready")
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	assert.Equal(t, 130, wait().code)
	assert.Zero(t, count())
	assert.Contains(t, m.try("exec", "--temp", "--cleanup=success", "false").stderr, "kept the workspace temp-")
	assert.Equal(t, 1, count())
	m.refused("NO_ENV_SELECTED", "exec", "true")
}

func TestACallThatOutlastsTheClientBecomesATask(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	began := time.Now()
	answer := a.call("shell_exec", args{"command": "echo early; until [ -e go ]; do sleep 0.2; done; echo late", "timeout_ms": 600000})
	assert.Less(t, time.Since(began), 50*time.Second)
	assert.True(t, strings.HasPrefix(answer, "status: running\n"), answer)
	assert.Contains(t, answer, "\nearly")
	m.sh(env, "touch go")
	assert.Equal(t, "status: completed\nearly\nlate\nexit_code: 0", a.call("shell_task_output", args{"task_id": field(t, answer, "task_id"), "wait_ms": 10000}))
}
