//go:build linux

package journeys

import (
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type runRow struct {
	Id, Conversation, State, Env, Text, Summary, Failure string
	Question                                             struct{ Text string }
	Usage                                                struct{ InputTokens, OutputTokens int }
	Events                                               []struct{ Kind, Text string }
}

func (r runRow) said(kind string) (text string) {
	for _, e := range r.Events {
		if e.Kind == kind {
			text += e.Text
		}
	}
	return text
}

func (m *machine) startRun(prompt string, flags ...string) runRow {
	m.t.Helper()
	return data[runRow](m, append([]string{"agent", "run", "--detach", prompt}, flags...)...)
}

func (m *machine) awaitRun(run runRow, state string) (now runRow) {
	m.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if now = data[runRow](m, "agent", "output", run.Id); now.State == state {
			return now
		}
		require.True(m.t, time.Now().Before(deadline) && slices.Contains([]string{"queued", "starting", "running", "waiting"}, now.State), "waiting for %s: %+v", state, now)
	}
}

// agentProgram is the path of what one of the pinned npm packages runs.
func agentProgram(t testing.TB, name string) string {
	arch := map[string]string{"amd64": "x64", "arm64": "arm64"}[runtime.GOARCH]
	found, _ := filepath.Glob(testdata(t, "agents/node_modules/"+map[string]string{
		"claude": "@anthropic-ai/claude-code-linux-" + arch + "/claude", "codex": "@openai/codex-linux-" + arch + "/vendor/*/bin/codex", "opencode": "opencode-linux-" + arch + "/bin/opencode",
	}[name]))
	require.Len(t, found, 1)
	return found[0]
}

func TestTheRealAgents(t *testing.T) {
	t.Parallel()
	n := newInternet(t)
	n.web(publicIP, &scriptedModel{}, "api.anthropic.com", "api.openai.com")
	rack := n.rack().start("up", "--name=rack", "--member=alice", full(), "--storage=btrfs")
	laptop := rack.admit(n.add("laptop"), "")
	for _, provider := range []string{"claude", "codex"} {
		require.Zero(t, laptop.pipe(strings.NewReader(dummyKey), "agent", "login", provider).code)
	}
	for provider, model := range map[string]string{"claude": "sonnet", "codex": "scripted", "opencode": "anthropic/claude-sonnet-4-5"} {
		t.Run(provider, func(t *testing.T) {
			m := laptop.in(t).with("MESHCTL_ENV=" + provider)
			m.ctl("env", "create", provider)
			m.sh(provider, "git init -q app")
			assert.Contains(t, m.refused("FILE_NOT_FOUND", "agent", "run", "--provider", provider, "hello").Hint, "npm install -g ")
			rack.in(t).ctl("cp", agentProgram(t, provider), provider+":/usr/local/bin/")
			assert.Regexp(t, `(?m)^`+provider+` +yes +yes +\S*(default|gpt|claude)`, m.ctl("agent", "providers"))

			t.Log("it edits a file with no approval")
			first := m.awaitRun(m.startRun("<<write /home/dev/app/note>>", "--cwd=app", "--model", model), "succeeded")
			assert.Equal(t, "done after write", first.Text)
			assert.Contains(t, first.said("file"), "note")
			assert.Contains(t, first.said("text"), first.Text)
			assert.Regexp(t, `note \| 1 \+`, first.Summary)
			assert.Positive(t, first.Usage.OutputTokens)
			assert.Contains(t, m.ctl("diff", "--run", first.Id), "+edited")
			pid := m.sh(provider, "pgrep -ox "+provider)

			t.Log("it is continued in the same process, and asks")
			for _, verdict := range []string{"--deny", "--allow"} {
				asking := m.awaitRun(m.startRun("<<run touch approved>>", "--continue", "--approval=read-only"), "waiting")
				assert.Regexp(t, "^run .*touch approved", asking.Question.Text)
				assert.Equal(t, "note", m.sh(provider, "ls app"))
				rack.in(t).ctl("agent", "reply", asking.Id, verdict)
				m.awaitRun(asking, "succeeded")
			}
			assert.Equal(t, "approved\nnote\n"+pid, m.sh(provider, "ls app; pgrep -ox "+provider))

			t.Log("it is cancelled, and its conversation goes on in a new process")
			sleeping := m.startRun("<<run touch begun; setsid sleep 601 & sleep 600>>", "--continue", "--approval=default")
			m.awaitFile(provider, "app/begun")
			assert.Equal(t, "cancelled", data[runRow](m, "agent", "cancel", sleeping.Id).State)
			assert.Empty(t, m.sh(provider, "pgrep -ax 'sleep|"+provider+"'; true"))
			assert.Equal(t, "done after write run run run say", m.awaitRun(m.startRun("<<say it>>", "--resume", first.Conversation), "succeeded").Text)

			t.Log("a note reaches it in the middle of a turn")
			noted := m.startRun("<<run touch again; sleep 2>>", "--continue")
			m.awaitFile(provider, "app/again")
			m.ctl("agent", "reply", noted.Id, "<<say noted>>")
			assert.Equal(t, "done after write run run run say run say", m.awaitRun(noted, "succeeded").Text)
			if provider == "claude" {
				asking := m.awaitRun(m.startRun("<<question Which colour?>>", "--continue", "--approval=full"), "waiting")
				assert.Equal(t, "Which colour?", asking.Question.Text)
				m.ctl("agent", "reply", asking.Id, "echoed-blue")
				assert.Contains(t, m.awaitRun(asking, "succeeded").Text, "echoed-blue")
			}
			m.ctl("agent", "undo", first.Id)
			assert.Empty(t, m.sh(provider, "ls app; grep -rlF "+dummyKey[:12]+" ~ /.meshd/runs 2>/dev/null; true"))
			assert.Equal(t, first.Text, data[runRow](m, "agent", "output", first.Id).Text, "its record outlasts its undoing")
			m.ctl("env", "delete", provider, "--purge")
		})
	}
}

func TestClaudeCodeUsesOurTools(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	model := &scriptedModel{}
	server := httptest.NewServer(model)
	defer server.Close()
	claude := func(args ...string) string {
		cmd := m.command(agentProgram(t, "claude"), args...)
		cmd.Env = []string{"HOME=" + filepath.Join(m.home(), env), "PATH=/usr/bin:/bin", "ANTHROPIC_API_KEY=" + dummyKey, "ANTHROPIC_BASE_URL=" + server.URL, "ENABLE_TOOL_SEARCH=false"}
		cmd.Dir = filepath.Join(m.home(), env)
		require.NoError(t, os.MkdirAll(cmd.Dir, 0o700))
		return m.must(cmd)
	}
	claude("mcp", "add", "meshd", "--", filepath.Join(bin, "meshctl"), "mcp", "--state-dir", m.dir, "-e", env)
	assert.Equal(t, "done after meshd echoed-dev\n", claude("-p", "<<meshd echo echoed-$USER>>", "--allowedTools=mcp__meshd"))
	assert.Equal(t, 40, strings.Count(strings.Join(model.tools.Load().([]string), " "), "mcp__meshd__"))
}

const scripted = "--acp-command=python3 /home/dev/acp.py"

func TestRunsQueueAndOutliveEverythingButAReboot(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack", slim(), "--storage=dir", "--max-runs=1")
	rack.addServer("rack2", "--storage=dir")
	rack.ctl("team", "create", "core")
	m, bob := rack.addDevice("laptop", ""), rack.addDevice("bobs", "--member bob --team core")
	m.ctl("profiles", "set", "drowsy", "--idle=1s")
	m.ctl("env", "create", "api", "--team=core", "--node=rack", "--profile=drowsy", "--replicas=0")
	m.ctl("cp", testdata(t, "acp.py"), ":")

	first := m.awaitRun(m.startRun("until [ -e /tmp/go ]; do sleep 0.05; done; echo one", scripted, "--key=k"), "running")
	assert.Equal(t, first.Id, m.startRun("until [ -e /tmp/go ]; do sleep 0.05; done; echo one", scripted, "--key=k").Id)
	m.refused("CONFLICT", "agent", "run", "other", scripted, "--key=k")
	m.local("echo attached >file")
	second := m.startRun("cat", scripted, "--attach=file")
	m.down()
	rack.kill()
	rack.start("up")
	time.Sleep(2500 * time.Millisecond)
	eventually(t, 20*time.Second, "the host", func() bool { return bob.state("api") == "running" })
	bob.refused("LEASE_HELD", "exec", "-e", "api", "true")
	assert.Equal(t, []runRow{{Id: second.Id, Conversation: second.Conversation, State: "queued", Env: "api"}}, items[runRow](bob, "agent", "list", "--state=queued"))
	m.start("up").sh("api", "touch /tmp/go")
	assert.Equal(t, "attached", m.awaitRun(second, "succeeded").Text)
	assert.Equal(t, "one", m.awaitRun(first, "succeeded").Text)
	eventually(t, 10*time.Second, "the lease to be free", func() bool { return bob.try("exec", "-e", "api", "true").code == 0 })

	t.Log("waiting stops the clock, takes no place in the queue, and approves nothing")
	asking := m.awaitRun(m.startRun("ask", scripted, "--timeout=6s", `--notify=echo "$MESHD_RUN_STATE $MESHD_RUN_QUESTION" >>/tmp/told`), "waiting")
	m.awaitRun(m.startRun("sleep 600", scripted, "--timeout=6500ms"), "timed_out")
	bob.refused("LEASE_HELD", "agent", "reply", asking.Id, "--allow")
	m.refused("INVALID_ARGUMENT", "agent", "reply", asking.Id, "sure")
	m.ctl("agent", "reply", asking.Id, "--deny")
	assert.Equal(t, "no", m.awaitRun(asking, "succeeded").Text)
	assert.Equal(t, "waiting use the web", m.sh("api", "head -1 /tmp/told"))
	assert.Equal(t, "yes", m.awaitRun(m.startRun("ask", scripted, "--approval=full"), "succeeded").Text)

	t.Log("outsized output and a crash")
	flood := m.awaitRun(m.startRun("flood", scripted), "succeeded")
	assert.Equal(t, "survived", flood.Text)
	assert.Len(t, flood.said("text"), 20000+len("survived"))
	assert.Contains(t, flood.said("output"), "trimmed")
	crash := m.try("agent", "run", "--acp-command=echo broken >&2; exit 3", "hello")
	assert.Equal(t, 255, crash.code)
	assert.Contains(t, crash.stdout, "failed: the agent has exited with 3: broken")

	t.Log("a reboot interrupts a run, and the next of its conversation starts by itself")
	cut := m.awaitRun(m.startRun("sleep 600", scripted), "running")
	queued := m.startRun("echo after", "--resume", cut.Conversation)
	rack.must(rack.command(rack.meshd, "down", "--all"))
	rack.start("up")
	eventually(t, 30*time.Second, "the queued run", func() bool { return len(items[runRow](rack, "agent", "list", "--state=interrupted")) == 1 })
	assert.Equal(t, "after", rack.awaitRun(queued, "succeeded").Text)

	t.Log("forks are spread over the hosts, and a forced lease ends a run")
	eventually(t, 20*time.Second, "both hosts", func() bool { return !strings.Contains(m.ctl("ping")+rack.ctl("ping"), "no answer") })
	forks := items[runRow](m, "agent", "run", "--fork=2", "--key=f", scripted, "uname -n")
	for i, node := range []string{"rack", "rack2"} {
		assert.Equal(t, forks[i].Env, m.awaitRun(forks[i], "succeeded").Text)
		assert.Equal(t, node, data[envRow](m, "env", "status", forks[i].Env).Node)
	}
	assert.Equal(t, forks[1].Id, items[runRow](m, "agent", "run", "--fork=2", "--key=f", scripted, "uname -n")[1].Id)
	his := bob.awaitRun(bob.startRun("sleep 600", scripted, "-e", "api"), "running")
	m.ctl("lease", "acquire", "api", "--force")
	assert.Empty(t, m.sh("api", "pgrep -x sleep; true"))
	bob.awaitRun(his, "interrupted")
}

func TestChat(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m.ctl("cp", testdata(t, "acp.py"), ":")
	s := m.onScreen("meshctl agent chat '" + scripted + "'; meshctl agent chat --continue")
	say := func(line, want string) {
		s.tmux("send-keys", "-l", line)
		s.tmux("send-keys", "Enter")
		s.await(want)
	}
	s.await("Ctrl-C ends its turn")
	say(`echo one$((1))\`, "echo one")
	say("echo two$((2))", "one1\ntwo2\n>")
	say("ask", "? use the web\nallow? y, n")
	say("y", "yes\n>")
	say("/attach /etc/debian_version", "")
	say("wc -l", "1 /var/tmp/meshd-attachments/")
	s.await("0/debian_version\n>")
	say("touch begun; sleep 600", "…")
	m.awaitFile(env, "begun")
	s.tmux("send-keys", "C-c")
	s.await("cancelled: alice has cancelled it")
	say("/usage", "0 tokens in")
	say("/exit", "comes back to this.\nEnter sends")
	s.await("its turn.\n> touch begun; sleep 600\n begun | 0\n")
}

func TestTheBrowser(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", "--storage=dir")
	m.ctl("image", "import", filepath.Join(bin, "browser.tar"), "--name=browser")
	m.ctl("env", "create", "web", "--image=browser")
	type urls struct{ URL, DevTools string }
	got := data[urls](m, "browser")
	assert.Equal(t, got, data[urls](m, "browser"))
	remote, cancel := chromedp.NewRemoteAllocator(t.Context(), got.DevTools, chromedp.NoModifyURL)
	defer cancel()
	tab, closeTab := chromedp.NewContext(remote, chromedp.WithErrorf(func(string, ...any) {}))
	defer closeTab()
	require.NoError(t, chromedp.Run(tab, chromedp.Navigate("data:text/html,<body bgcolor=ff00ff>"), page.BringToFront()))
	watcher := newBrowser(t, nil)
	watcher.open(got.URL)
	eventually(t, 40*time.Second, "the page to show over VNC", func() bool {
		pixel, _ := watcher.tryEval(`[...document.querySelectorAll("canvas")].map(c => c.getContext("2d").getImageData(300, 300, 1, 1).data.map(n => n > 127).join(""))`)
		return strings.Contains(pixel, "1011")
	})
}

func TestARunThatIsQueuedStartsNoWorkspaceForItsNewOwner(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", slim(), "--storage=dir", "--max-runs=1")
	bob := m.addDevice("bobs", "--member bob")
	m.ctl("env", "create", "gift")
	m.ctl("cp", testdata(t, "acp.py"), ":")
	m.awaitRun(m.startRun("sleep 600", scripted), "running")
	m.startRun("true", scripted)
	m.ctl("env", "transfer", "gift", "--member=bob")
	eventually(t, 20*time.Second, "both runs to end", func() bool { return len(items[runRow](bob, "agent", "list", "--state=interrupted")) == 2 })
	eventually(t, 20*time.Second, "the workspace to stop", func() bool { return bob.state("gift") == "stopped" })
}

func TestAnAgentThatReadsNothingCanBeCancelled(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m.ctl("cp", testdata(t, "acp.py"), ":")
	// The prompt is more than a pipe holds.
	run := m.startRun(strings.Repeat("x", 100_000), scripted+" deaf")
	m.awaitFile(env, "deaf")
	m.ctl("agent", "cancel", run.Id)
	m.awaitRun(run, "cancelled")
}
