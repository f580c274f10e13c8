//go:build linux

package journeys

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/p2p"
)

// showIdle prints the share of a core that each of some nodes uses with nothing to do.
func showIdle(what string, nodes ...*machine) {
	const span = 20 * time.Second
	used := func(m *machine) float64 {
		p, err := procfs.NewProc(m.pid)
		require.NoError(m.t, err)
		stat, err := p.Stat()
		require.NoError(m.t, err)
		return stat.CPUTime()
	}
	time.Sleep(5 * time.Second)
	atOnce(len(nodes), func(i int) {
		before := used(nodes[i])
		time.Sleep(span)
		fmt.Printf("| Idle, %s | %s | %.2f%% of a core |\n", what, nodes[i].name, 100*(used(nodes[i])-before)/span.Seconds())
	})
}

func showUsual(what string, m *machine, a *agent) {
	show(what+": `shell_exec`", "MCP", work{300, nil, func() { a.exec("true") }})
	show(what+": create and run", "MCP", work{5, m.settle, func() { a.startOne("env_create", args{"node": "rack2"}) }})
	show(what+": `exec` that takes a lease", "meshctl", work{30, nil, func() { m.ctl("exec", "-e", "shared", "true") }})
	show(what+": `env list`", "meshctl", work{10, nil, func() { m.ctl("env", "list") }})
}

// BenchmarkScale times the usual calls at ten times the usual size.
func BenchmarkScale(b *testing.B) {
	m := newBenchMesh(b, newMachine)
	a := m.agent()
	showUsual("2 workspaces", m.machine, a)
	showIdle("4 nodes", m.machine, m.racks[0], m.racks[1])
	b.Run("bridges", func(b *testing.B) {
		agents := make([]*agent, 100)
		show("Start 100 bridges", "MCP", work{1, nil, func() { atOnce(100, func(i int) { agents[i] = m.in(b).agent() }) }})
		show("A `shell_exec` from each at once", "MCP", work{10, nil, func() { atOnce(100, func(i int) { agents[i].exec("true") }) }})
	})
	b.Run("running", func(*testing.B) {
		show("200 creates at once", "MCP", work{1, nil, func() { atOnce(200, func(int) { a.startOne("env_create", args{"node": "rack2"}) }) }})
		showUsual("200 running", m.machine, a)
		showIdle("200 running", m.racks[1])
		show("Restart their node", "meshd", work{1, nil, func() {
			m.racks[1].down()
			m.racks[1].start("up")
		}})
		show("Purge them", "Go", work{1, nil, m.removeStarted})
	})
	b.Run("directory", func(b *testing.B) {
		// They belong to a host that is off, which would otherwise drop entries with no disk behind them.
		desk := m.racks[0].admit(newMachine(b, "desk"), "--host", "--storage=dir")
		desk.down()
		status, err := m.client().Mesh.Status(b.Context(), client.Empty)
		require.NoError(b, err)
		var leader api.PeerClient
		for _, n := range status.GetNodes() {
			if n.GetLeader() {
				leader = api.NewPeerClient(dialAs(b, desk, n.GetNode(), p2p.ProtocolAPI))
			}
		}
		show("Register 10,000 workspaces", "Go", work{1, nil, func() {
			atOnce(50, func(int) {
				for range 200 {
					id := api.NewID("env")
					env := &api.Env{Id: id, Name: "w" + id[4:], Owner: "alice", Creator: "alice", Profile: "standard", Replicas: &api.Replicas{Count: new(uint32(0))}}
					_, err := leader.Propose(b.Context(), &api.Command{Op: &api.Command_RegisterEnv_{RegisterEnv: &api.Command_RegisterEnv{Env: env}}})
					require.NoError(b, err)
				}
			})
		}})
		showUsual("10,000 in the directory", m.machine, m.agent())
		showIdle("10,000 in the directory", m.machine, m.racks[0], m.racks[1])
	})
}

// BenchmarkScaleNodes has 12 hosts, of which 5 vote, and 13 devices.
func BenchmarkScaleNodes(b *testing.B) {
	m := newBenchMesh(b, newMachine)
	for i := 4; i < 25; i++ {
		if name := fmt.Sprint("node-", i); i < 13 {
			m.racks[0].admit(newMachine(b, name), "--host", "--storage=dir", "--private", fmt.Sprint("--server=", i < 6))
		} else {
			m.racks[0].addDevice(name, "")
		}
	}
	m.awaitVoters(5)
	showUsual("25 nodes", m.machine, m.agent())
	showIdle("25 nodes", m.machine, m.racks[0], m.racks[1])
}

const (
	oneWay = 25 * time.Millisecond
	// linkRate is in bytes a second.
	linkRate, linkMTU = 50e6, 9000
)

// slowLink gives two machines addresses on a link with a delay and a rate, whose queue holds one round trip's worth.
func slowLink(l *lan, a, b *machine) {
	var ends [2]*os.File
	for i, m := range []*machine{a, b} {
		fd, err := inNamespace(m.netns, func() (int, error) { return unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0) })
		require.NoError(l.t, err)
		request, _ := unix.NewIfreq("slow")
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		require.NoError(l.t, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
		ends[i] = os.NewFile(uintptr(fd), "tun")
		l.t.Cleanup(func() { _ = ends[i].Close() })
		l.run("nsenter --net=%s sh -ec 'ip link delete eth0; ip addr add %s/24 dev slow; ip link set slow up mtu %d txqueuelen 5000'", m.netns, l.addr(i), linkMTU)
	}
	type packet struct {
		due  time.Time
		data []byte
	}
	for i := range ends {
		queue := make(chan packet, 1<<16)
		go func() {
			defer close(queue)
			for free := time.Now(); ; {
				data := make([]byte, linkMTU)
				n, err := ends[i].Read(data)
				if err != nil {
					return
				}
				if wait := max(0, time.Until(free)); wait < 2*oneWay {
					free = time.Now().Add(wait + time.Duration(float64(n)/linkRate*float64(time.Second)))
					queue <- packet{free.Add(oneWay), data[:n]}
				}
			}
		}()
		go func() {
			for p := range queue {
				time.Sleep(time.Until(p.due))
				_, _ = ends[1-i].Write(p.data)
			}
		}()
	}
}

// sendBare is the most that the kernel's TCP makes of a link.
func sendBare(b *testing.B, from, to *machine, addr string, size int) {
	listener, err := inNamespace(to.netns, func() (net.Listener, error) { return net.Listen("tcp", addr) })
	require.NoError(b, err)
	defer listener.Close()
	out, err := inNamespace(from.netns, func() (net.Conn, error) { return net.Dial("tcp", addr) })
	require.NoError(b, err)
	defer out.Close()
	in, err := listener.Accept()
	require.NoError(b, err)
	defer in.Close()
	go func() { _, _ = out.Write(make([]byte, size)) }()
	_, err = io.CopyN(io.Discard, in, int64(size))
	require.NoError(b, err)
}

// BenchmarkDelay has a device 50 ms of round trip away from its host, at 50 MB/s.
func BenchmarkDelay(b *testing.B) {
	l := newLAN(b)
	rack, m := l.add("rack"), l.add("laptop")
	slowLink(l, rack, m)
	rack.start("up", "--name=rack", "--member=alice", slim()).admit(m, "")
	m.ctl("env", "create", "api")
	a := m.agent()
	show("Run `true`", "MCP", work{30, nil, func() { a.exec("true") }})
	show("Run `true`", "meshctl", work{30, nil, func() { m.ctl("exec", "true") }})
	show("Create and run", "MCP", work{5, m.settle, func() { a.startOne("env_create", nil) }})
	writeRandom(b, filepath.Join(m.home(), "big"), 10*linkRate)
	const tenSeconds = " what the link carries in 10 s"
	show("Send"+tenSeconds, "a bare TCP socket", work{1, nil, func() { sendBare(b, m, rack, l.addr(0)+":9", 10*linkRate) }})
	show("Upload"+tenSeconds, "meshctl", work{1, nil, func() { m.ctl("cp", "big", "api:") }})
	show("Download"+tenSeconds, "meshctl", work{1, nil, func() { m.ctl("cp", "api:big", "back") }})
	show("Print"+tenSeconds, "meshctl", work{1, nil, func() { m.local("meshctl exec -e api 'cat big' >/dev/null") }})
}
