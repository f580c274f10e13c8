//go:build linux

package journeys

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// daemon runs a program until the benchmark ends.
func (m *machine) daemon(cmd *exec.Cmd) *exec.Cmd {
	require.NoError(m.t, cmd.Start())
	m.t.Cleanup(func() { _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait() })
	return cmd
}

func peerProgram(path string) string { return filepath.Join(bin, "peers", path) }

// rivals is a machine with Docker, and with an SSH server in a container of the image that meshd gets.
type rivals struct{ *machine }

func newRivals(b *testing.B) rivals {
	m := newMachine(b, "rivals")
	m = m.with("PATH="+peerProgram("usr/bin")+":"+os.Getenv("PATH"), "DOCKER_HOST=unix://"+m.home()+"/docker.sock")
	m.local("echo {} >daemon.json; ssh-keygen -q -t ed25519 -N '' -f key")
	r := rivals{m}
	b.Cleanup(func() { m.local("umount run/netns/default || true") })
	m.daemon(m.command(peerProgram("usr/sbin/dockerd"), "--config-file=daemon.json", "--host=unix://"+m.home()+"/docker.sock", "--iptables=false",
		"--data-root="+m.home()+"/data", "--exec-root="+m.home()+"/run", "--pidfile="+m.home()+"/pid", "--containerd-namespace=meshd-bench"))
	eventually(b, time.Minute, "Docker", func() bool { return finish(m.command(peerProgram("usr/bin/docker"), "info")).code == 0 })
	b.Cleanup(func() { m.local("docker ps -aq | xargs -r docker rm -f") })
	r.docker("import", filepath.Join(bin, "bench.tar"), "bench")
	r.docker("run", "-d", "--name=sshd", "--network=host", "bench", "sh", "-ec", `mkdir -p /run/sshd /home/dev/.ssh; echo "$0" >/home/dev/.ssh/authorized_keys
		exec /usr/sbin/sshd -D -o ListenAddress=127.0.0.1:2222`, m.local("cat key.pub"))
	m.local(`printf '%s\n' 'Host peer' 'HostName 127.0.0.1' 'Port 2222' 'User dev' "IdentityFile $PWD/key" "ControlPath $PWD/master" \
		'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' 'LogLevel ERROR' >ssh.conf`)
	eventually(b, time.Minute, "sshd", func() bool { return finish(r.ssh("peer", "true")).code == 0 })
	m.daemon(r.ssh("-MN", "peer"))
	eventually(b, time.Minute, "the master connection", func() bool { return finish(r.ssh("-Ocheck", "peer")).code == 0 })
	return r
}

func (r rivals) docker(args ...string) string {
	return strings.TrimSpace(r.must(r.command(peerProgram("usr/bin/docker"), args...)))
}

func (r rivals) sshConfig() string { return "-F" + filepath.Join(r.home(), "ssh.conf") }

func (r rivals) ssh(args ...string) *exec.Cmd {
	return r.command("ssh", append([]string{r.sshConfig()}, args...)...)
}

// start is Docker's create, to the first command's output.
func (r rivals) start() string {
	id := r.docker("run", "-d", "--label=made", "bench", "sleep", "infinity")
	r.docker("exec", id, "bash", "-c", "echo up")
	return id
}

func (r rivals) removeStarted() { r.local("docker ps -aq --filter label=made | xargs -r docker rm -f") }

// etcd is three members with their defaults.
type etcd struct {
	m       *machine
	members [3]*exec.Cmd
}

func (*etcd) url(kind, i int) string { return fmt.Sprintf("http://127.0.0.1:%d", 12379+10*i+kind) }

func newEtcd(b *testing.B) *etcd {
	e := &etcd{m: newMachine(b, "etcd")}
	for i := range e.members {
		e.start(i)
	}
	return e
}

func (e *etcd) start(i int) {
	e.members[i] = e.m.daemon(e.m.command(peerProgram("etcd/bin/etcd"), fmt.Sprint("--name=", i), "--listen-client-urls", e.url(0, i), "--advertise-client-urls", e.url(0, i),
		"--listen-peer-urls", e.url(1, i), "--initial-advertise-peer-urls", e.url(1, i), "--initial-cluster", fmt.Sprintf("0=%s,1=%s,2=%s", e.url(1, 0), e.url(1, 1), e.url(1, 2))))
}

func (e *etcd) leader() (leader int) {
	eventually(e.m.t, time.Minute, "etcd's leader", func() bool {
		for leader = range e.members {
			if strings.Contains(finish(e.m.command(peerProgram("etcd/bin/etcdctl"), "--endpoints", e.url(0, leader), "endpoint", "status")).stdout, ", true, false,") {
				return true
			}
		}
		return false
	})
	return leader
}

// locker returns what takes and releases a lock through one member.
func (e *etcd) locker(member int) func() {
	cmd := e.m.command(peerProgram("usr/bin/etcdlock"), e.url(0, member))
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	e.m.daemon(cmd)
	replies := bufio.NewScanner(out)
	lock := func() {
		_, _ = io.WriteString(in, "\n")
		require.True(e.m.t, replies.Scan())
	}
	lock()
	return lock
}
