//go:build linux

package journeys

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

// benchMesh is three servers and a device. Workspaces are on rack2, which does not lead.
type benchMesh struct {
	*machine
	racks [3]*machine
}

func newBenchMesh(b *testing.B, machineFor func(testing.TB, string) *machine, network ...string) benchMesh {
	rack1 := machineFor(b, "rack1").start(append([]string{"up", "--name=rack1", "--member=alice", "--private", "--storage=dir", "--listen", freeAddr()}, network...)...)
	m := benchMesh{racks: [3]*machine{
		rack1, rack1.admit(machineFor(b, "rack2"), "--host", "--server", "--base-image", filepath.Join(bin, "bench.tar"), "--metrics", freeAddr()),
		rack1.admit(machineFor(b, "rack3"), "--host", "--server", "--storage=dir", "--private"),
	}}
	m.machine = rack1.admit(machineFor(b, "laptop"), "", "--metrics", freeAddr()).with("MESHCTL_ENV=api")
	m.awaitVoters(3)
	m.ctl("team", "create", "core")
	m.ctl("profiles", "set", "standard", "--max-envs=20000")
	m.ctl("env", "create", "shared", "--team=core", "--node=rack2", "--replicas=0")
	m.ctl("env", "create", "api", "--node=rack2", "--replicas=0")
	m.settle()
	return m
}

// settle lets what one side has left to do in the background end before anything is timed.
func (m *machine) settle() {
	m.local("sync")
	time.Sleep(time.Second)
}

// startOne is meshd's create, to the first command's output.
func (a *agent) startOne(tool string, given args) {
	a.call("shell_exec", args{"command": "echo up", "environment": field(a.t, a.call(tool, given), "env_id")})
}

func (m benchMesh) removeStarted() {
	c := m.client()
	list, err := c.List(m.t.Context(), false)
	require.NoError(m.t, err)
	atOnce(len(list.GetItems()), func(i int) {
		if env := list.GetItems()[i].GetEnv(); env.GetName() != "api" && env.GetName() != "shared" {
			_, err := c.Workspace(env.GetId()).Envs.Delete(m.t.Context(), &api.DeleteRequest{Purge: true})
			require.NoError(m.t, err)
		}
	})
}

// writeTree makes files of random bytes, a hundred to a directory, with sizes spread evenly up to twice the mean.
func writeTree(t testing.TB, dir string, files, mean int) {
	random := rand.NewChaCha8([32]byte{2})
	for i := range files {
		path, content := filepath.Join(dir, fmt.Sprint(i/100), fmt.Sprint(i)), make([]byte, rand.New(random).IntN(2*mean))
		_, _ = random.Read(content)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, content, 0o644))
	}
}

func BenchmarkPeers(b *testing.B) {
	c, m, r := &comparison{b: b}, newBenchMesh(b, newMachine), newRivals(b)
	defer c.finish()
	for _, part := range []struct {
		name string
		run  func(*comparison, benchMesh, rivals)
	}{
		{"exec", compareCalls}, {"preview", comparePreviews}, {"transfer", compareTransfers}, {"fork", compareForks},
		{"create", compareCreation}, {"memory", compareMemory}, {"lease", compareLeases},
	} {
		b.Run(part.name, func(b *testing.B) {
			m.settle()
			part.run(c, benchMesh{m.in(b), m.racks}, rivals{r.in(b)})
		})
	}
}

func compareCreation(c *comparison, m benchMesh, r rivals) {
	const peer = "`docker run -d` + `exec`"
	a, pause := m.agent(), func() { time.Sleep(500 * time.Millisecond) }
	create, docker := func() { a.startOne("env_create", args{"node": "rack2"}) }, work{15, pause, func() { r.start() }}
	c.race(target{"Create and run a command", peer, 10, 20}, work{15, pause, create}, docker)
	// Spares are kept only for the image called base.
	m.ctl("image", "import", filepath.Join(bin, "bench.tar"), "--name=unspared", "--node=rack2")
	m.settle()
	c.race(target{"The same with no spare ready", peer, 3, 4}, work{15, pause, func() { a.startOne("env_create", args{"node": "rack2", "image": "unspared"}) }}, docker)
	clean := func() {
		m.removeStarted()
		r.removeStarted()
		m.settle()
	}
	defer clean()
	c.race(target{"50 creates at once", peer, 3, 5},
		work{3, clean, func() { atOnce(50, func(int) { create() }) }}, work{3, clean, func() { atOnce(50, func(int) { r.start() }) }})
}

func compareCalls(c *comparison, m benchMesh, r rivals) {
	const peer = "`ssh` over a ControlMaster"
	a, ssh := m.agent(), work{200, nil, func() { r.must(r.ssh("peer", "true")) }}
	c.race(target{"`shell_exec` of `true`, TCP", peer, 3, 4}, work{500, nil, func() { a.exec("true") }}, ssh)
	c.race(target{"`meshctl exec true`, the whole process", peer, 1, 2}, work{200, nil, func() { m.ctl("exec", "true") }}, ssh)
	a.open("python3 -q")
	c.race(target{"A line to a Python REPL", peer, 2, 4}, work{500, nil, func() { a.call("shell_provide_input", args{"input": "1"}) }}, ssh)
	id := r.start()
	defer r.removeStarted()
	c.race(target{"Wake and run a command", "`docker unpause` + `exec`", 10, 20}, work{50, func() { m.ctl("env", "sleep") }, func() { a.exec("echo up") }},
		work{50, func() { r.docker("pause", id) }, func() {
			r.docker("unpause", id)
			r.docker("exec", id, "bash", "-c", "echo up")
		}})
	far := newBenchMesh(m.t.(*testing.B), onTailnet, "--login-server", startTailnet(m.t).HTTPTestServer.URL).agent()
	c.race(target{"`shell_exec` of `true`, tsnet", peer, 3, 4}, work{500, nil, func() { far.exec("true") }}, ssh)
}

func compareForks(c *comparison, m benchMesh, r rivals) {
	tree := filepath.Join(m.home(), "big-tree")
	writeTree(m.t, tree, 30_000, 66_667)
	id, a := r.start(), m.agent()
	m.ctl("env", "create", "original", "--node=rack2", "--replicas=0")
	m.ctl("cp", "-r", tree, "original:")
	r.docker("cp", tree, id+":/home/dev/")
	require.NoError(m.t, os.RemoveAll(tree))
	c.race(target{"Fork 2 GB in 30,000 files and run a command", "`docker commit` + `run`", 100, 200},
		work{12, m.settle, func() { a.startOne("env_fork", args{"environment": "original"}) }},
		work{3, func() {
			// Docker would otherwise find that it has the layer already.
			r.docker("exec", id, "touch", "/home/dev/big-tree")
			m.settle()
		}, func() { r.docker("run", "--label=made", r.docker("commit", id), "bash", "-c", "echo up") }})
	m.removeStarted()
	r.removeStarted()
	r.docker("image", "prune", "-f")
}

func compareTransfers(c *comparison, m benchMesh, r rivals) {
	big, tree, back := filepath.Join(m.home(), "big"), filepath.Join(m.home(), "tree"), filepath.Join(m.home(), "back")
	writeRandom(m.t, big, 1e9)
	writeTree(m.t, tree, 30_000, 2000)
	remove := func(names string) func() {
		return func() {
			m.sh("api", "rm -rf "+names)
			r.must(r.ssh("peer", "rm -rf "+names))
			require.NoError(m.t, os.RemoveAll(back))
			m.settle()
		}
	}
	defer remove("big tree")()
	meshctl := func(args ...string) func() { return func() { m.ctl(args...) } }
	run := func(program string, args ...string) func() { return func() { r.must(r.command(program, args...)) } }
	c.race(target{"Upload 1 GB", "`scp`", 1, 2}, work{3, remove("big"), meshctl("cp", big, ":")}, work{3, remove("big"), run("scp", r.sshConfig(), big, "peer:")})
	m.ctl("cp", big, ":")
	c.race(target{"Download 1 GB", "`scp`", 1, 2}, work{3, remove("none"), meshctl("cp", ":big", back)}, work{3, remove("none"), run("scp", r.sshConfig(), "peer:big", back)})
	c.race(target{"Upload 30,000 small files", "`rsync -a` over ssh", 1, 2},
		work{3, remove("tree"), meshctl("cp", "-r", tree, ":")}, work{3, remove("tree"), run("rsync", "-a", "-essh "+r.sshConfig(), tree, "peer:")})
	m.ctl("cp", "-r", tree, ":")
	c.race(target{"Download 30,000 small files", "`rsync -a` over ssh", 1, 2},
		work{3, remove("none"), meshctl("cp", "-r", ":tree", back)}, work{3, remove("none"), run("rsync", "-a", "-essh "+r.sshConfig(), "peer:tree", back)})
}

func comparePreviews(c *comparison, m benchMesh, r rivals) {
	const nginx = `mkdir -p /tmp/www; cd /tmp/www; head -c 1000 /dev/urandom >small; head -c 20000000 /dev/urandom >large
		echo 'pid /tmp/www/pid; events {} http { access_log off; server { listen 127.0.0.1:8080; root /tmp/www; } }' >conf; sudo nginx -c /tmp/www/conf -e /tmp/www/log </dev/null >log 2>&1`
	m.sh("api", nginx)
	r.must(r.ssh("peer", nginx))
	r.must(r.ssh("-Oforward", "-L18080:127.0.0.1:8080", "peer"))
	name, port, _ := strings.Cut(strings.TrimPrefix(data[previewRow](m.machine, "preview", "add", "8080").URL, "http://"), ":")
	port = strings.TrimSuffix(port, "/")
	require.Equal(m.t, http.StatusOK, newVisitor(m.t, dialLocalhost, nil).status("http://"+name+":"+port+"/small"))
	// wrk returns the milliseconds that it takes to serve so many requests.
	wrk := func(port, file, connections string, requests float64) float64 {
		out := m.must(m.command("wrk", "-t1", "-d3s", "-c"+connections, "-HHost: "+name, "http://127.0.0.1:"+port+"/"+file))
		require.NotContains(m.t, out, "Non-2xx")
		rate, err := strconv.ParseFloat(regexp.MustCompile(`Requests/sec:\s*(\S+)`).FindStringSubmatch(out)[1], 64)
		require.NoError(m.t, err)
		return 1000 * requests / rate
	}
	for _, load := range []struct {
		work, file, connections string
		requests                float64
	}{{"10,000 preview requests, 16 at once", "small", "16", 10_000}, {"1 GB through a preview", "large", "1", 50}} {
		var ours, theirs []float64
		for range 3 {
			ours, theirs = append(ours, wrk(port, load.file, load.connections, load.requests)), append(theirs, wrk("18080", load.file, load.connections, load.requests))
		}
		c.add(target{load.work, "`ssh -L`", 1, 2}, costOf(ours), costOf(theirs))
	}
}

// pss adds up the proportional memory, in MiB, of the processes that run some programs.
func pss(t testing.TB, match func(program string) bool) (mib float64) {
	all, err := procfs.AllProcs()
	require.NoError(t, err)
	for _, p := range all {
		if program, _ := p.Executable(); match(program) {
			use, _ := p.ProcSMapsRollup()
			mib += float64(use.Pss) / (1 << 20)
		}
	}
	return mib
}

func compareMemory(c *comparison, m benchMesh, r rivals) {
	const count = 50
	each := func(start func(), match func(string) bool) cost {
		before := pss(m.t, match)
		for range count {
			start()
		}
		time.Sleep(10 * time.Second)
		return costOf([]float64{(pss(m.t, match) - before) / count})
	}
	// It starts afresh, so that memory which earlier rows have freed hides none of its growth.
	m.racks[1].down()
	m.racks[1].start("up")
	m.settle()
	a := m.agent()
	ours := each(func() { a.startOne("env_create", args{"node": "rack2"}) }, func(program string) bool {
		return strings.HasPrefix(filepath.Base(program), "meshd")
	})
	m.removeStarted()
	theirs := each(func() { r.start() }, func(program string) bool {
		return strings.HasPrefix(program, peerProgram("")) || filepath.Base(program) == "sleep"
	})
	r.removeStarted()
	c.print(row{target{"Memory for each idle workspace, in MiB", "Docker", theirs.median / 8, theirs.median / 4}, "under 8 / under 4", ours, theirs})
}

func compareLeases(c *comparison, m benchMesh, _ rivals) {
	leader := func() *machine { return m.racks[m.awaitVoters(3)[len("rack")]-'1'] }
	e, shared := newEtcd(m.t.(*testing.B)), leader().client().Workspace("shared")
	acquire := func() error {
		_, err := shared.Leases.Acquire(m.t.Context(), &api.LeaseRequest{Ttl: durationpb.New(time.Minute)})
		return err
	}
	release := func() {
		_, err := shared.Leases.Release(m.t.Context(), client.Empty)
		require.NoError(m.t, err)
	}
	c.race(target{"Acquire and release a lease, at the leader", "etcd's lock, at its leader", 1, 2}, work{500, nil, func() {
		require.NoError(m.t, acquire())
		release()
	}}, work{500, nil, e.locker(e.leader())})

	shared = m.client().Workspace("shared")
	var (
		killed *machine
		member = -1
		lock   func()
	)
	c.race(target{"Kill the leader, until the next grant", "etcd", 1, 2}, work{5, func() {
		if killed != nil {
			killed.start("up")
			time.Sleep(2 * time.Second)
		}
		killed = leader()
	}, func() {
		killed.kill()
		eventually(m.t, time.Minute, "a grant", func() bool { return acquire() == nil })
		release()
	}}, work{5, func() {
		if member >= 0 {
			e.start(member)
			time.Sleep(2 * time.Second)
		}
		member = e.leader()
		lock = e.locker((member + 1) % 3)
	}, func() {
		require.NoError(m.t, e.members[member].Process.Kill())
		lock()
	}})
}
