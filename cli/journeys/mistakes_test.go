//go:build linux

package journeys

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func assertSentence(t *testing.T, o outcome, code int, parts ...string) {
	t.Helper()
	assert.Equal(t, code, o.code, o.stderr)
	assert.Empty(t, o.stdout)
	assert.Equal(t, 1, strings.Count(o.stderr, "\n"), o.stderr)
	for _, part := range parts {
		assert.Contains(t, o.stderr, part)
	}
}

func TestMistakesAtStart(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "rack")
	up := func(m *machine, flags ...string) outcome {
		return finish(m.command(m.meshd, append([]string{"up", "-d", "--storage=dir"}, flags...)...))
	}
	assertSentence(t, m.try("env", "list"), 1, "meshd is not running", "meshd up")
	assertSentence(t, up(m.with("PATH=/nonexistent")), 1, "runc is not installed", "apt install runc")
	assertSentence(t, up(m, "--name", "My Rack"), 2, `such as "my-rack"`)
	assertSentence(t, up(m, "--base-image", "bse.tar"), 1, "there is no file bse.tar", "make image")
	assertSentence(t, up(m, "--listen", "7420"), 2, "HOST:PORT")

	busy, err := net.Listen("tcp", freeAddr())
	require.NoError(t, err)
	assertSentence(t, up(m, "--listen", busy.Addr().String()), 1, "another program is listening on "+busy.Addr().String(), "--listen")
	require.NoError(t, busy.Close())

	m.start("up", "--listen", busy.Addr().String(), "--storage=dir", "--name=first")
	assertSentence(t, up(m), 1, "another meshd is running on "+m.dir, "meshd down")
	m.down()
	assertSentence(t, up(m, "--storage=btrfs"), 1, "on dir storage")

	t.Log("settings are remembered, and a flag beats a variable, which beats the file")
	name := func() string { return data[struct{ Node string }](m, "status").Node }
	for _, c := range []struct{ variable, flag, want string }{{"", "", "first"}, {"second", "", "second"}, {"third", "fourth", "fourth"}, {"", "", "fourth"}} {
		starter, flags := m, []string{"up"}
		if c.variable != "" {
			starter = m.with("MESHD_NAME=" + c.variable)
		}
		if c.flag != "" {
			flags = append(flags, "--name", c.flag)
		}
		starter.start(flags...)
		assert.Equal(t, c.want, name())
		m.down()
	}

	require.NoError(t, os.WriteFile(filepath.Join(m.dir, "format"), []byte("2\n"), 0o600))
	assertSentence(t, up(m), 1, "format \"2\"", "upgrade meshd")
	require.NoError(t, os.WriteFile(filepath.Join(m.dir, "format"), []byte("1\n"), 0o600))
}

func TestMistakesInCommands(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	m.ctl("env", "edit", env, "--name=payments", "--description=\x1b[2Jgone\nline")
	assertSentence(t, m.try("exec", "-e", "paymnets", "true"), 1, `there is no workspace "paymnets"; did you mean "payments"?`)
	assertSentence(t, m.try("env", "create", "--node", "rakc"), 1, `did you mean "rack"?`)
	assertSentence(t, m.try("env", "create", "payments"), 1, "already has a workspace called payments")
	assertSentence(t, m.try("env", "create", "--profile=larg"), 1, `did you mean "large"?`)
	assertSentence(t, m.try("env", "create", "--team=none"), 1, "there is no team")
	assertSentence(t, m.try("env", "lsit"), 2, `did you mean "list"?`)
	assertSentence(t, m.try("exec", "--timout=3s", "true"), 2, `did you mean "--timeout"?`)
	assertSentence(t, m.try("exec", "--timeout=3", "true"), 2, "30s or 5m")
	assertSentence(t, m.try("env", "delete"), 2, "ENV is missing")
	assertSentence(t, m.try("env", "delete", ""), 2, "empty")
	m.local("mkfifo pipe")
	assertSentence(t, m.try("cp", "payments:/etc/hosts", "pipe"), 2, "pipe is not a regular file")
	assertSentence(t, m.try("env", "export", "payments", "pipe"), 2, "pipe is not a regular file")
	assert.Regexp(t, "^http://", m.ctl("preview", "add", "-e", "payments", "8000", "--jq", ".Data.Url"))
	assertSentence(t, m.try("exec", "-e", "payments", "--cwd=/nowhere", "true"), 1, "there is no directory /nowhere")
	assertSentence(t, m.try("exec", "-e", "payments", "--", "nosuch"), 1, `no program "nosuch"`)
	assertSentence(t, m.try("lease", "acquire", "payments"), 2, "personal workspace")

	r := parseReport[*struct{}](t, m.try("env", "lsit", "-o", "json"))
	assert.Equal(t, report[*struct{}]{"meshctl.v1", "env", "failed", nil, &failure{"USAGE", "usage", `there is no command "lsit"`, `did you mean "list"?`, false}, []string{}}, r)
	assert.Equal(t, "env.status", parseReport[envRow](t, m.try("env", "status", "payments", "-o", "json")).Command)
	assert.Equal(t, "rack", m.ctl("env", "status", "payments", "--jq", ".Data.Node"))
	assert.Contains(t, m.ctl("env", "list"), `\x1b[2Jgone\nline`)
}

// asUser runs a copy of a program, since the user may not be able to read the checkout.
func asUser(t *testing.T, m *machine, uid uint32, program string, args ...string) outcome {
	path := filepath.Join(filepath.Dir(m.dir), program)
	if _, err := os.Stat(path); err != nil {
		require.NoError(t, exec.Command("install", "-m755", filepath.Join(bin, program), path).Run())
	}
	cmd := m.command(path, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
	return finish(cmd)
}

func TestSocketAdmitsOnlyRootAndWhoStartedTheNode(t *testing.T) {
	t.Parallel()
	const starter, other = 4001, 4002
	m := newMachine(t, strings.Repeat("a-very-long-path-", 12))
	m.with("SUDO_UID=4001", "SUDO_USER=Carol").start("up", "--listen", freeAddr(), slim(), "--storage=dir")
	assert.Equal(t, "carol\n", asUser(t, m, starter, "meshctl", "status", "--jq", ".Data.Member").stdout)
	assert.Equal(t, "hi\n", asUser(t, m, starter, "meshctl", "exec", "--temp", "echo hi").stdout)
	assertSentence(t, asUser(t, m, other, "meshctl", "status"), 4, "only root and the user who started it")
	assertSentence(t, asUser(t, m, starter, "meshd", "down", "--all"), 4, "sudo")

	t.Log("a user without root runs a device of their own")
	device := unmanaged(t, strings.Repeat("also-a-long-path-", 12))
	require.NoError(t, os.Chown(filepath.Dir(device.dir), other, other))
	assertSentence(t, asUser(t, device, other, "meshd", "up", "-d"), 1, "a host needs Linux and root")
	require.Zero(t, asUser(t, device, other, "meshd", "join", "-d", m.ctl("invite", "--member=dave"), "--name=daves").code)
	defer func() { assert.Zero(t, asUser(t, device, other, "meshd", "down", "--all").code) }()
	assert.Equal(t, "hi\n", asUser(t, device, other, "meshctl", "exec", "--temp", "echo hi").stdout)
	assert.NotZero(t, asUser(t, device, starter, "meshctl", "status").code)

	assert.Zero(t, asUser(t, m, starter, "meshd", "down").code)
	m.start("up")
	assert.Zero(t, asUser(t, m, starter, "meshctl", "status").code, "remembered at a start by root alone")
}

func TestBaseImageIsBuiltOnFirstUse(t *testing.T) {
	t.Parallel()
	// No mirror can be reached from here. The real mmdebstrap has made the tarball, through the same code.
	tools := t.TempDir()
	script := "#!/bin/sh\necho 'I: installing packages...' >&2; echo run >>" + tools + "/runs; sleep 1; cat " + bin + "/slim.tar\n"
	require.NoError(t, os.WriteFile(filepath.Join(tools, "mmdebstrap"), []byte(script), 0o755))
	m := newMachine(t, "rack")
	m.with("PATH="+tools+":"+os.Getenv("PATH")).start("up", "--listen", freeAddr(), "--storage=dir")
	first, second := background(t, m.meshctl("env", "create", "one")), background(t, m.meshctl("env", "create", "two"))
	for _, o := range []outcome{first(), second()} {
		assert.Zero(t, o.code, o.stderr)
		assert.Contains(t, o.stderr, "building the base image, once: installing packages")
	}
	runs, err := os.ReadFile(filepath.Join(tools, "runs"))
	require.NoError(t, err)
	assert.Equal(t, "run\n", string(runs))
	assert.Equal(t, "dev", m.sh("two", "id -un"))
}
