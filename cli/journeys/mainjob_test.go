//go:build linux

package journeys

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/invite"
	"github.com/meshd-project/meshd/mesh/statedir"
)

func TestMainJobOnTCP(t *testing.T) { mainJob(t, newMachine) }

func TestMainJobOnTailnet(t *testing.T) {
	mainJob(t, onTailnet, "--tailnet", "--login-server", startTailnet(t).HTTPTestServer.URL)
}

func mainJob(t *testing.T, machineFor func(testing.TB, string) *machine, network ...string) {
	rack1 := machineFor(t, "rack1").start(append([]string{"up", "--name=rack1", "--member=alice", "--listen", freeAddr()}, network...)...)
	rack2 := rack1.admit(machineFor(t, "rack2"), "--host", "--server", slim(), "--storage=btrfs")
	rack3 := rack1.admit(machineFor(t, "rack3"), "--host", "--server", slim(), "--storage=dir")
	rack1.ctl("team", "create", "core")
	alice := rack1.admit(machineFor(t, "laptop"), "")
	// This invite is made on a device, and redeemed with a host.
	bob := alice.admit(machineFor(t, "bobs"), "--member bob --team core")
	require.Equal(t, "rack1", alice.awaitVoters(3))
	awaitLinks(rack2, rack3, alice, bob)

	t.Log("an agent on a device works in a workspace on a named host")
	a := alice.agent()
	created := a.call("env_create", args{"name": "api", "node": "rack2", "description": "the API"})
	assert.Equal(t, "running", field(t, created, "state"))
	assert.Contains(t, a.call("file_write", args{"path": "app/main.py", "content": "print(6 * 7)\n", "create_dirs": true}), "written /home/dev/app/main.py (13 bytes, sha256: ")
	assert.Equal(t, "status: completed\n42\nexit_code: 0", a.exec("python3 app/main.py"))
	assert.Equal(t, "print(6 * 7)\n", a.call("file_read", args{"path": "app/main.py"}))
	assert.Equal(t, field(t, created, "env_id")+` (api)  state=running  tier=standard  node=rack2  description="the API"`, a.call("list_environments", nil))
	assert.Equal(t, "standard", field(t, a.call("env_status", args{"environment": "api"}), "tier"))
	assert.Equal(t, "dev@api", rack3.sh("api", `echo "$(id -un)@$(uname -n)"`), "any of alice's nodes routes there")
	bob.refused("ENV_NOT_FOUND", "exec", "-e", field(t, created, "env_id"), "true")

	t.Log("a lease keeps bob out until alice releases it")
	alice.ctl("env", "create", "shared", "--team=core", "--node=rack3")
	lease := data[leaseRow](alice, "lease", "acquire", "shared", "--ttl=10m")
	refusal := bob.refused("LEASE_HELD", "exec", "-e", "shared", "touch bob-was-here")
	assert.Contains(t, refusal.Message, "alice holds the lease of shared until "+lease.ExpiresAt.UTC().Format(time.RFC3339))
	assert.Equal(t, 4, bob.try("exec", "-e", "shared", "true").code)
	assert.Empty(t, alice.sh("shared", "ls"))
	assert.True(t, data[leaseRow](alice, "lease", "heartbeat", "shared").ExpiresAt.After(lease.ExpiresAt))
	assert.Equal(t, "alice", items[leaseRow](bob, "lease", "list")[0].Holder)
	alice.ctl("lease", "release", "shared")
	assert.Equal(t, "bob", bob.sh("shared", "echo $MESHD_LEASE_HOLDER"))

	t.Log("the leader is killed while commands run elsewhere")
	stop, failures := make(chan struct{}), []string(nil)
	var commands sync.WaitGroup
	commands.Go(func() {
		for calls := 0; ; calls++ {
			if o := alice.try("exec", "-e", "api", "echo ok"); o.stdout != "ok\n" {
				failures = append(failures, o.stderr)
			}
			select {
			case <-stop:
				t.Logf("%d commands ran meanwhile", calls+1)
				return
			default:
			}
		}
	})
	rack1.kill()
	took := eventually(t, 15*time.Second, "a new grant", func() bool { return bob.try("lease", "acquire", "shared").code == 0 })
	t.Logf("the next lease was granted after %s", took.Round(time.Millisecond))
	close(stop)
	commands.Wait()
	assert.Empty(t, failures)
	assert.Greater(t, items[leaseRow](bob, "lease", "list")[0].Token, lease.Token)
	rack1.start("up")

	t.Log("a host is killed, and its workspace lives on")
	task := field(t, a.call("shell_exec", args{"command": "echo $$ >pid; echo before; until [ -e go ]; do sleep 0.05; done; echo after", "run_in_background": true}), "task_id")
	alice.awaitFile("api", "pid")
	rack2.kill()
	rack2.start("up")
	eventually(t, 30*time.Second, "the host to be back", func() bool { return alice.state("api") == "running" })
	assert.Equal(t, "42", alice.sh("api", "kill -0 $(cat pid) && python3 app/main.py && touch go"))
	assert.Equal(t, "status: completed\nbefore\nafter\nexit_code: 0", a.call("shell_task_output", args{"task_id": task, "wait_ms": 10000}))

	awaitLinks(rack1, rack2, rack3, alice)
	rack3.awaitVoters(3)
	t.Log("a node without a good invite gets nothing")
	used, expired := rack3.ctl("invite"), rack3.ctl("invite", "--ttl=1ms")
	second := machineFor(t, "second").start("join", used, "--name=second")
	forged, err := invite.Parse(used)
	require.NoError(t, err)
	forged.Secret = invite.NewSecret()
	unissued, err := invite.Format(forged)
	require.NoError(t, err)
	stranger := machineFor(t, "stranger")
	for _, c := range []struct{ token, code, why string }{
		{"", "INVITE_INVALID", "none was given"},
		{used[:len(used)-5], "INVITE_INVALID", "cut short"},
		{unissued, "INVITE_INVALID", "no such invite"},
		{used, "INVITE_USED", "has been used"},
		{expired, "INVITE_EXPIRED", "expired at"},
	} {
		assert.Contains(t, stranger.failsWith(c.code, stranger.with("MESHD_INVITE="+c.token).startCommand("join", "--name=stranger")).Message, c.why)
	}
	stranger.refused("NODE_NOT_RUNNING", "status")
	assert.Len(t, items[nodeRow](alice, "node", "list"), 6)
	assertNowhere(t, rack3.dir, used)

	t.Log("down --all leaves nothing")
	require.NoError(t, a.session.Close())
	require.NotEmpty(t, traces(t, rack2))
	for _, m := range []*machine{second, bob, alice, rack3, rack2, rack1} {
		m.must(m.command(m.meshd, "down", "--all"))
		eventually(t, 10*time.Second, m.name+" to exit", func() bool { return !alive(m.pid) })
		assert.Empty(t, traces(t, m), m.name)
	}
}

// awaitLinks waits until every host answers each machine. On a tailnet, a new link may wait 5 s for its handshake,
// and one to a node that was killed 10 s for its keepalive to fail.
func awaitLinks(machines ...*machine) {
	for _, m := range machines {
		eventually(m.t, time.Minute, "the hosts to answer "+m.name, func() bool {
			o := m.try("ping")
			return o.code == 0 && !strings.Contains(o.stdout, "no answer")
		})
	}
}

// assertNowhere checks that a host has stored an invite's hash only.
func assertNowhere(t *testing.T, dir, token string) {
	parsed, err := invite.Parse(token)
	require.NoError(t, err)
	var log []byte
	for _, name := range []string{"journal", "log.db"} {
		content, err := os.ReadFile(filepath.Join(dir, "raft", name))
		require.NoError(t, err)
		log = append(log, content...)
	}
	assert.True(t, strings.Contains(string(log), string(invite.Hash(parsed.GetSecret()))))
	assert.False(t, strings.Contains(string(log), string(parsed.GetSecret())))
}

// traces lists the processes, mounts, cgroups and loop devices that belong to a machine's node.
func traces(t *testing.T, m *machine) (found []string) {
	key := statedir.Dir(m.dir).Key()
	search := func(pattern string) {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, path := range paths {
			text, _ := os.ReadFile(path)
			for line := range strings.Lines(string(text)) {
				if strings.Contains(line, key) || strings.Contains(line, m.dir) {
					found = append(found, fmt.Sprintf("%s: %.200q", path, line))
				}
			}
		}
	}
	for _, pattern := range []string{"/proc/[0-9]*/cmdline", "/proc/[0-9]*/cgroup", "/proc/[0-9]*/environ", "/proc/self/mountinfo", "/sys/block/loop*/loop/backing_file"} {
		search(pattern)
	}
	for _, pattern := range []string{"/sys/fs/cgroup/meshd-", "/sys/fs/cgroup/*/meshd-", "/run/meshd/"} {
		paths, err := filepath.Glob(pattern + key)
		require.NoError(t, err)
		found = append(found, paths...)
	}
	return found
}

func TestPlacement(t *testing.T) {
	t.Parallel()
	rack1 := found(t, "rack1", slim(), "--storage=dir")
	rack1.addServer("rack2", slim(), "--storage=dir")
	rack1.ctl("team", "create", "core")
	bob := rack1.addDevice("bobs", "--member bob --team core")
	eventually(t, 10*time.Second, "bob to reach both", func() bool { return !strings.Contains(bob.ctl("ping"), "no answer") })
	var hosts []string
	for range 4 {
		hosts = append(hosts, data[envRow](bob, "env", "create").Node)
	}
	slices.Sort(hosts)
	assert.Equal(t, []string{"rack1", "rack1", "rack2", "rack2"}, hosts, "the least loaded server")

	desk := rack1.admit(newMachine(t, "desk"), "--host --member bob", "--private", slim(), "--storage=dir")
	eventually(t, 10*time.Second, "bob to reach his host", func() bool { return bob.try("ping", "desk").code == 0 })
	assert.Equal(t, "desk", data[envRow](bob, "env", "create", "mine").Node, "his own host, once he has one")
	assert.NotEqual(t, "desk", data[envRow](desk, "env", "create", "mine", "--team=core").Node, "a private host takes no team's")
	assert.Equal(t, "rack1", data[envRow](rack1, "env", "create").Node)
	rack1.refused("NOT_ALLOWED", "env", "create", "--node=desk")
	rack1.refused("INVALID_ARGUMENT", "env", "create", "--node=bobs")
	assert.Equal(t, "write bob/mine or core/mine", bob.refused("AMBIGUOUS", "exec", "-e", "mine", "true").Hint)
	assert.Equal(t, "desk", data[envRow](bob, "env", "status", "bob/mine").Node)

	desk.down()
	assert.Equal(t, api.EnvState_ENV_STATE_UNREACHABLE.Word(), bob.state("bob/mine"))
	bob.refused("NODE_OFFLINE", "exec", "-e", "bob/mine", "true")
	bob.ctl("env", "delete", "bob/mine", "--purge")
	desk.start("up")
	eventually(t, 20*time.Second, "the host to purge what was deleted while it was off", func() bool {
		files, _ := filepath.Glob(filepath.Join(desk.dir, "host/disks/*/upper/etc/hosts"))
		return len(files) == 0
	})
}
