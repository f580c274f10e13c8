//go:build linux

package journeys

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"tailscale.com/envknob"

	"github.com/meshd-project/meshd/mesh/client"
)

var (
	// bin holds the programs and the images, and scratch the nodes' state.
	bin, scratch string
	lastPort     atomic.Int32
)

func TestMain(m *testing.M) {
	if err := setUp(); err != nil {
		fmt.Fprintf(os.Stderr, "%v: run these tests with `make test`\n", err)
		os.Exit(1)
	}
	code := m.Run()
	if err := errors.Join(shared.close(), os.RemoveAll(scratch)); err != nil {
		fmt.Fprintln(os.Stderr, "cleaning up:", err)
		code = 1
	}
	os.Exit(code)
}

func setUp() (err error) {
	if os.Geteuid() != 0 {
		return errors.New("not root")
	}
	if interfaces, err := net.Interfaces(); err != nil || slices.ContainsFunc(interfaces, func(i net.Interface) bool {
		return i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0
	}) {
		return errors.New("not in a closed network namespace")
	}
	if bin, err = filepath.Abs("../../bin"); err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(bin, "slim.tar")); err != nil {
		return err
	}
	lastPort.Store(20000)
	envknob.Setenv("TS_ASSUME_NETWORK_UP_FOR_TEST", "true")
	envknob.Setenv("TS_DISABLE_PORTMAPPER", "true")
	envknob.SetNoLogsNoSupport()
	if scratch, err = os.MkdirTemp("/var/tmp", "meshd-test-"); err != nil {
		return err
	}
	return os.Chmod(scratch, 0o755)
}

func freeAddr() string { return fmt.Sprint("127.0.0.1:", lastPort.Add(1)) }

// machine is one node, and the place where its user types.
type machine struct {
	t         testing.TB
	name, dir string
	env       []string
	// netns is the path of its network namespace, if it has one of its own.
	netns string
	// meshd is the program to run as the node.
	meshd string
	pid   int
}

// unmanaged is a machine that the test does not clean up after.
func unmanaged(t testing.TB, name string) *machine {
	parent, err := os.MkdirTemp(scratch, "")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(parent, 0o755))
	m := &machine{t: t, name: name, dir: filepath.Join(parent, name), meshd: filepath.Join(bin, "meshd")}
	// Under `make race`, each program would otherwise take a second to exit.
	m.env = []string{"PATH=" + bin + ":" + os.Getenv("PATH"), "HOME=" + parent, "MESHD_STATE_DIR=" + m.dir, "GORACE=atexit_sleep_ms=0"}
	return m
}

func newMachine(t testing.TB, name string) *machine {
	m := unmanaged(t, name)
	t.Cleanup(func() {
		if t.Failed() {
			log, _ := os.ReadFile(filepath.Join(m.dir, "meshd.log"))
			t.Logf("the log of %s ends:\n%s", name, log[max(0, len(log)-3000):])
		}
		require.NoError(t, m.destroy())
	})
	return m
}

// onOwnDisk is a machine whose state directory is a file system of 1100 MiB.
func onOwnDisk(t testing.TB, name string) *machine {
	m := unmanaged(t, name)
	image := filepath.Join(filepath.Dir(m.dir), "disk.img")
	require.NoError(t, os.Mkdir(m.dir, 0o700))
	m.must(m.command("sh", "-ec", `truncate -s 1100M "$0"; mkfs.ext4 -q -m0 "$0"; mount -o loop "$0" "$1"`, image, m.dir))
	t.Cleanup(func() {
		m.must(m.command(m.meshd, "down", "--all"))
		m.must(m.command("umount", m.dir))
		require.NoError(t, os.RemoveAll(filepath.Dir(m.dir)))
	})
	return m
}

func (m *machine) destroy() error {
	m.signal(syscall.SIGCONT)
	if out, err := m.command(m.meshd, "down", "--all").CombinedOutput(); err != nil {
		return fmt.Errorf("%s: meshd down --all: %w: %s", m.name, err, out)
	}
	log, _ := os.ReadFile(filepath.Join(m.dir, "meshd.log"))
	if _, race, found := bytes.Cut(log, []byte("DATA RACE")); found {
		return fmt.Errorf("%s has a data race: %.4000s", m.name, race)
	}
	return os.RemoveAll(filepath.Dir(m.dir))
}

// in returns the machine for use in another test, such as a subtest.
func (m *machine) in(t testing.TB) *machine {
	c := *m
	c.t, c.env = t, slices.Clone(m.env)
	return &c
}

// with returns the machine with more variables set.
func (m *machine) with(env ...string) *machine {
	c := m.in(m.t)
	c.env = append(c.env, env...)
	return c
}

func (m *machine) command(program string, args ...string) *exec.Cmd {
	if m.netns != "" && program == m.meshd {
		program, args = "nsenter", append([]string{"--net=" + m.netns, program}, args...)
	}
	cmd := exec.Command(program, args...)
	cmd.Env, cmd.Dir = m.env, filepath.Dir(m.dir)
	return cmd
}

func (m *machine) meshctl(args ...string) *exec.Cmd {
	return m.command(filepath.Join(bin, "meshctl"), args...)
}

type outcome struct {
	stdout, stderr string
	code           int
}

func finish(cmd *exec.Cmd) outcome {
	var stdout, stderr bytes.Buffer
	if cmd.Stdout == nil {
		cmd.Stdout = &stdout
	}
	cmd.Stderr = &stderr
	if err := cmd.Start(); err != nil {
		return outcome{stderr: err.Error(), code: -1}
	}
	defer time.AfterFunc(3*time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	_ = cmd.Wait()
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (m *machine) must(cmd *exec.Cmd) string {
	m.t.Helper()
	o := finish(cmd)
	require.Zero(m.t, o.code, "%s: %s\n%s%s", m.name, cmd, o.stdout, o.stderr)
	return o.stdout
}

// try runs meshctl.
func (m *machine) try(args ...string) outcome { return finish(m.meshctl(args...)) }

// ctl runs meshctl, which has to succeed, and returns its output without the last newline.
func (m *machine) ctl(args ...string) string {
	m.t.Helper()
	return strings.TrimSuffix(m.must(m.meshctl(args...)), "\n")
}

// sh runs shell text in a workspace.
func (m *machine) sh(env, text string) string {
	m.t.Helper()
	return m.ctl("exec", "-e", env, text)
}

// pipe runs meshctl with something on its stdin.
func (m *machine) pipe(stdin io.Reader, args ...string) outcome {
	cmd := m.meshctl(args...)
	cmd.Stdin = stdin
	return finish(cmd)
}

type failure struct {
	Code, Kind, Message, Hint string
	Retryable                 bool
}

type report[T any] struct {
	SchemaVersion, Command, Status string
	Data                           T
	Failure                        *failure
	Warnings                       []string
}

func parseReport[T any](t testing.TB, o outcome) report[T] {
	t.Helper()
	var r report[T]
	require.NoError(t, json.Unmarshal([]byte(o.stdout), &r), "%s%s", o.stdout, o.stderr)
	return r
}

// data runs meshctl for its JSON.
func data[T any](m *machine, args ...string) T {
	m.t.Helper()
	r := parseReport[T](m.t, m.try(append([]string{"-o", "json"}, args...)...))
	require.Nil(m.t, r.Failure, "%s: meshctl %v", m.name, args)
	return r.Data
}

func items[T any](m *machine, args ...string) []T {
	m.t.Helper()
	return data[struct{ Items []T }](m, args...).Items
}

func (m *machine) failsWith(code string, cmd *exec.Cmd) failure {
	m.t.Helper()
	o := finish(cmd)
	r := parseReport[json.RawMessage](m.t, o)
	require.NotNil(m.t, r.Failure, "%s: %s succeeded", m.name, cmd)
	require.Equal(m.t, code, r.Failure.Code, "%s: %s: %+v", m.name, cmd, r.Failure)
	require.NotZero(m.t, o.code)
	return *r.Failure
}

// refused runs meshctl, which has to fail with a code.
func (m *machine) refused(code string, args ...string) failure {
	m.t.Helper()
	return m.failsWith(code, m.meshctl(append([]string{"-o", "json"}, args...)...))
}

func (m *machine) startCommand(args ...string) *exec.Cmd {
	return m.command(m.meshd, append(args, "-d", "-o", "json")...)
}

// start runs `meshd up` or `meshd join`, detached.
func (m *machine) start(args ...string) *machine {
	m.t.Helper()
	m.borrowImage(args)
	r := parseReport[struct{ Pid int }](m.t, finish(m.startCommand(args...)))
	require.Nil(m.t, r.Failure, "%s: meshd %v", m.name, args)
	m.pid = r.Data.Pid
	return m
}

func (m *machine) down() {
	m.t.Helper()
	m.must(m.command(m.meshd, "down"))
	m.pid = 0
}

func (m *machine) signal(s syscall.Signal) {
	if m.pid > 0 {
		_ = syscall.Kill(m.pid, s)
	}
}

func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	return err == nil && (!bytes.Contains(stat, []byte(") Z ")) || len(threads) > 1)
}

// kill is SIGKILL.
func (m *machine) kill() {
	m.t.Helper()
	m.signal(syscall.SIGKILL)
	eventually(m.t, 20*time.Second, "meshd to die", func() bool { return !alive(m.pid) })
	m.pid = 0
}

// found starts a mesh with alice as its admin.
func found(t testing.TB, name string, flags ...string) *machine {
	t.Helper()
	return newMachine(t, name).start(append([]string{"up", "--name", name, "--member", "alice", "--listen", freeAddr()}, flags...)...)
}

// admit invites a machine, and joins it.
func (m *machine) admit(newcomer *machine, invite string, flags ...string) *machine {
	m.t.Helper()
	token := m.ctl(append([]string{"invite"}, strings.Fields(invite)...)...)
	if strings.Contains(invite, "--host") && newcomer.netns == "" {
		flags = append(flags, "--listen", freeAddr())
	}
	return newcomer.start(append([]string{"join", token, "--name", newcomer.name}, flags...)...)
}

func (m *machine) addServer(name string, flags ...string) *machine {
	m.t.Helper()
	return m.admit(newMachine(m.t, name), "--host", append(flags, "--server")...)
}

func (m *machine) addDevice(name, invite string, flags ...string) *machine {
	m.t.Helper()
	return m.admit(newMachine(m.t, name), invite, flags...)
}

func (m *machine) client() *client.Client {
	c, err := client.New(m.dir)
	require.NoError(m.t, err)
	m.t.Cleanup(func() { _ = c.Close() })
	return c
}

type nodeRow struct {
	Name, Role            string
	Voter, Leader, Online bool
}

type leaseRow struct {
	Env, Holder string
	Token       uint64
	ExpiresAt   time.Time
	Waiting     []string
}

type envRow struct{ Id, Name, Node, State, Owner string }

// awaitVoters waits until the mesh has a leader and just so many voters, and returns the leader's name.
func (m *machine) awaitVoters(want int) (leader string) {
	m.t.Helper()
	eventually(m.t, 40*time.Second, fmt.Sprint(want, " voters and a leader"), func() bool {
		voters := 0
		leader = ""
		for _, n := range items[nodeRow](m, "node", "list") {
			if n.Voter {
				voters++
			}
			if n.Leader {
				leader = n.Name
			}
		}
		return voters == want && leader != ""
	})
	return leader
}

func (m *machine) state(env string) string { return data[envRow](m, "env", "status", env).State }

// eventually returns how long the condition took to hold. Most conditions run meshctl, so a long wait looks less often.
func eventually(t testing.TB, limit time.Duration, what string, holds func() bool) time.Duration {
	t.Helper()
	began := time.Now()
	for !holds() {
		require.Less(t, time.Since(began), limit, "waiting for %s", what)
		time.Sleep(20*time.Millisecond + min(time.Since(began)/20, 200*time.Millisecond, max(0, limit-time.Since(began))))
	}
	return time.Since(began)
}

// background starts a command, and returns what waits for its outcome.
func background(t testing.TB, cmd *exec.Cmd) (wait func() outcome) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if cmd.Stdout == nil {
		cmd.Stdout = &stdout
	}
	cmd.Stderr = &stderr
	require.NoError(t, cmd.Start())
	ctx, done := context.WithCancel(context.Background())
	go func() {
		_ = cmd.Wait()
		done()
	}()
	t.Cleanup(func() { _ = cmd.Process.Kill() })
	return func() outcome {
		t.Helper()
		select {
		case <-ctx.Done():
		case <-time.After(90 * time.Second):
			require.FailNow(t, "it has not ended", "%s", cmd)
		}
		return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
	}
}

// awaitFile waits for a file in a workspace, which takes no lease.
func (m *machine) awaitFile(env, path string) {
	m.t.Helper()
	eventually(m.t, 20*time.Second, path, func() bool { return m.try("file", "read", "-e", env, path).code == 0 })
}

func atOnce(n int, do func(int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { do(i) })
	}
	all.Wait()
}
