//go:build linux

package journeys

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// lan is a bridge with a network namespace for each machine, and no way out.
type lan struct {
	t        testing.TB
	name     string
	machines []*machine
}

func (l *lan) run(script string, args ...any) {
	out, err := exec.Command("sh", "-ec", fmt.Sprintf(script, args...)).CombinedOutput()
	assert.NoError(l.t, err, "%s", out)
}

func (l *lan) namespace(name string) {
	l.run("ip netns add %s; ip -n %[1]s link set lo up", name)
	l.t.Cleanup(func() { l.run("ip netns delete %s", name) })
}

func newLAN(t testing.TB) *lan {
	l := &lan{t: t, name: fmt.Sprint("meshd-test-", os.Getpid(), "-", lastPort.Add(1))}
	l.namespace(l.name)
	l.run("ip -n %s link add lan up type bridge", l.name)
	return l
}

// addr is in a range that is set aside for tests.
func (*lan) addr(i int) string { return fmt.Sprint("198.18.0.", i+1) }

func (l *lan) add(name string) *machine {
	i := len(l.machines)
	own := fmt.Sprint(l.name, "-", i)
	l.namespace(own)
	l.run(`ip -n %[1]s link add port%[3]d master lan up type veth peer eth0 netns %[2]s
		ip -n %[2]s addr add %[4]s/24 dev eth0; ip -n %[2]s link set eth0 up`, l.name, own, i, l.addr(i))
	m := newMachine(l.t, name)
	m.netns, l.machines = "/run/netns/"+own, append(l.machines, m)
	return m
}

// deafen makes one machine lose all that some others send it, until it is healed.
func (l *lan) deafen(i int, to ...int) (heal func()) {
	var addrs []string
	for _, other := range to {
		addrs = append(addrs, l.addr(other))
	}
	nft := fmt.Sprintf("nsenter --net=%s nft", l.machines[i].netns)
	table := fmt.Sprint("ip fault", lastPort.Add(1))
	l.run(`%s 'table %s { chain in { type filter hook input priority 0; ip saddr { %s } drop; }; }'`, nft, table, strings.Join(addrs, ","))
	return func() { l.run("%s delete table %s", nft, table) }
}

func TestTwentyFiveNodesOnOneSubnet(t *testing.T) {
	l := newLAN(t)
	first := l.add("node-0").start("up", "--name=node-0", "--member=alice", slim(), "--storage=dir")
	first.ctl("team", "create", "core")
	first.ctl("env", "create", "api", "--team=core")
	for i := 1; i < 25; i++ {
		invite, flags := fmt.Sprint("--team core --member member-", i), []string{"--storage=dir"}
		if i < 12 {
			invite += " --host"
		}
		if i < 7 {
			flags = append(flags, "--server")
		}
		first.admit(l.add(fmt.Sprint("node-", i)), invite, flags...)
	}
	first.awaitVoters(5)
	for _, m := range l.machines {
		m.sh("api", "echo $MESHD_LEASE_HOLDER >>visitors")
	}
	assert.Equal(t, "25", first.sh("api", "sort -u visitors | wc -l"))
	eventually(t, 30*time.Second, "all to be online", func() bool { return !strings.Contains(l.machines[24].ctl("node", "list"), "offline") })
	require.NotContains(t, l.machines[11].ctl("ping"), "no answer")
}

func TestALaptopReconnectsAfterSleepOnAnotherNetwork(t *testing.T) {
	t.Parallel()
	l := newLAN(t)
	rack := l.add("rack").start("up", "--name=rack", "--member=alice", slim(), "--storage=dir")
	laptop := rack.admit(l.add("laptop"), "")
	laptop.ctl("env", "create", "api")
	wait := background(t, laptop.meshctl("exec", "echo before; touch begun; until [ -e woken ]; do sleep 0.1; done; echo after"))
	rack.awaitFile("api", "begun")
	laptop.signal(syscall.SIGSTOP)
	l.run("nsenter --net=%s sh -ec 'ip addr flush dev eth0; ip addr add %s/24 dev eth0'", laptop.netns, l.addr(100))
	rack.sh("api", "touch woken")
	laptop.signal(syscall.SIGCONT)
	assert.Equal(t, outcome{stdout: "before\nafter\n"}, wait())
}
