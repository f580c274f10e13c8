//go:build linux

package journeys

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
)

// containers counts the guests that run as a workspace, on any host.
func containers(name string) (n int) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		if line, _ := os.ReadFile(file); strings.HasPrefix(string(line), "/.meshd/meshd-guest\x00serve") {
			if hosts, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "root/etc/hosts")); strings.HasSuffix(string(hosts), "\t"+name+"\n") {
				n++
			}
		}
	}
	return n
}

func TestAMoveThatIsKilledAtAnyStepLeavesOneWholeWorkspace(t *testing.T) {
	t.Parallel()
	faulty := func(name string) *machine {
		m := newMachine(t, name)
		m.meshd = filepath.Join(bin, "meshd-faulty")
		return m
	}
	leader := found(t, "leader", "--storage=dir")
	hosts := map[string]*machine{
		"pool":  leader.admit(faulty("pool"), "--host", slim(), "--storage=btrfs"),
		"plain": leader.admit(faulty("plain"), "--host", slim(), "--storage=dir"),
	}
	m := leader.addDevice("laptop", "")
	m.ctl("env", "create", "nomad", "--node=pool")
	want := m.sh("nomad", "head -c 5M /dev/urandom >data; sha256sum data")
	var lines []string
	for _, step := range []string{"begun", "staged", "stopped", "sent", "committed"} {
		for _, role := range []string{"source", "destination", "leader"} {
			from := data[envRow](m, "env", "status", "nomad").Node
			to := map[string]string{"pool": "plain", "plain": "pool"}[from]
			victim := map[string]*machine{"source": hosts[from], "destination": hosts[to], "leader": leader}[role]
			stop := filepath.Join(hosts[from].home(), "stop-at-"+step)
			require.NoError(t, os.WriteFile(stop, nil, 0o600))
			move := background(t, m.meshctl("env", "move", "nomad", to, "--yes"))
			eventually(t, time.Minute, step, func() bool { return os.Remove(stop+".reached") == nil })
			if lines = append(lines, step+role); step == "begun" || step == "staged" {
				m.sh("nomad", "echo "+step+role+" >>log")
			}
			victim.kill()
			require.NoError(t, os.Remove(stop))
			time.Sleep(100 * time.Millisecond)
			_ = os.Remove(stop + ".reached")
			victim.start("up")
			outcome := move()
			eventually(t, time.Minute, "the workspace", func() bool {
				return m.try("exec", fmt.Sprintf("grep -qx %s log || echo %[1]s >>log", step+role)).code == 0
			})
			now := data[envRow](m, "env", "status", "nomad").Node
			t.Logf("%s killed when %s: on the %s; %s", role, step, map[bool]string{true: "destination", false: "source"}[now == to], strings.TrimSpace(outcome.stderr))
			require.Equal(t, want+"\n"+strings.Join(lines, "\n"), m.sh("nomad", "sha256sum data; cat log"))
			require.Equal(t, 1, containers("nomad"))
			if outcome.code == 0 || step == "committed" {
				require.Equal(t, to, now)
			}
			// What the move has left is put in order before the next.
			eventually(t, time.Minute, "the hosts to see each other", func() bool { return !strings.Contains(hosts[now].ctl("ping"), "no answer") })
		}
	}
}

func TestAMoveTakesEverythingAlongAndFailsNoCall(t *testing.T) {
	t.Parallel()
	ca, control := newAuthority(t), startTailnet(t)
	start := func(name string) *machine {
		m := onTailnet(t, name).with("SSL_CERT_FILE=" + ca.file)
		require.NoError(t, os.MkdirAll(m.dir, 0o700))
		return m
	}
	rack1 := start("rack1").start("up", "--name=rack1", "--member=alice", slim(), "--storage=btrfs", "--login-server", control.HTTPTestServer.URL)
	rack2 := rack1.admit(start("rack2"), "--host", "--server", "--storage=dir")
	giveCertificate(rack1, ca)
	giveCertificate(rack2, ca)
	rack1.ctl("team", "create", "core")
	m := rack1.admit(onTailnet(t, "bobs"), "--member bob --team core")
	id := data[envRow](m, "env", "create", "api", "--team=core", "--node=rack1", "--replicas=0").Id
	m.ctl("env", "create", "other", "--node=rack1")
	m.ctl("egress", "set", "-e", "api", "example.com")
	m.setSecret("a-secret-value", "TOKEN", "--host=example.com", "-e", "api")
	m.sh("api", "mkdir .codex; echo login >.codex/auth.json")
	preview, _ := m.runServer("api", "127.0.0.1", 8000)
	lease := data[leaseRow](m, "lease", "acquire", "api")
	assert.Contains(t, m.refused("NEEDS_CONSENT", "env", "move", "api", "rack2").Message, "these are running: python3")

	stop, calls := make(chan struct{}), 0
	var working sync.WaitGroup
	working.Go(func() {
		for ; !isClosed(stop); calls++ {
			o := m.try("exec", "-e", "api", "echo call >>calls; sleep 0.15; echo ok")
			assert.Equal(t, "ok\n", o.stdout, o.stderr)
		}
	})
	m.ctl("env", "move", "api", "rack2", "--yes")
	close(stop)
	working.Wait()
	assert.Equal(t, strconv.Itoa(calls), m.sh("api", "wc -l <calls"))
	assert.Equal(t, envRow{id, "api", "rack2", "running", "core"}, data[envRow](m, "env", "status", "api"))
	assert.Equal(t, fmt.Sprint(lease.Token, " meshd-secret-TOKEN-placeholder login"), m.sh("api", "echo $MESHD_LEASE_TOKEN $TOKEN $(cat .codex/auth.json)"))
	assert.Contains(t, m.ctl("egress", "show", "-e", "api"), "only example.com")
	assert.Empty(t, items[struct{ Waiting []string }](m, "secret", "list")[0].Waiting)

	moved, _ := m.runServer("api", "127.0.0.1", 8000)
	assert.Equal(t, []string{preview.LocalURL, strings.Replace(preview.URL, "rack1", "rack2", 1)}, []string{moved.LocalURL, moved.URL})
	phone := newVisitor(t, joinTailnet(t, control, "phone", "bobs").Dial, ca.trusting())
	phone.await(http.StatusOK, moved.URL)
	phone.await(http.StatusOK, preview.URL)

	t.Log("a drain moves everyone's, and is for the host's owner")
	m.refused("NOT_ALLOWED", "node", "drain", "rack1")
	rack1.ctl("node", "drain", "rack1")
	assert.Equal(t, "rack2", data[envRow](m, "env", "status", "other").Node)
	assert.Equal(t, "rack2", data[envRow](rack1, "env", "create").Node)
	eventually(t, 20*time.Second, "the old host to have given the space back", func() bool {
		left, _ := filepath.Glob(filepath.Join(rack1.dir, "host/disks/*/upper/home/dev"))
		return len(left) == 0
	})
}

func TestAMoveWaitsForAClientToCollectItsOutput(t *testing.T) {
	from := newMachine(t, "from")
	from.meshd = filepath.Join(bin, "meshd-faulty")
	m := found(t, "rack", "--storage=dir", slim())
	m.admit(from, "--host", slim(), "--storage=dir")
	m.ctl("env", "create", "api", "--node=from")
	stop := filepath.Join(from.home(), "stop-at-staged")
	require.NoError(t, os.WriteFile(stop, nil, 0o600))
	move := background(t, m.meshctl("env", "move", "api", "rack", "--yes"))
	eventually(t, time.Minute, "the copy", func() bool { return os.Remove(stop+".reached") == nil })
	w := m.client().Workspace("api")
	started, err := w.Tasks.Start(t.Context(), &api.StartRequest{Shell: "sleep 0.1; echo owed"})
	require.NoError(t, err)
	require.NoError(t, os.Remove(stop))
	time.Sleep(600 * time.Millisecond)
	out, err := w.Tasks.Read(t.Context(), &api.ReadRequest{Task: started.GetTask().GetId(), Wait: &api.Wait{Limit: durationpb.New(time.Minute), HeadBytes: 100}})
	require.NoError(t, err)
	assert.Equal(t, "owed\n", string(out.GetStdout().GetHead().GetData()))
	assert.Zero(t, move().code)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
