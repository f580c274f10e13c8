//go:build linux

package journeys

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/proxy"
)

// withSSH returns the machine with a home of its own, in which `meshctl ssh-config` has run. The
// programs take the home directory from the account, so each is given the config that they would read.
func (m *machine) withSSH() *machine {
	home := filepath.Join(m.t.TempDir(), "a 100% odd home")
	m = m.with("HOME="+home, "GIT_SSH=ssh")
	m.local(`mkdir -p ~/.ssh ~/bin; printf 'Host *\r\n  User nobody # mine\r\n' >~/dotfile; ln -s ../dotfile ~/.ssh/config
		for program in ssh scp sftp; do printf '#!/bin/sh\nexec /usr/bin/%s -F ~/.ssh/config "$@"\n' $program >~/bin/$program; chmod +x ~/bin/$program; done
		meshctl ssh-config; meshctl ssh-config`)
	return m
}

func (m *machine) inHome(text string) string {
	m.t.Helper()
	return m.local(`cd; PATH=~/bin:$PATH; ` + text)
}

func TestSSHWithTheRealPrograms(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m = m.withSSH().with("H=" + env + ".mesh")
	assert.Equal(t, "dev "+env+"\nroot", m.inHome(`ssh $H 'echo $USER $HOSTNAME'; ssh root@$H id -un`))
	assert.Equal(t, "out\n7\nerr", m.inHome(`ssh $H 'echo out; echo err >&2; exit 7' 2>err || echo $?; cat err`))
	assert.Equal(t, "42", m.inHome(`echo 'echo $((6 * 7))' | ssh -T $H`), "an editor's shell, with no terminal")
	assert.Contains(t, m.inHome(`ssh -tt $H tty`), "/dev/pts/")
	assert.Equal(t, "dev", m.inHome(`meshctl ssh -- id -un`))
	assert.Contains(t, m.inHome(`ssh absent.mesh true 2>&1 || true`), `there is no workspace "absent"`)

	m.inHome(`mkdir -p tree/deep; head -c 60000000 /dev/urandom >tree/big; : >'tree/deep/é mpty'
		scp -qr tree $H:by-scp; scp -qr $H:by-scp back; diff -r tree back
		scp -qO tree/big $H:old-protocol
		printf 'get old-protocol got\nmkdir made\nput tree/big made/put\nrename made/put made/moved\n' | sftp -qb- $H; cmp got tree/big
		rsync -a tree/ $H:by-rsync; rsync -a $H:by-rsync/ again; diff -r tree again`)
	assert.Equal(t, "dev 60000000", m.sh(env, "stat -c '%U %s' made/moved"))
	m.sh(env, "git init -q --bare -b main app.git")
	m.inHome(`git clone -q $H:app.git; cp tree/big app; cd app; git add .; git -c user.name=a -c user.email=a@example.com commit -qm pushed; git push -q origin HEAD:main; git clone -q $H:app.git ../second; cmp big ../second/big`)

	t.Log("forwards reach a server on either loopback address")
	m.runServer(env, "::1", 3000)
	local, socks := freeAddr(), freeAddr()
	background(t, m.command("sh", "-c", `exec ~/bin/ssh -N -L "$0":localhost:3000 -D "$1" $H`, local, socks))
	newVisitor(t, nil, nil).await(http.StatusOK, "http://"+local)
	through, err := proxy.SOCKS5("tcp", socks, nil, nil)
	require.NoError(t, err)
	newVisitor(t, through.(proxy.ContextDialer).DialContext, nil).await(http.StatusOK, "http://localhost:3000")

	t.Log("a dropped line hangs up, and spares what was detached")
	dropped := m.command("sh", "-c", `exec ~/bin/ssh -tt $H 'setsid sleep 601 </dev/null >/dev/null 2>&1 & until pgrep -fx "sleep 601"; do sleep 0.05; done; touch begun; sleep 602'`)
	background(t, dropped)
	m.awaitFile(env, "begun")
	require.NoError(t, dropped.Process.Kill())
	eventually(t, 10*time.Second, "the hang-up", func() bool { return m.sh(env, "pgrep -ax sleep | cut -d' ' -f3") == "601" })

	s := m.onScreen("~/bin/ssh $H")
	s.await("dev@" + env)
	s.tmux("resize-window", "-x90", "-y25")
	s.tmux("send-keys", `until [ "$(stty size)" = "25 90" ]; do sleep 0.1; done; echo re$((1))sized`, "Enter")
	s.await("re1sized")

	assert.Equal(t, "Host *\r\n  User nobody # mine\r", m.inHome(`meshctl ssh-config --remove >&2; test -L .ssh/config; cat dotfile`))
}

func TestSSHAndForwardsNeedTheLease(t *testing.T) {
	t.Parallel()
	alice := found(t, "rack", slim(), "--storage=dir")
	alice.ctl("team", "create", "core")
	alice.ctl("env", "create", "shared", "--team=core")
	bob := alice.addDevice("bobs", "--member bob --team core").with("MESHCTL_ENV=shared").withSSH()
	alice.ctl("exec", "--background", `python3 -c '
import socket, threading
def echo(c):
    for line in c.makefile("rb"): c.sendall(line)
    c.sendall(b"bye\n"); c.close()
server = socket.create_server(("127.0.0.1", 5432)); open("up", "w")
while True: threading.Thread(target=echo, args=[server.accept()[0]]).start()'`)
	alice.awaitFile("shared", "up")

	forward := bob.meshctl("forward", "0:5432")
	said, err := forward.StdoutPipe()
	require.NoError(t, err)
	background(t, forward)
	var addr string
	_, err = fmt.Fscan(said, &addr)
	require.NoError(t, err)
	ask := func() (*net.TCPConn, *bufio.Reader, string) {
		conn, err := net.Dial("tcp", addr)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
		fmt.Fprintln(conn, "ping")
		lines := bufio.NewReader(conn)
		line, _ := lines.ReadString('\n')
		return conn.(*net.TCPConn), lines, line
	}
	conn, lines, line := ask()
	require.Equal(t, "ping\n", line)
	bob.ctl("env", "sleep")
	fmt.Fprintln(conn, "wake up")
	require.NoError(t, conn.CloseWrite())
	rest, err := io.ReadAll(lines)
	require.NoError(t, err)
	assert.Equal(t, "wake up\nbye\n", string(rest), "the answer to a half-closed connection arrives")

	_, lines, _ = ask()
	session := background(t, bob.command("sh", "-c", `exec ~/bin/ssh shared.core.mesh 'touch begun; sleep 600'`))
	alice.awaitFile("shared", "begun")
	alice.refused("LEASE_HELD", "exec", "true")
	alice.ctl("lease", "acquire", "shared", "--force")
	_, err = lines.ReadString('\n')
	assert.ErrorIs(t, err, io.EOF, "his forward is cut")
	assert.Contains(t, session().stderr, "lease")
	_, _, line = ask()
	assert.Empty(t, line)
	assert.Contains(t, bob.inHome(`ssh shared.mesh true 2>&1 || true`), "alice holds the lease")
	assert.True(t, strings.Contains(alice.ctl("audit"), "localhost:5432"))
}
