//go:build linux

package journeys

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

// measure reports the median and the slowest of some runs. Before each, prepare runs untimed.
func measure(b *testing.B, name string, runs int, prepare, run func()) {
	b.Run(name, func(b *testing.B) {
		times := make([]float64, runs)
		for i := range times {
			if prepare != nil {
				prepare()
			}
			began := time.Now()
			run()
			times[i] = float64(time.Since(began).Microseconds()) / 1000
		}
		slices.Sort(times)
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(times[runs/2], "ms-median")
		b.ReportMetric(times[runs*99/100], "ms-p99")
	})
}

// benchMesh is three servers and a device. Every timed call goes from the device to a server that does not lead.
func benchMesh(b *testing.B, machineFor func(testing.TB, string) *machine, network ...string) *machine {
	rack1 := machineFor(b, "rack1").start(append([]string{"up", "--name=rack1", "--member=alice", "--private", "--storage=dir", "--listen", freeAddr()}, network...)...)
	rack1.admit(machineFor(b, "rack2"), "--host", "--server", slim())
	rack1.admit(machineFor(b, "rack3"), "--host", "--server", "--storage=dir")
	laptop := rack1.admit(machineFor(b, "laptop"), "")
	laptop.awaitVoters(3)
	laptop.ctl("team", "create", "core")
	laptop.ctl("env", "create", "shared", "--team=core", "--node=rack2")
	laptop.ctl("env", "create", "api", "--node=rack2")
	laptop.must(laptop.command("sync"))
	time.Sleep(2 * time.Second)
	return laptop
}

func benchCalls(b *testing.B, m *machine) {
	a, w := m.agent(), m.client().Workspace("api")
	measure(b, "exec/mcp", 500, nil, func() { a.exec("true") })
	measure(b, "exec/go", 500, nil, func() {
		_, err := w.Run(b.Context(), &api.StartRequest{Shell: "true"}, client.Streams{Stdout: io.Discard, Stderr: io.Discard})
		require.NoError(b, err)
	})
	measure(b, "exec/meshctl", 200, nil, func() { m.ctl("exec", "true") })
	a.open("python3 -q")
	measure(b, "repl-line/mcp", 300, nil, func() { a.call("shell_provide_input", args{"input": "1"}) })
}

func BenchmarkTailnet(b *testing.B) {
	benchCalls(b, benchMesh(b, onTailnet, "--login-server", startTailnet(b).HTTPTestServer.URL))
}

func BenchmarkTCP(b *testing.B) {
	m := benchMesh(b, newMachine)
	benchCalls(b, m)
	a, c := m.agent(), m.client()
	a.exec("true")
	measure(b, "code-run/mcp", 300, nil, func() { a.call("code_run", args{"language": "python", "code": "1"}) })
	measure(b, "write-4KiB/mcp", 200, nil, func() { a.call("file_write", args{"path": "f", "content": fmt.Sprintf("%4096d", 1)}) })
	measure(b, "read-4KiB/mcp", 300, nil, func() { a.call("file_read", args{"path": "f"}) })
	measure(b, "wake/mcp", 50, func() { m.ctl("env", "sleep") }, func() { a.exec("true") })
	measure(b, "start-stopped/mcp", 15, func() { m.ctl("env", "stop") }, func() { a.exec("true") })

	shared := c.Workspace("shared")
	measure(b, "lease-and-release/go", 200, nil, func() {
		_, err := shared.Leases.Acquire(b.Context(), &api.LeaseRequest{Ttl: durationpb.New(time.Minute)})
		require.NoError(b, err)
		_, err = shared.Leases.Release(b.Context(), client.Empty)
		require.NoError(b, err)
	})
	measure(b, "exec-taking-the-lease/meshctl", 100, nil, func() { m.ctl("exec", "-e", "shared", "true") })

	creator := m.agent()
	create := func() {
		creator.call("env_create", args{"node": "rack2"})
		creator.exec("true")
	}
	pause := func() { time.Sleep(600 * time.Millisecond) }
	measure(b, "create-and-exec/mcp", 15, pause, create)
	measure(b, "create-and-exec/meshctl", 15, pause, func() {
		m.ctl("env", "create", "--node=rack2")
		m.ctl("exec", "true")
	})
	measure(b, "create-and-exec-no-spare/mcp", 15, nil, create)
	benchBulk(b, m.with("MESHCTL_ENV=api"))
}

func benchBulk(b *testing.B, m *machine) {
	dir := filepath.Dir(m.dir)
	writeRandom(b, filepath.Join(dir, "big"), 1<<30)
	for i := range 100000 {
		path := filepath.Join(dir, "tree", fmt.Sprint(i/100), fmt.Sprint(i))
		require.NoError(b, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(b, os.WriteFile(path, fmt.Appendf(nil, "%1000s\nline %d\n", "", i), 0o644))
	}
	clean := func(remote, local string) func() {
		return func() {
			m.sh("api", "rm -rf "+remote+"; sync")
			require.NoError(b, os.RemoveAll(filepath.Join(dir, local)))
		}
	}
	measure(b, "upload-1GiB/meshctl", 3, clean("big", "none"), func() { m.ctl("cp", "big", ":") })
	measure(b, "download-1GiB/meshctl", 3, clean("none", "back"), func() { m.ctl("cp", ":big", "back") })
	measure(b, "output-1GiB/meshctl", 3, nil, func() {
		cmd := m.meshctl("exec", "cat big")
		cmd.Stdout = io.Discard
		m.must(cmd)
	})
	measure(b, "upload-100000-files/meshctl", 1, clean("tree", "none"), func() { m.ctl("cp", "-r", "tree", ":") })
	measure(b, "download-100000-files/meshctl", 1, clean("none", "back"), func() { m.ctl("cp", "-r", ":tree", "back") })
	measure(b, "grep-100000-files/meshctl", 3, nil, func() { require.Equal(b, "999/99999:2:line 99999", m.ctl("file", "grep", "line 9{5}", "tree")) })
}
