//go:build linux

package journeys

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestIdleWorkspacesSleepAndWakeIntact(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	m.ctl("profiles", "set", "drowsy", "--idle=1s")
	_, withTask := workspace(t, "--profile=drowsy")
	m.ctl("exec", "-e", withTask, "--background", "sleep 600")
	_, watched := workspace(t, "--profile=drowsy")
	background(t, m.meshctl("watch", "-e", watched))
	m, env := workspace(t, "--profile=drowsy")
	a := m.agent()
	a.open("python3 -q")
	a.call("shell_provide_input", args{"input": "x = 42"})

	eventually(t, 20*time.Second, "sleep", func() bool { return m.state(env) == "sleeping" })
	assert.Contains(t, a.call("env_stats", nil), `"python3"`)
	assert.Equal(t, "sleeping", field(t, a.call("env_status", nil), "state"), "looking does not wake it")
	assert.Contains(t, a.call("shell_provide_input", args{"input": "x"}), "\n42\n")
	eventually(t, 20*time.Second, "sleep again", func() bool { return m.state(env) == "sleeping" })
	assert.Equal(t, "running", m.state(withTask))
	assert.Equal(t, "running", m.state(watched))
	assert.Equal(t, "running", field(t, a.call("env_wake", nil), "state"))
}

func TestLifeOfAWorkspace(t *testing.T) {
	for _, storage := range []string{"btrfs", "dir"} {
		t.Run(storage, func(t *testing.T) {
			t.Parallel()
			m := found(t, "rack", slim(), "--storage="+storage)
			m.ctl("env", "create", "api")
			m.sh("api", `echo kept >note; mkdir -p pkg/DEBIAN pkg/usr/bin; printf '#!/bin/sh\necho installed\n' >pkg/usr/bin/tool; chmod +x pkg/usr/bin/tool
				printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n' >pkg/DEBIAN/control
				dpkg-deb --root-owner-group -b pkg tool.deb && sudo apt-get install -y ./tool.deb && sudo rm /usr/bin/yes`)
			whole := func() {
				t.Helper()
				assert.Equal(t, "kept\ninstalled", m.sh("api", "cat note; tool; ! command -v yes"))
			}
			m.ctl("exec", "--background", "trap 'echo saved >goodbye; exit' TERM; touch ready; sleep 600 & wait")
			m.awaitFile("api", "ready")
			assert.Equal(t, "api is sleeping", m.ctl("env", "sleep"))
			m.kill()
			m.start("up")
			assert.Equal(t, "sleeping", m.state("api"))
			assert.Equal(t, "api is stopped", m.ctl("env", "stop"))
			assert.Zero(t, data[struct{ MemoryBytes int }](m, "env", "stats").MemoryBytes)
			whole()
			assert.Equal(t, "saved", m.sh("api", "cat goodbye"))

			t.Log("a reboot takes every process and mount")
			m.must(m.command(m.meshd, "down", "--all"))
			m.start("up")
			assert.Equal(t, "stopped", m.state("api"))
			whole()

			a := m.agent()
			assert.Equal(t, "renamed", field(t, a.call("env_update", args{"name": "renamed", "description": "d"}), "name"))
			assert.Equal(t, "renamed", m.sh("renamed", "sudo uname -n"))
			assert.Regexp(t, `name: ws-\w+\ndescription: \n`, a.call("env_update", args{"clear_name": true, "clear_description": true}))
			a.call("env_update", args{"name": "api"})
			a.call("env_delete", args{"environment": "api"})
			assert.Contains(t, m.refused("ENV_NOT_FOUND", "exec", "-e", "api", "true").Hint, "undelete")
			assert.Equal(t, "deleted", items[envRow](m, "env", "list", "--deleted")[0].State)
			assert.Equal(t, "api is back, and stopped", m.ctl("env", "undelete", "api"))
			whole()

			t.Log("a broken workspace can be reset and deleted")
			m.sh("api", "head -c 300M /dev/urandom >big; sync; sudo rm -rf /etc /usr /var 2>/dev/null; true")
			assert.Greater(t, data[struct{ DiskBytes int }](m, "env", "stats").DiskBytes, 300<<20)
			assert.Contains(t, a.call("env_cold_reset", args{"reason": "broken"}), "state: running")
			assert.Equal(t, "kept\n", a.call("file_read", args{"path": "/home/dev/note"}))
			m.ctl("env", "delete", "api")
			m.ctl("env", "delete", "api", "--purge")
			left, err := filepath.Glob(filepath.Join(m.dir, "host/disks/*/upper/home/dev/note"))
			require.NoError(t, err)
			assert.Empty(t, left)
			m.refused("ENV_NOT_FOUND", "env", "undelete", "api")
		})
	}
}

func TestPurgeWorksOnAFullDisk(t *testing.T) {
	t.Parallel()
	m := onOwnDisk(t, "rack")
	m.start("up", "--listen", freeAddr(), slim(), "--storage=dir")
	m.ctl("env", "create", "other")
	m.ctl("env", "create", "hog")
	m.sh("hog", "head -c 50M /dev/zero >big")
	assert.Contains(t, m.local("! cat /dev/zero 2>&1 >rack/filler; sync -f rack; ! cat /dev/zero 2>&1 >rack/rest"), "No space left")
	m.agent().refused("DISK_FULL", "file_write", args{"environment": "other", "path": "note", "content": strings.Repeat("x", 1<<20)})
	m.ctl("env", "delete", "hog", "--purge")
	m.local("head -c 40M /dev/zero >rack/fits; rm rack/filler rack/fits")
	eventually(t, 20*time.Second, "writes to work again", func() bool { return m.try("exec", "-e", "other", "head -c 50M /dev/zero >fits").code == 0 })
}
