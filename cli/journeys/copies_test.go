//go:build linux

package journeys

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type checkpointRow struct {
	Name, Kind string
	TakenAt    time.Time
}

func (m *machine) checkpoints(env string) (names []string) {
	for _, c := range items[checkpointRow](m, "env", "checkpoints", env) {
		names = append(names, c.Name)
	}
	return names
}

// awaitCopy waits until a replica has all that a workspace had at a time.
func (m *machine) awaitCopy(env string, since time.Time) {
	m.t.Helper()
	eventually(m.t, 2*time.Minute, "a replica", func() bool {
		copies := data[struct{ Replicas []struct{ TakenAt time.Time } }](m, "env", "status", env).Replicas
		return len(copies) > 0 && !copies[0].TakenAt.Before(since)
	})
}

func TestRandomTreesSurviveEveryKindOfCopy(t *testing.T) {
	t.Parallel()
	m := found(t, "pool1", slim(), "--storage=btrfs")
	// These get the image from their peer.
	m.addServer("pool2", "--storage=btrfs")
	m.addServer("plain", "--storage=dir")
	change := func(env string, seed int) {
		m.ctl("exec", "-e", env, "--user=root", "python3 /home/dev/tree.py change "+strconv.Itoa(seed))
	}
	describe := func(env string, how ...string) string {
		return m.ctl("exec", "-e", env, "--user=root", "python3 /home/dev/tree.py describe "+strings.Join(how, ""))
	}
	for i, hosts := range [][]string{{"pool1", "pool2", "plain"}, {"plain", "pool1", "pool2"}} {
		env, seed := fmt.Sprint("tree-", i), int(*faultSeed)*100+10*i
		m.ctl("env", "create", env, "--node", hosts[0])
		m.ctl("cp", testdata(t, "tree.py"), ":")
		change(env, seed)
		first := describe(env)
		require.Greater(t, strings.Count(first, "/srv/tree"), 20)
		m.ctl("env", "checkpoint", env, "first")
		change(env, seed+1)
		second := describe(env)
		require.NotEqual(t, first, second)

		for n, host := range hosts[:2] {
			m.ctl("env", "fork", env, fmt.Sprint(env, "-now-", n), "--node", host)
			m.ctl("env", "fork", env, fmt.Sprint(env, "-then-", n), "--node", host, "--checkpoint=first")
			change(fmt.Sprint(env, "-now-", n), 0)
			assert.Equal(t, first, describe(fmt.Sprint(env, "-then-", n)), "a fork of a checkpoint on %s", host)
			m.ctl("env", "fork", env, fmt.Sprint(env, "-again-", n), "--node", host)
			assert.Equal(t, second, describe(fmt.Sprint(env, "-again-", n)), "a fork on %s, and the original after a fork has changed", host)
		}
		undo := data[struct{ Undo checkpointRow }](m, "env", "restore", env, "first").Undo.Name
		assert.Equal(t, first, describe(env), "restored")
		m.ctl("env", "restore", env, undo)
		assert.Equal(t, second, describe(env), "the restore undone")

		archive := filepath.Join(m.home(), "export.tar")
		m.ctl("env", "export", env, archive)
		m.ctl("image", "import", archive, "--node", hosts[1])
		m.ctl("env", "create", env+"-imported", "--image", env, "--node", hosts[2])
		assert.Equal(t, describe(env, "dense"), describe(env+"-imported", "dense"), "exported")

		for n, host := range append(hosts[1:], hosts[0]) {
			change(env, seed+2+n)
			before := describe(env)
			assert.Equal(t, host, data[envRow](m, "env", "move", env, host).Node)
			assert.Equal(t, before, describe(env), "moved to %s", host)
		}
		m.ctl("env", "restore", env, "first")
		assert.Equal(t, first, describe(env), "a checkpoint that has been round every host")
	}
}

// counter appends to two files in turn. A copy from one moment has them equal, or the first one ahead.
const counter = `python3 -c '
import os
a, b = (os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for name in ("a", "zz"))
while True: os.write(a, b"x"); os.write(b, b"x")'`

func TestCheckpointsAreOfOneMomentAndHaveNoLogins(t *testing.T) {
	t.Parallel()
	for _, storage := range []string{"btrfs", "dir"} {
		m := found(t, "rack", slim(), "--storage", storage, "--checkpoint-every=1s")
		m.ctl("env", "create", "api")
		m.ctl("egress", "set", "none")
		m.sh("api", "mkdir many .claude; touch many/{1..3000}; echo login >.claude/.credentials.json")
		task := m.ctl("exec", "--background", counter)
		m.awaitFile("api", "zz")
		m.ctl("env", "checkpoint", "api", "busy")
		m.refused("NAME_TAKEN", "env", "checkpoint", "api", "busy")
		assert.Equal(t, `did you mean "busy"?`, m.refused("NOT_FOUND", "env", "restore", "api", "bisy").Hint)
		m.ctl("env", "fork", "api", "now")
		m.ctl("env", "fork", "api", "then", "--checkpoint=busy")
		for _, fork := range []string{"now", "then"} {
			assert.Contains(t, []string{"0", "1"}, m.sh(fork, "echo $(($(stat -c%s a) - $(stat -c%s zz)))"), storage)
			assert.Empty(t, m.sh(fork, "ls -A .claude"))
			assert.Contains(t, m.ctl("egress", "show", "-e", fork), "may reach nothing")
		}
		m.ctl("task", "stop", task)
		m.sh("api", "mkdir .codex; echo later >.codex/auth.json")
		m.ctl("env", "restore", "api", "busy")
		assert.Equal(t, "login\nlater", m.sh("api", "cat .claude/.credentials.json .codex/auth.json; touch .codex/own"), "a restore logs nobody out")

		t.Log("automatic ones are thinned, and the space of what is dropped comes back")
		hour := time.Now().Truncate(time.Hour)
		eventually(t, 20*time.Second, "the hour's first, which is kept", func() bool { return strings.Contains(m.ctl("env", "checkpoints", "api"), "auto-") })
		m.sh("api", "head -c 200M /dev/urandom >large")
		m.ctl("env", "checkpoint", "api", "large")
		m.ctl("env", "delete", "now", "--purge")
		m.ctl("env", "delete", "then", "--purge")
		m.sh("api", "rm large")
		m.ctl("env", "checkpoint", "api", "large", "--drop")
		if time.Since(hour) > time.Hour {
			// The first of a new hour is kept for a day, and may have the file.
			for _, name := range slices.DeleteFunc(m.checkpoints("api"), func(name string) bool { return !strings.HasPrefix(name, "auto-") }) {
				m.try("env", "checkpoint", "api", name, "--drop")
			}
		}
		eventually(t, 90*time.Second, "the space", func() bool {
			megabytes, _ := strconv.Atoi(m.local("du -smc rack/host/disks rack/host/vaults 2>/dev/null | tail -1 | cut -f1"))
			return megabytes < 150
		})
		assert.LessOrEqual(t, len(m.checkpoints("api")), 11)
		m.ctl("env", "restore", "api", "busy")
		assert.Equal(t, "3000", m.sh("api", "ls many | wc -l"))
	}
}

func TestAFullDiskHarmsOnlyItsWorkspace(t *testing.T) {
	t.Parallel()
	for _, storage := range []string{"btrfs", "dir"} {
		m := found(t, "rack", slim(), "--storage", storage)
		m.ctl("profiles", "set", "tiny", "--disk=100MiB")
		m.ctl("env", "create", "neighbour")
		m.ctl("env", "create", "hog", "--profile=tiny")
		m.ctl("env", "checkpoint", "hog")
		o := m.try("exec", "--timeout=60s", "while head -c 4M /dev/urandom >>big && sync big; do sleep 0.01; done; stat -c%s big")
		size, _ := strconv.Atoi(strings.TrimSpace(o.stdout))
		assert.InDelta(t, 200<<20, size, 120<<20, "%s: %s", storage, o.stderr)
		m.sh("neighbour", "head -c 150M /dev/zero >fine && sync fine")
		m.ctl("team", "create", "logged")
		m.ctl("env", "checkpoint", "hog")
		m.ctl("env", "cold-reset", "hog")
		m.sh("neighbour", "truncate -s 8T sparse")
		assert.Contains(t, m.refused("DISK_FULL", "env", "export", "neighbour", "huge.tar").Message, "8.0 TiB")
		m.sh("hog", "rm big")
		eventually(t, time.Minute, "room again on "+storage, func() bool { return m.try("exec", "head -c 20M /dev/urandom >new && sync new").code == 0 })
	}
}

var replicaSize = flag.Int("replica-mib", 500, "how large a workspace TestReplicasSendLittleAndBringAWorkspaceBack copies")

func TestReplicasSendLittleAndBringAWorkspaceBack(t *testing.T) {
	t.Parallel()
	l := newLAN(t)
	rack := l.add("rack").start("up", "--name=rack", "--member=alice", "--storage=dir")
	desk := rack.admit(l.add("desk"), "--host", slim(), "--storage=btrfs")
	rack.ctl("team", "create", "core")
	rack.ctl("env", "create", "personal", "--node=desk")
	id := data[envRow](rack, "env", "create", "api", "--team=core", "--node=desk").Id
	rack.sh("api", `python3 -c '
import os
for i in range(20000): os.makedirs(f"src/{i % 100}", exist_ok=True); open(f"src/{i % 100}/{i}", "wb").write(os.urandom(500))
with open("big", "wb") as f:
    for _ in range(`+strconv.Itoa(*replicaSize)+`): f.write(os.urandom(1 << 20))'`)
	replicate := func() (sentBytes int) {
		received := func() int {
			n, err := strconv.Atoi(rack.local(fmt.Sprintf("awk '/eth0/ {print $2}' /proc/%d/net/dev", rack.pid)))
			require.NoError(t, err)
			return n
		}
		before := received()
		rack.awaitCopy("api", data[checkpointRow](rack, "env", "checkpoint", "api").TakenAt)
		return received() - before
	}
	rack.ctl("env", "checkpoint", "api")
	eventually(t, time.Minute, "half of it to arrive", func() bool {
		packs, _ := filepath.Glob(filepath.Join(rack.dir, "host/vaults", id, "*.pack"))
		return len(packs) > *replicaSize/125
	})
	rack.kill()
	rack.start("up")
	assert.Less(t, replicate(), (*replicaSize/2+150)<<20, "it goes on from where it was cut off")
	rack.sh("api", "head -c 1M /dev/urandom | dd of=big seek=277777777 oflag=seek_bytes conv=notrunc status=none; mv big renamed; echo changed >src/5/5")
	sent := replicate()
	t.Logf("after a change of 1 MiB, the replica was sent %d KiB", sent>>10)
	assert.Less(t, sent, 5_000_000)
	assert.Empty(t, data[struct{ Replicas []struct{} }](rack, "env", "status", "personal").Replicas)
	rack.refused("CONFLICT", "env", "recover", "api", "--yes")

	t.Log("the host is lost, with work that no replica has")
	const sum = "cat renamed src/5/* | sha256sum"
	want := rack.sh("api", sum)
	rack.sh("api", "echo late >unreplicated")
	desk.kill()
	assert.Regexp(t, `on rack, is from .*, so up to \w+ of changes would be missing`, rack.refused("NEEDS_CONSENT", "env", "recover", "api").Message)
	rack.refused("NOT_FOUND", "env", "recover", "personal", "--yes")
	assert.Equal(t, envRow{id, "api", "rack", "running", "core"}, data[envRow](rack, "env", "recover", "api", "--yes"))
	assert.Equal(t, want, rack.sh("api", sum+"; test ! -e unreplicated; touch recovered"))

	t.Log("it comes back, stops, and hands in what it had")
	rack.ctl("env", "checkpoint", "api", "since")
	desk.start("up")
	eventually(t, time.Minute, "its checkpoint", func() bool { return slices.Contains(rack.checkpoints("api"), "left-on-desk-1") })
	names := rack.checkpoints("api")
	assert.Less(t, slices.Index(names, "left-on-desk-1"), slices.Index(names, "since"), "the next recovery starts from the last of these")
	assert.Equal(t, "recovered", desk.sh("api", "ls recovered"))
	rack.ctl("env", "fork", "api", "before", "--checkpoint=left-on-desk-1", "--replicas=0")
	assert.Equal(t, "late", rack.sh("before", "cat unreplicated"))
	rack.ctl("env", "delete", "api", "--purge")
	eventually(t, 30*time.Second, "every copy to go", func() bool {
		_, err := os.Stat(filepath.Join(desk.dir, "host/vaults", id))
		return err != nil
	})
}
