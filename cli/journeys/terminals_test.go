//go:build linux

package journeys

import (
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (a *agent) open(command string) string {
	a.t.Helper()
	return a.call("shell_exec", args{"command": command, "interactive": true})
}

func TestInputWaitIsRightForRealPrograms(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m.sh(env, `seq 500 >numbers; git init -q repo; cd repo; echo a >f; git add f; git -c user.name=n -c user.email=e commit -qm one; echo b >f`)
	shared := m.agent()
	// Each answer takes a moment to come, so a reply that returned early would lack it.
	for _, c := range []struct{ command, shows, prompt, keys, answer string }{
		{"python3", ">>>", "interactive", "import time; time.sleep(0.3); 6 * 7\r", "\n42\n>>>"},
		{"node", ">", "interactive", "for (const t = Date.now(); Date.now() < t + 300;); 6 * 7\r", "\n42\n>"},
		{"sqlite3", "sqlite>", "interactive", "with recursive n(i) as (values(1) union all select i + 1 from n where i < 420000) select count(*) from n;\r", "\n420000\nsqlite>"},
		{"bash", "dev@" + env, "interactive", "sleep 0.3; echo $((6 * 7))\r", "\n42\ndev@"},
		{"vim numbers", "1\n2\n3\n", "interactive", "G", "499\n500\n"},
		{"less numbers", "1\n2\n3\n", "interactive", "G", "500\n(END)"},
		{"top", "load average", "interactive", "h", "Help for Interactive Commands"},
		{"cd repo; git add -p", "Stage this hunk", "confirmation", "y\r", "exit_code: 0"},
		{`python3 -c 'import getpass; print(len(getpass.getpass()))'`, "Password:", "password", "secret\r", "Password:\n6\nexit_code: 0"},
		{`sudo sh -c 'printf "Go on? [Y/n] "; read x; sleep 0.3; echo "got $x"; read y'`, "Go on?", "confirmation", "y\r", "\ngot y\n"},
		{`sudo python3 -c 'import getpass; print(len(getpass.getpass()))'`, "Password:", "password", "secret\r", "Password:\n6\nexit_code: 0"},
		{"sudo python3 -q", ">>>", "interactive", "import time; time.sleep(0.3); 6 * 7\r", "\n42\n>>>"},
		{"sudo -u nobody sudo -k true; echo 'nobody ALL=(ALL) ALL' | sudo tee /etc/sudoers.d/n >/dev/null", "assword", "password", "\x03", "status: completed"},
		{"script -qc 'python3 -q' /dev/null", ">>>", "interactive", "import time; time.sleep(0.3); 6 * 7\r", "\n42\n>>>"},
		{"cat | tr a-z A-Z", "", "interactive", "quiet\r", "quiet\nQUIET\n"},
		{`cat | while read l; do t=${EPOCHREALTIME/./}; while ((${EPOCHREALTIME/./} < t + 30000)); do :; done; echo "got $l"; done`, "", "interactive", "it\r", "it\ngot it\n"},
		{"yes >/dev/null & cat", "", "interactive", "again\r", "again\nagain\n"},
	} {
		t.Run(c.command[:min(len(c.command), 24)], func(t *testing.T) {
			a := shared.in(t)
			opened := a.open(c.command)
			require.True(t, strings.HasPrefix(opened, "status: awaiting_input\n"), opened)
			assert.Contains(t, opened, c.shows)
			assert.Equal(t, c.prompt, field(t, opened, "prompt_type"))
			reply := a.call("shell_send_raw", args{"input": c.keys})
			assert.Contains(t, reply, c.answer)
			assert.NotContains(t, reply, "status: running")
			a.call("shell_task_stop", args{"task_id": field(t, opened, "session_id")})
		})
	}
	for _, command := range []string{
		"printf '>>> '; sleep 60", "printf 'Password: '; while :; do :; done", "sleep 60 | cat", `sudo sh -c 'printf "? "; sleep 60'`,
		`node -e 'process.stdout.write("> "); require("http").createServer().listen(0)'`,
		`python3 -c 'import select, os; print(">>> "); select.select([os.pipe()[0]], [], [])'`,
	} {
		t.Run("busy "+command[:min(len(command), 24)], func(t *testing.T) {
			a := shared.in(t)
			opened := a.call("shell_exec", args{"command": command, "interactive": true, "timeout_ms": 1200})
			assert.True(t, strings.HasPrefix(opened, "status: running\n"), opened)
			assert.Equal(t, "false", field(t, opened, "input_wait"))
			eventually(t, 10*time.Second, "Ctrl-C to end it", func() bool { return strings.HasPrefix(a.call("shell_interrupt", nil), "status: completed") })
		})
	}
}

func TestRepliesNeverComeEarly(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	a := m.agent()
	for _, command := range []string{"python3 -q", "sudo python3 -q", "node"} {
		a.open(command)
		for i := range 150 {
			require.Contains(t, a.call("shell_provide_input", args{"input": fmt.Sprint(i, " + 100000")}), fmt.Sprintf("\n%d\n>", i+100000), command)
		}
	}
}

func TestKeysAfterAResizeAreNotLostInTheRedraw(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	m.sh(env, `cat >redraw.py <<'E'
import signal, termios, time
signal.signal(signal.SIGWINCH, lambda *_: (time.sleep(0.2), termios.tcflush(0, termios.TCIFLUSH)))
print("got", input())
E`)
	a.open("python3 redraw.py")
	a.call("shell_resize", args{"columns": 80, "rows": 24})
	assert.Contains(t, a.call("shell_provide_input", args{"input": "keys"}), "got keys\n")

	a.open("vim")
	for i := range 50 {
		a.call("shell_resize", args{"columns": 80, "rows": 24 + i%2})
		require.Contains(t, a.call("shell_send_raw", args{"input": fmt.Sprintf(":echo %d + 1000\r", i)}), fmt.Sprint(i+1000))
	}
}

func TestTerminalsBehaveAsRealOnes(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	a.refused("TASK_NOT_FOUND", "shell_provide_input", args{"input": "x"})
	a.refused("INVALID_ARGUMENT", "shell_exec", args{"command": "true", "interactive": true, "run_in_background": true})

	m.sh(env, `cat >query.py <<'E'
import os, select, time, tty
tty.setraw(0)
os.write(1, b"ab\x1b["); time.sleep(0.1); os.write(1, b"6n")
answer = os.read(0, 99)
time.sleep(0.3)
os.write(1, b" %r again=%r" % (answer, select.select([0], [], [], 0)[0]))
E`)
	assert.Contains(t, a.open("python3 query.py"), `ab b'\x1b[1;3R' again=[]`)

	first := field(t, a.open("wc -c"), "session_id")
	assert.Contains(t, a.refused("TOO_LARGE", "shell_provide_input", args{"input": strings.Repeat("x", 10000)}), "4095 bytes")
	a.open("bash")
	assert.Contains(t, a.call("shell_provide_input", args{"input": "echo " + strings.Repeat("x", 10000) + " | wc -c"}), "\n10001\n", "a program that reads keys takes any length")
	assert.Equal(t, "resized: 77x21", a.call("shell_resize", args{"columns": "77", "rows": 21}))
	assert.Contains(t, a.call("shell_provide_input", args{"input": "clear; stty size; seq 30"}), "21 77\n1\n2\n", "what scrolled off is shown")
	a.refused("INVALID_ARGUMENT", "shell_resize", args{"columns": 1001, "rows": 21})
	assert.Contains(t, a.call("shell_send_raw", args{"input": "abc\r\x04", "session_id": first}), "abc\n4\nexit_code: 0")

	assert.Contains(t, m.ctl("input", "echo $((6 * 7))"), "\n42\n")
	m.ctl("resize", "90", "30")
	m.ctl("exec", "--interactive", "cat")
	m.refused("AMBIGUOUS", "interrupt")
}

// screen is a real terminal, in tmux, with a person's meshctl in it.
type screen struct {
	m      *machine
	socket string
}

func (m *machine) onScreen(command string) screen {
	s := screen{m.with("PATH=" + bin + ":/usr/bin:/bin"), filepath.Join(m.t.TempDir(), "s")}
	s.tmux("-u", "-f", "/dev/null", "new-session", "-d", "-x100", "-y30", "sh", "-c", command+"; echo ended with $?; sleep 600")
	m.t.Cleanup(func() { s.tmux("kill-server") })
	return s
}

func (s screen) tmux(args ...string) string {
	return s.m.must(s.m.command("tmux", append([]string{"-S", s.socket}, args...)...))
}

func (s screen) await(text string) {
	s.m.t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !strings.Contains(s.tmux("capture-pane", "-p"), text); time.Sleep(30 * time.Millisecond) {
		require.True(s.m.t, time.Now().Before(deadline), "waiting for %q on:\n%s", text, s.tmux("capture-pane", "-p"))
	}
}

func TestConnectAndWatch(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	a.exec("echo from-before-$((1 + 1))")
	watcher := m.onScreen("meshctl watch --typing-delay 1ms")
	watcher.await("alice$ echo from-before-$((1 + 1))\nfrom-before-2")

	person := m.onScreen("meshctl connect")
	person.await("dev@" + env)
	person.tmux("send-keys", "stty size", "Enter")
	person.await("30 100")
	watcher.await("30 100")
	person.tmux("resize-window", "-x90", "-y25")
	person.tmux("send-keys", `until [ "$(stty size)" = "25 90" ]; do sleep 0.1; done; echo re$((1))sized; sleep 600`, "Enter")
	person.await("re1sized")
	person.tmux("send-keys", "C-c")
	person.tmux("send-keys", `printf '\033[6n'; read -srd R a; read -st 1 -rd R b; echo "once:${a:+yes} twice:${b:-no}"; exit 3`, "Enter")
	person.await("once:yes twice:no")
	person.await("ended with 3")

	t.Log("a person joins the agent's terminal, and leaves it running")
	session := field(t, a.open("python3 -q"), "session_id")
	a.call("shell_provide_input", args{"input": "x = 6"})
	person = m.onScreen("meshctl connect --session " + session)
	person.await(">>> x = 6")
	person.tmux("send-keys", "y = x * 7; 'do' + 'ne'", "Enter")
	person.await("'done'")
	person.tmux("send-keys", "C-]")
	person.await("left it running")
	assert.Contains(t, a.call("shell_provide_input", args{"input": "y"}), "\n42\n")

	t.Log("a watcher that has stopped reading slows nothing")
	stalled := m.meshctl("watch")
	background(t, stalled)
	a.exec("sleep 0.5")
	require.NoError(t, stalled.Process.Signal(syscall.SIGSTOP))
	assert.Equal(t, "0", field(t, a.exec("head -c 50M /dev/zero | tr '\\0' x"), "exit_code"))
}
