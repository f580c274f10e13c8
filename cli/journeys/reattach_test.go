//go:build linux

package journeys

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// flaky is a client's connection that breaks when told to.
type flaky struct {
	net.Conn
	// cut is asked about all that passes. If it says yes, that is lost and the connection closed.
	cut func(data []byte, outgoing bool) bool
}

func (f flaky) Read(buffer []byte) (int, error) {
	n, err := f.Conn.Read(buffer)
	if f.cut(buffer[:n], false) {
		_ = f.Close()
		return 0, net.ErrClosed
	}
	return n, err
}

func (f flaky) Write(data []byte) (int, error) {
	if f.cut(data, true) {
		_ = f.Close()
		return 0, net.ErrClosed
	}
	return f.Conn.Write(data)
}

func (m *machine) flakyClient(cut func(data []byte, outgoing bool) bool) *client.Client {
	c := client.Over(func(context.Context) (net.Conn, error) {
		conn, err := net.Dial("unix", statedir.Dir(m.dir).Socket())
		return flaky{conn, cut}, err
	})
	m.t.Cleanup(func() { _ = c.Close() })
	return c
}

// cutOnce loses the first thing going one way that has the marker in it, and then calls after.
func cutOnce(marker string, way bool, after func()) func([]byte, bool) bool {
	var done atomic.Bool
	return func(data []byte, outgoing bool) bool {
		cut := outgoing == way && bytes.Contains(data, []byte(marker)) && done.CompareAndSwap(false, true)
		if cut {
			after()
		}
		return cut
	}
}

// cutEvery breaks the connection each time that so many bytes have passed, and counts the breaks and the bytes.
func cutEvery(bytes int64, cuts, total *atomic.Int64) func([]byte, bool) bool {
	return func(data []byte, _ bool) bool {
		now := total.Add(int64(len(data)))
		cut := now/bytes > (now-int64(len(data)))/bytes
		if cut {
			cuts.Add(1)
		}
		return cut
	}
}

func TestACutCallTakesEffectOnce(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	run := func(cut func([]byte, bool) bool, command string) (string, error) {
		var out bytes.Buffer
		_, err := m.flakyClient(cut).Workspace(env).Run(t.Context(), &api.StartRequest{Shell: command}, client.Streams{Stdout: &out, Stderr: &out})
		return out.String(), err
	}
	var cuts, total atomic.Int64
	count := func() { cuts.Add(1) }
	for _, lostRequest := range []bool{false, true} {
		out, err := run(cutOnce("MARK", lostRequest, count), "echo x >>lines; echo MARK")
		require.NoError(t, err)
		assert.Equal(t, "MARK\n", out)
	}
	assert.Equal(t, "x\nx", m.sh(env, "cat lines"))
	_, err := m.flakyClient(cutOnce("/home/dev/lines", false, count)).Workspace(env).Files.Edit(t.Context(), &api.EditFileRequest{Path: "lines", Old: []byte("x"), New: []byte("xy"), All: true})
	require.NoError(t, err)
	assert.Equal(t, "xy\nxy", m.sh(env, "cat lines"))
	assert.EqualValues(t, 3, cuts.Swap(0))

	t.Log("each byte passes once, both ways, through many breaks")
	const size = 48 << 20
	var echoed bytes.Buffer
	result, err := m.flakyClient(cutEvery(11<<20, &cuts, &total)).Workspace(env).Run(t.Context(), &api.StartRequest{Shell: "cat; exit 7"},
		client.Streams{Stdin: randomBytes(size), Stdout: &echoed, Stderr: &echoed})
	require.NoError(t, err)
	assert.EqualValues(t, 7, result.GetTask().GetExit().GetCode())
	assert.Equal(t, digest(t, randomBytes(size)), digest(t, &echoed))
	assert.Greater(t, cuts.Load(), int64(5))

	t.Log("a retry that meets another boot is not run again")
	_, err = run(cutOnce("MARK", false, func() { m.try("env", "cold-reset", env) }), "echo z >>lines; echo MARK")
	assert.True(t, fault.Is(err, fault.OutcomeUnknown), "%v", err)
	assert.Equal(t, "xy\nxy\nz", m.sh(env, "cat lines"))
}

func TestCutTransfersResume(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	dir := t.TempDir()
	const size = 200 << 20
	writeRandom(t, filepath.Join(dir, "big"), size)
	for i := range 200 {
		writeRandom(t, filepath.Join(dir, "tree", fmt.Sprint("d", i%7), fmt.Sprint("f", i)), size/200+int64(i))
	}
	root, err := os.OpenRoot(dir)
	require.NoError(t, err)
	defer root.Close()
	for _, name := range []string{"big", "tree"} {
		var cuts, total atomic.Int64
		w := m.flakyClient(cutEvery(70<<20, &cuts, &total)).Workspace(env)
		source, err := client.Local(root, name)
		require.NoError(t, err)
		sent, err := w.Upload(t.Context(), source, "", client.Transfer{})
		require.NoError(t, err)
		source, err = w.Remote(t.Context(), name)
		require.NoError(t, err)
		received, err := client.Download(t.Context(), source, root, name+".back", client.Transfer{})
		require.NoError(t, err)
		// Starting over would never get past the next break.
		assert.GreaterOrEqual(t, cuts.Load(), int64(5))
		assert.Equal(t, sent.GetSize(), received.GetSize())
		assert.Equal(t, sent.GetFiles(), received.GetFiles())
		m.must(m.command("diff", "-r", filepath.Join(dir, name), filepath.Join(dir, name+".back")))
	}
	assert.Empty(t, m.sh(env, "find . -name '.meshd-*'"))
}

func TestWorkOutlivesRestartsOfBothNodes(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack", slim())
	laptop := rack.addDevice("laptop", "")
	laptop.ctl("env", "create", "api")
	a := laptop.agent()
	a.call("shell_exec", args{"command": "python3 -q", "interactive": true})
	a.call("shell_provide_input", args{"input": "x = 6"})

	wait := background(t, laptop.meshctl("exec", "touch ready; for i in $(seq 100000); do echo $i; [ $((i % 1000)) != 0 ] || [ -e go ] || sleep 0.2; done; until [ -e go ]; do sleep 0.1; done; exit 7"))
	laptop.awaitFile("api", "ready")
	rack.kill()
	rack.start("up")
	laptop.kill()
	laptop.start("up")
	rack.down()
	rack.start("up")
	laptop.sh("api", "touch go")
	o := wait()
	assert.Equal(t, 7, o.code, o.stderr)
	assert.Equal(t, digest(t, strings.NewReader(laptop.sh("api", "seq 100000")+"\n")), digest(t, strings.NewReader(o.stdout)))
	assert.Contains(t, a.call("shell_provide_input", args{"input": "x * 7"}), "\n42\n")
	assert.Contains(t, laptop.agent().call("shell_send_raw", args{"input": ""}), "\n42\n", "a new bridge finds the member's only terminal")

	t.Log("a host that is so busy that its shim is slow to answer loses nothing by a restart")
	shim := rack.shims()[0]
	rack.down()
	require.NoError(t, syscall.Kill(shim, syscall.SIGSTOP))
	time.AfterFunc(7*time.Second, func() { _ = syscall.Kill(shim, syscall.SIGCONT) })
	rack.start("up")
	eventually(t, 20*time.Second, "the host", func() bool { return laptop.try("exec", "true").code == 0 })
	assert.Contains(t, a.call("shell_provide_input", args{"input": "x * 8"}), "\n48\n")

	t.Log("containerd is started again when it dies")
	children, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", rack.pid))
	require.NoError(t, err)
	killed := 0
	for _, file := range children {
		pids, _ := os.ReadFile(file)
		for pid := range strings.FieldsSeq(string(pids)) {
			if command, _ := os.ReadFile("/proc/" + pid + "/cmdline"); bytes.Contains(command, []byte("\x00containerd\x00")) {
				rack.must(rack.command("kill", "-9", pid))
				killed++
			}
		}
	}
	require.Equal(t, 1, killed)
	assert.Contains(t, a.call("shell_provide_input", args{"input": "x + 1"}), "\n7\n")
	eventually(t, 20*time.Second, "a restart of the workspace", func() bool { return laptop.try("env", "cold-reset", "api").code == 0 })
	assert.Equal(t, "go\nready", laptop.sh("api", "ls"))
}
