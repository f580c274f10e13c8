//go:build linux

package journeys

import (
	"net"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// needs takes one each of what the kernel counts by user.
const needs = `python3 -c '
import ctypes, signal, threading
libc = ctypes.CDLL(None)
assert libc.inotify_add_watch(libc.inotify_init(), b"/", 2) > 0
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
signal.pthread_kill(threading.get_ident(), signal.SIGRTMIN)'`

// floodingServer writes without end on port 9, and reads nothing.
func floodingServer(n *internet) (hangUp func()) {
	l, open, flood := n.listen(n.router, publicIP+":9"), make(chan net.Conn, 8192), make([]byte, 8<<20)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, _ = conn.(*net.TCPConn).SetReadBuffer(8192), conn.(*net.TCPConn).SetWriteBuffer(8192)
			open <- conn
			go func(conn net.Conn) { _, _ = conn.Write(flood) }(conn)
		}
	}()
	return func() {
		for len(open) > 0 {
			_ = (<-open).Close()
		}
	}
}

func TestAHostileWorkspaceCostsOnlyItsOwnShare(t *testing.T) {
	t.Parallel()
	n, m := newInternet(t), metered{metrics: freeAddr()}
	m.machine = n.rack().start("up", "--name=rack", "--member=alice", slim(), "--metrics", m.metrics)
	hangUp := floodingServer(n)
	m.ctl("profiles", "set", "small", "--memory=512M", "--processes=200", "--cpus=0.5", "--disk=200M")
	m.ctl("env", "create", "calm")
	m.ctl("env", "create", "wild", "--profile=small")
	m.ctl("cp", testdata(t, "hostile.py"), "wild:")
	m.atRest(2)
	before := m.footprint()
	othersWork := func(beside string) {
		began := time.Now()
		m.sh("calm", needs+"; head -c 20M /dev/zero >file; rm file")
		m.local(needs)
		assert.Len(t, items[envRow](m.machine, "env", "list"), 2)
		m.ctl("env", "stats", "wild")
		assert.Less(t, time.Since(began), 15*time.Second, beside)
		now := m.footprint()
		assert.Less(t, now.Heap, before.Heap+1024, beside)
		t.Logf("beside %s: %s, %+.0f", beside, time.Since(began), now)
	}
	for _, command := range []string{
		"python3 hostile.py inotify", "python3 hostile.py signals", "python3 hostile.py connections " + publicIP, "sudo python3 hostile.py garbage",
		"touch done; f() { f | f & }; f; sleep 600", `touch done; sudo bash -c 'f() { f | f & }; f; sleep 600'`,
		"touch done; while :; do tail /dev/zero; done", "touch done; cat /dev/zero >/dev/shm/all", "touch done; yes & yes >&2",
		"touch done; cat /dev/zero >all; sleep 600",
	} {
		m.ctl("exec", "-e", "wild", "--background", command)
		eventually(t, time.Minute, command, func() bool {
			done, _ := filepath.Glob(filepath.Join(m.dir, "host/disks/*/upper/home/dev/done"))
			return len(done) > 0
		})
		time.Sleep(500 * time.Millisecond)
		othersWork(command)
		m.ctl("env", "cold-reset", "wild")
		hangUp()
		m.sh("wild", "rm -rf done all watched")
	}

	require.NoError(t, syscall.Kill(m.guests("wild")[0], syscall.SIGSTOP))
	wait := background(t, m.meshctl("exec", "-e", "wild", "true"))
	othersWork("a guest that does not answer")
	m.ctl("env", "cold-reset", "wild")
	assert.Contains(t, wait().stderr, "stopped during the call")
	// Go keeps half a KiB for each goroutine of the most that it has had at once, and each of the connections had several.
	before.Heap += 16
	m.staysNear(before)
}

func TestPlantedSymlinksLeadTheNodeNowhere(t *testing.T) {
	for _, storage := range []string{"btrfs", "dir"} {
		t.Run(storage, func(t *testing.T) {
			t.Parallel()
			m := found(t, "rack", slim(), "--storage="+storage)
			const secret = "known only to the host"
			outside := filepath.Join(m.home(), "outside")
			m.local("mkdir outside; for f in file .credentials.json auth.json; do echo '" + secret + "' >outside/$f; done")
			state := func() string { return m.local("find outside -printf '%p %m %U %s %C@\n'") }
			untouched := state()
			m.ctl("env", "create", "wild")
			m.sh("wild", "mkdir .claude .codex; echo mine | tee .claude/.credentials.json .codex/auth.json")
			m.ctl("env", "checkpoint", "wild", "clean")
			m.sh("wild", `sudo sh -ec 'rm -rf .claude .codex /.meshd/runs; mkdir .codex
				for name in .claude /root/.claude /.meshd/runs /home/other /usr/local/share/ca-certificates /unused /work; do rm -rf $name; ln -s $0 $name; done
				for name in .codex/auth.json /etc/hosts /etc/resolv.conf /etc/.meshd-new /.meshd/crash.log; do ln -sf $0/file $name; done
				mkfifo .gemini /home/pipe
				ln -s ../../../../../../../../../..$0 relative' `+outside)
			m.ctl("env", "checkpoint", "wild", "planted")
			for _, line := range []string{
				"env stats wild", "env cold-reset wild", "env fork wild copy", "env export wild wild.tar", "cp -r wild:/home home",
				"env restore wild clean", "env restore wild planted", "env cold-reset wild",
			} {
				m.local("meshctl " + line)
			}
			assert.Equal(t, outside, m.sh("copy", "readlink .claude"))
			for _, env := range []string{"wild", "copy"} {
				assert.Empty(t, m.sh(env, "sudo grep -Dskip -Rs '"+secret+"' /home /root /etc/hosts /.meshd/runs; true"))
				m.ctl("env", "delete", env, "--purge")
			}
			assert.Empty(t, m.local("grep -rl '"+secret+"' home wild.tar "+m.dir+"/host/vaults || true"))
			assert.Equal(t, untouched, state())
		})
	}
}
