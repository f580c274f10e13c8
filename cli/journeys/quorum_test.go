//go:build linux

package journeys

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"tailscale.com/tstest/integration/testcontrol"
)

type statusRow struct {
	Quorum    bool
	Leader    string
	Tolerance int
}

func TestWorkGoesOnWithoutAQuorum(t *testing.T) {
	rack1 := found(t, "rack1", "--storage=dir")
	rack2, rack3 := rack1.addServer("rack2", "--storage=dir"), rack1.addServer("rack3", slim(), "--storage=dir")
	rack1.ctl("team", "create", "core")
	alice, bob, dave := rack1.addDevice("alices", ""), rack1.addDevice("bobs", "--member bob --team core"), rack1.addDevice("daves", "--member dave --team core")
	rack1.awaitVoters(3)
	assert.Equal(t, statusRow{true, "rack1", 1}, data[statusRow](alice, "status"))
	alice.ctl("env", "create", "api", "--team=core", "--node=rack3")
	alice.ctl("env", "create", "own", "--node=rack3")
	// Alice and dave have held it, and bob holds it now.
	alice.sh("api", "true")
	dave.sh("api", "true")
	rack1.ctl("member", "remove", "dave")
	bob.ctl("lease", "acquire", "api", "--ttl=3s")
	bobs := bob.agent()
	bobs.call("shell_exec", args{"command": "true", "environment": "api"})

	rack1.kill()
	rack2.signal(syscall.SIGSTOP)
	for _, m := range []*machine{alice, rack3} {
		began := time.Now()
		refusal := m.refused("NO_QUORUM", "team", "create", "late")
		assert.Less(t, time.Since(began), 3*time.Second)
		assert.Contains(t, refusal.Message, "rack1 and rack2 cannot be reached")
	}
	rack2.kill()
	stillWorks := func() {
		t.Helper()
		assert.Equal(t, "bob", bob.sh("api", "echo $MESHD_LEASE_HOLDER"), "the holder, past the lease's time")
		bobs.call("shell_exec", args{"command": "true", "environment": "api"})
		alice.sh("own", "true")
		alice.refused("NO_QUORUM", "exec", "-e", "api", "true")
		listed := parseReport[struct{ Items []envRow }](t, alice.try("env", "list", "-o", "json"))
		assert.Equal(t, "running", listed.Data.Items[0].State)
		assert.Contains(t, strings.Join(listed.Warnings, ""), "may be stale")
	}
	stillWorks()
	bob.refused("NO_QUORUM", "env", "create", "--node=rack3")
	assert.Contains(t, rack3.try("env", "create", "offline").stderr, "no quorum")
	rack3.sh("offline", "echo kept >note")

	t.Log("a host and a device restarted without a quorum know what they knew")
	rack3.kill()
	rack3.start("up")
	bob.down()
	bob.start("up")
	stillWorks()
	assert.NotContains(t, rack3.ctl("member", "list"), "dave")

	t.Log("what was made meanwhile is registered, under another name if its own is taken")
	rack3.down()
	rack1.start("up")
	rack2.start("up", slim())
	rack1.awaitVoters(3)
	rack1.ctl("env", "create", "offline", "--node=rack2")
	rack3.start("up")
	eventually(t, 15*time.Second, "the workspace to be registered", func() bool { return alice.try("exec", "-e", "offline-2", "cat note").stdout == "kept\n" })
}

func TestVotersFollowTheServers(t *testing.T) {
	t.Parallel()
	rack1 := found(t, "rack1", "--storage=dir")
	rack2, desk := rack1.addServer("rack2", "--storage=dir"), rack1.admit(newMachine(t, "desk"), "--host", "--storage=dir")
	t.Log("two servers have one voter, and survive the loss of the other")
	time.Sleep(3 * time.Second)
	rack1.awaitVoters(1)
	rack2.kill()
	rack1.ctl("team", "create", "one")
	rack2.start("up")

	rack1.ctl("node", "set", "desk", "--server")
	assert.Equal(t, "rack1", rack1.awaitVoters(3))

	t.Log("a returning voter does not unseat the leader")
	rack2.signal(syscall.SIGSTOP)
	time.Sleep(4 * time.Second)
	rack2.signal(syscall.SIGCONT)
	for range 20 {
		// It is empty when the leader is slow to answer.
		require.Contains(t, []string{"rack1", ""}, data[statusRow](desk, "status").Leader)
		time.Sleep(100 * time.Millisecond)
	}
	require.Equal(t, "rack1", desk.awaitVoters(3))

	t.Log("the leader gives up being a server, and the only voter leaves")
	desk.ctl("node", "set", "rack1", "--server=false")
	eventually(t, 30*time.Second, "another leader", func() bool { return desk.awaitVoters(1) != "rack1" })
	leaving, staying := rack2, desk
	if desk.awaitVoters(1) == "desk" {
		leaving, staying = desk, rack2
	}
	rack1.down()
	leaving.must(leaving.command(leaving.meshd, "leave"))
	assert.Equal(t, staying.name, staying.awaitVoters(1))
	staying.refused("CONFLICT", "node", "set", staying.name, "--server=false")

	t.Log("a host that slept through the arrival of today's leader catches up")
	newcomer := staying.addServer("newcomer", "--storage=dir")
	staying.ctl("node", "set", staying.name, "--server=false")
	eventually(t, 30*time.Second, "the newcomer to lead", func() bool { return data[statusRow](newcomer, "status").Leader == "newcomer" })
	rack1.start("up")
	eventually(t, 30*time.Second, "the sleeper to write", rack1.writes)
}

func TestRecoverShutsOutTheOldVoters(t *testing.T) {
	t.Parallel()
	rack1 := found(t, "rack1", slim(), "--storage=dir")
	rack2, rack3 := rack1.addServer("rack2", "--storage=dir"), rack1.addServer("rack3", "--storage=dir")
	desk := rack1.admit(newMachine(t, "desk"), "--host", slim(), "--storage=dir")
	laptop := rack1.addDevice("laptop", "")
	rack1.awaitVoters(3)
	rack1.ctl("team", "create", "core")
	laptop.ctl("env", "create", "stranded", "--node=rack1")
	laptop.sh("stranded", "echo kept >note")
	laptop.ctl("env", "create", "api", "--team=core", "--node=desk")

	// The survivor misses the end of the log, which the desk has.
	rack3.down()
	rack1.awaitVoters(3)
	laptop.ctl("env", "create", "late", "--node=desk")
	before := data[leaseRow](laptop, "lease", "acquire", "api").Token
	laptop.sh("api", "true")
	rack1.kill()
	rack2.kill()

	assertSentence(t, finish(rack3.command(rack3.meshd, "recover")), 2, "rack1", "rack2", "--yes")
	rack3.must(rack3.command(rack3.meshd, "recover", "--yes"))
	rack3.start("up")
	eventually(t, 30*time.Second, "the device to find the new leader", func() bool { return data[statusRow](laptop, "status").Leader == "rack3" })
	assert.Greater(t, data[leaseRow](laptop, "lease", "acquire", "api").Token, before)
	eventually(t, 30*time.Second, "the desk's workspaces", func() bool {
		return laptop.try("exec", "-e", "api", "true").code == 0 && laptop.try("exec", "-e", "late", "true").code == 0
	})

	for _, old := range []*machine{rack1, rack2} {
		if r := parseReport[struct{ Pid int }](t, finish(old.startCommand("up"))); r.Failure == nil {
			old.pid = r.Data.Pid
			eventually(t, 15*time.Second, "an old voter to stop serving", func() bool { return strings.Contains(old.try("status").stderr, "not a member") })
		} else {
			assert.Equal(t, "NOT_A_MEMBER", r.Failure.Code)
		}
	}
	assert.Equal(t, "rack3", desk.awaitVoters(1))

	t.Log("an old voter that joins anew brings its workspaces back")
	rack1.must(rack1.command(rack1.meshd, "leave", "--force"))
	rack3.admit(rack1, "--host")
	eventually(t, 20*time.Second, "the workspace", func() bool { return laptop.try("exec", "-e", "stranded", "cat note").stdout == "kept\n" })
}

func TestEveryAddressChangesAtOnce(t *testing.T) {
	t.Parallel()
	rack1 := found(t, "rack1", "--storage=dir")
	all := []*machine{rack1, rack1.addServer("rack2", "--storage=dir"), rack1.addServer("rack3", "--storage=dir"), rack1.addDevice("laptop", "")}
	rack1.awaitVoters(3)
	for _, m := range all {
		m.kill()
	}
	first := freeAddr()
	rack1.start("up", "--listen", first)
	for _, m := range all[1:] {
		m.start("up", "--listen", freeAddr(), "--peer", first)
	}
	laptop := all[3]
	laptop.awaitVoters(3)
	eventually(t, 20*time.Second, "every host to be found", func() bool { return !strings.Contains(laptop.ctl("ping"), "no answer") })
	eventually(t, 20*time.Second, "the directory to have the new addresses", func() bool {
		return strings.Contains(laptop.ctl("node", "list", "-o", "json"), first)
	})
	rack1.kill()
	eventually(t, 20*time.Second, "the other two to go on", laptop.writes)
}

func TestTailnetLoginsNeedNoToken(t *testing.T) {
	t.Parallel()
	control := startTailnet(t)
	tailnet := []string{"--tailnet", "--login-server", control.HTTPTestServer.URL}
	rack := onTailnet(t, "rack").start(append([]string{"up", "--name=rack", "--member=alice", "--storage=dir"}, tailnet...)...)
	join := append([]string{"join", "rack"}, tailnet...)

	bob := onTailnet(t, "bobs").with("MESHD_NAME=bobs")
	refusal := bob.failsWith("INVITE_INVALID", bob.startCommand(join...))
	login := regexp.MustCompile(`\S+@\S+`).FindString(refusal.Message)
	token := rack.ctl("invite", "--member=bob", "--login", login)
	thief := onTailnet(t, "thief").with("MESHD_NAME=thief")
	assert.Contains(t, thief.failsWith("INVITE_INVALID", thief.startCommand("join", token)).Message, "another tailnet login")
	bob.start(join...)
	assert.Contains(t, rack.ctl("member", "list"), login)

	t.Log("the login goes on working for his next machine, and a restart needs no key")
	bob.must(bob.command(bob.meshd, "leave"))
	bob = bob.with("TS_AUTHKEY=")
	control.RequireAuthKey = ""
	assert.Equal(t, "bob", data[struct{ Member string }](bob.start(join...), "status").Member)

	t.Log("a tagged machine is nobody, whoever made its key")
	bob.must(bob.command(bob.meshd, "leave"))
	for _, node := range control.AllNodes() {
		if node.Hostinfo.Hostname() == "bobs" {
			node.Tags = []string{"tag:server"}
			control.UpdateNode(node)
		}
	}
	assert.Contains(t, bob.failsWith("INVITE_INVALID", bob.startCommand(join...)).Message, "tagged")
}

func TestABadTailnetKeyIsRefusedQuickly(t *testing.T) {
	t.Parallel()
	m := onTailnet(t, "rack").with("TS_AUTHKEY=tskey-wrong")
	began := time.Now()
	refusal := m.failsWith("SETUP", m.startCommand("up", "--storage=dir", "--login-server", startTailnet(t).HTTPTestServer.URL))
	assert.Contains(t, refusal.Message, "the tailnet refused this node")
	assert.Contains(t, refusal.Hint, "TS_AUTHKEY")
	assert.Less(t, time.Since(began), 20*time.Second)

	t.Log("with no key, a login URL is shown")
	control := startTailnet(t, func(s *testcontrol.Server) { s.RequireAuthKey, s.RequireAuth = "", true })
	m = onTailnet(t, "desk").with("TS_AUTHKEY=")
	cmd := m.startCommand("up", "--storage=dir", "--login-server", control.HTTPTestServer.URL)
	said, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	line := make([]byte, 500)
	n, err := said.Read(line)
	require.NoError(t, err)
	require.True(t, control.CompleteAuth(regexp.MustCompile(`http\S+`).FindString(string(line[:n]))), "%s", line[:n])
	require.NoError(t, cmd.Wait())
	assert.True(t, data[statusRow](m, "status").Quorum)
}

// writes tries a change of its own each time, since one that was refused for want of a quorum may yet commit.
func (m *machine) writes() bool {
	return m.try("team", "create", fmt.Sprint("team-", time.Now().UnixMicro())).code == 0
}

func TestASlowDiskIsNotTakenForALostQuorum(t *testing.T) {
	t.Parallel()
	m := onOwnDisk(t, "rack").start("up", "--listen", freeAddr(), "--storage=dir")
	m.must(m.command("fsfreeze", "--freeze", m.dir))
	wait := background(t, m.meshctl("team", "create", "core"))
	time.Sleep(4 * time.Second)
	m.must(m.command("fsfreeze", "--unfreeze", m.dir))
	assert.Equal(t, outcome{stdout: "created team core\n"}, wait())
}
