//go:build linux

package journeys

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// teamOfThree is a host, and devices of alice, bob and carol, who share the workspace api.
func teamOfThree(t *testing.T, deviceFlags ...string) (rack, alice, bob, carol *machine) {
	rack = found(t, "rack", slim(), "--storage=dir")
	rack.ctl("team", "create", "core")
	rack.ctl("env", "create", "api", "--team=core")
	device := func(name, invite string) *machine {
		m := rack.addDevice(name, invite, deviceFlags...)
		m.env = append(m.env, "MESHCTL_ENV=api")
		return m
	}
	return rack, device("alices", ""), device("bobs", "--member bob --team core"), device("carols", "--member carol --team core")
}

func (m *machine) holder() string {
	m.t.Helper()
	for _, lease := range items[leaseRow](m, "lease", "list") {
		if lease.Env == "api" {
			return lease.Holder
		}
	}
	return ""
}

func TestBridgesHoldLeasesByThemselves(t *testing.T) {
	rack, alice, bob, _ := teamOfThree(t, "--hold-ttl=2s", "--hold-idle=4s")
	rack.ctl("env", "create", "other", "--team=core")
	first, second, bobs := alice.agent(), alice.agent(), bob.agent()
	first.call("file_list", nil)
	assert.Empty(t, bob.holder(), "looking takes no lease")
	first.call("file_write", args{"path": "note", "content": "hi"})
	assert.Regexp(t, `alice holds the lease of api until 20\d\d-`, bobs.refused("LEASE_HELD", "shell_exec", args{"command": "true"}))
	assert.Equal(t, "hi", bobs.call("file_read", args{"path": "note"}))
	bobs.call("shell_exec", args{"command": "true", "environment": "other"})

	t.Log("one member's holds never release each other")
	second.exec("true")
	alice.ctl("lease", "acquire", "api")
	token := items[leaseRow](bob, "lease", "list")[0].Token
	require.NoError(t, first.session.Close())
	assert.Contains(t, alice.ctl("lease", "release", "api"), "held by alice")
	alice.sh("api", "true")
	second.exec("sleep 2.5")
	assert.Equal(t, token, items[leaseRow](bob, "lease", "list")[0].Token, "renewed past its time to live")

	require.NoError(t, second.bridge.Process.Kill())
	took := eventually(t, time.Second, "bob to get in after a bridge is killed", func() bool { return bob.try("exec", "true").code == 0 })
	t.Logf("the next member got in %s after the kill", took.Round(time.Millisecond))

	t.Log("a hold ends when it is idle, when it is released, and when its machine vanishes")
	bobs.exec("true")
	assert.Greater(t, eventually(t, 15*time.Second, "the idle bridge to let go", func() bool { return alice.holder() == "" }), 3*time.Second)
	bobs.exec("true")
	assert.Equal(t, "lease: free", bobs.call("env_lease", args{"action": "release"}))
	bobs.exec("true")
	bob.signal(syscall.SIGSTOP)
	eventually(t, 10*time.Second, "the hold to expire", func() bool { return alice.try("lease", "acquire", "api").code == 0 })
	bob.signal(syscall.SIGCONT)
	bobs.refused("LEASE_HELD", "shell_exec", args{"command": "touch late"})
	assert.Equal(t, "note", alice.sh("api", "ls"))
}

func TestTheFormerHolderIsCutOffBeforeTheNextIsServed(t *testing.T) {
	t.Parallel()
	_, alice, bob, carol := teamOfThree(t)
	server := bob.ctl("exec", "--background", "sleep 700")
	session := data[struct{ TaskId string }](bob, "exec", "--interactive", "cat").TaskId
	command := background(t, bob.meshctl("exec", "setsid sh -c 'while :; do echo bob >>log; done' & sleep 600"))
	bob.awaitFile("api", "log")
	assert.Equal(t, "bob", carol.holder(), "a lone exec holds the lease while it runs")

	big := filepath.Join(t.TempDir(), "big")
	require.NoError(t, os.WriteFile(big, nil, 0o600))
	require.NoError(t, os.Truncate(big, 4<<30))
	copying := bob.meshctl("cp", big, ":big")
	upload := background(t, copying)
	eventually(t, 20*time.Second, "the upload to begin", func() bool { return strings.Contains(bob.ctl("file", "list"), ".meshd-partial") })
	require.NoError(t, copying.Process.Signal(syscall.SIGSTOP))

	carol.refused("NOT_ALLOWED", "lease", "acquire", "api", "--force")
	taken := alice.try("lease", "acquire", "api", "--force")
	require.Zero(t, taken.code, taken.stderr)
	assert.Contains(t, taken.stderr, "still running from an earlier lease: "+server+" of bob: sleep 700")
	assert.Equal(t, "alice", alice.sh("api", "echo alice >>log; sleep 0.3; tail -1 log"))
	assert.Contains(t, command().stderr, "lease passed to another holder")
	require.NoError(t, copying.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, 4, upload().code)
	bob.refused("LEASE_HELD", "input", "--session", session, "late")
	alice.sh("api", "test ! -e big && pgrep -fx 'sleep 700'")

	alice.ctl("lease", "release", "api")
	assert.Contains(t, carol.agent().exec("true"), "note: still running from an earlier lease: "+server)
}

func TestWaitersAreServedInOrder(t *testing.T) {
	t.Parallel()
	rack, alice, bob, carol := teamOfThree(t)
	dave := rack.addDevice("daves", "--member dave --team core")
	waiting := func(want ...string) {
		t.Helper()
		eventually(t, 10*time.Second, "the queue", func() bool {
			return strings.Join(items[leaseRow](rack, "lease", "list")[0].Waiting, ",") == strings.Join(want, ",")
		})
	}
	alice.ctl("lease", "acquire", "api")
	impatient := dave.meshctl("lease", "acquire", "api", "--wait")
	background(t, impatient)
	waiting("dave")
	carols := background(t, carol.meshctl("lease", "acquire", "api", "--wait", "--ttl=2s"))
	waiting("dave", "carol")
	bobs := background(t, bob.meshctl("lease", "acquire", "api", "--wait"))
	waiting("dave", "carol", "bob")
	require.NoError(t, impatient.Process.Kill())
	waiting("carol", "bob")

	released := time.Now()
	alice.ctl("lease", "release", "api")
	alice.refused("LEASE_HELD", "exec", "true")
	assert.Contains(t, carols().stdout, "held by carol")
	assert.Contains(t, bobs().stdout, "held by bob")
	assert.Greater(t, time.Since(released), 2*time.Second, "carol had her time")
	carol.refused("LEASE_NOT_HELD", "lease", "heartbeat", "api")
}

func TestRemovalCutsStreamsAndFreesLeases(t *testing.T) {
	rack, alice, bob, carol := teamOfThree(t)
	erin := rack.addDevice("erins", "--member erin")
	erin.refused("NOT_ALLOWED", "team", "accept", "core")
	bob.ctl("team", "invite", "core", "erin")
	assert.Contains(t, erin.ctl("team", "members", "core"), "erin   invited")
	erin.refused("ENV_NOT_FOUND", "exec", "-e", "api", "true")
	erin.ctl("team", "accept", "core")
	assert.Equal(t, "api", items[envRow](erin, "team", "envs", "core")[0].Name)

	for m, removal := range map[*machine]string{bob: "member remove bob", carol: "node remove carols", erin: "team remove core erin"} {
		m.ctl("lease", "acquire", "api")
		wait := background(t, m.meshctl("exec", "-e", "api", "touch "+m.name+"; sleep 600"))
		alice.awaitFile("api", m.name)
		alice.ctl(strings.Fields(removal)...)
		began := time.Now()
		assert.Empty(t, alice.holder())
		assert.NotZero(t, wait().code)
		t.Logf("%s: the stream ended after %s", removal, time.Since(began).Round(time.Millisecond))
		assert.Less(t, time.Since(began), time.Second, removal)
		alice.sh("api", "! pgrep -x sleep")
	}
	bob.refused("NOT_A_MEMBER", "env", "list")
	bob.down()
	bob.failsWith("NOT_A_MEMBER", bob.startCommand("up"))
	bob.must(bob.command(bob.meshd, "leave", "--force"))
	rack.admit(bob, "--member bob").refused("ENV_NOT_FOUND", "exec", "true")

	assert.Contains(t, alice.refused("CONFLICT", "member", "remove", "alice", "--force").Message, "last admin")
	erin.ctl("env", "create", "hers")
	assert.Contains(t, alice.refused("CONFLICT", "member", "remove", "erin").Message, "erin/hers")
	alice.refused("CONFLICT", "team", "remove", "core")
	erin.refused("NOT_ALLOWED", "invite", "--host")
	erin.refused("NOT_ALLOWED", "invite", "--member=alice")
	sneaky := newMachine(t, "sneaky")
	sneaky.failsWith("NOT_ALLOWED", sneaky.startCommand("join", erin.ctl("invite"), "--server", "--storage=dir", "--listen", freeAddr()))
}

func TestAuditSaysWhoDidWhatWithoutContents(t *testing.T) {
	t.Parallel()
	rack, alice, bob, _ := teamOfThree(t)
	rack.addServer("rack2", "--storage=dir")
	outsider := rack.addDevice("erins", "--member erin")
	a := bob.agent()
	a.call("file_write", args{"path": "notes.txt", "content": "SECRET"})
	a.exec("/bin/echo SECRET")
	a.exec("KEY='a SECRET' true")
	a.open("cat")
	a.call("shell_provide_input", args{"input": "SECRET"})
	a.call("file_read", args{"path": "notes.txt"})
	require.NoError(t, a.session.Close())
	alice.ctl("env", "cold-reset", "--reason=stuck")

	type record struct{ Member, From, Host, Action, Env, Subject string }
	all := items[record](alice, "audit")
	assert.Subset(t, all, []record{
		{"bob", "bobs", "rack", "files.write", "api", "notes.txt"},
		{"bob", "bobs", "rack", "tasks.start", "api", "echo"},
		{"alice", "alices", "rack", "lifecycle.coldreset", "api", "stuck"},
		{"bob", "rack", "", "node.join", "", "bobs as device"},
	})
	var bobs []string
	for _, r := range items[record](bob, "audit", "--env=api", "--member=bob") {
		bobs = append(bobs, r.Action)
	}
	assert.Equal(t, "lease.grant files.write tasks.start tasks.start tasks.start tasks.input lease.end", strings.Join(bobs, " "))
	assert.Empty(t, items[record](outsider, "audit", "--env=api"))
	outsider.ctl("env", "create", "private", "--node=rack")
	rack.ctl("member", "remove", "erin", "--force")
	bob.ctl("team", "create", "erin")
	assert.Empty(t, items[record](bob, "audit", "--env=private"), "a name that has passed to a team brings no records with it")
	stored, err := os.ReadFile(filepath.Join(rack.dir, "audit", "audit.jsonl"))
	require.NoError(t, err)
	assert.NotContains(t, string(stored), "SECRET")
}
