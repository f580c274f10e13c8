//go:build linux

package journeys

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var killRounds = flag.Int("kills", 1, "how often TestEachProcessKilledAtRandom kills each process during each operation")

func TestEachProcessKilledAtRandom(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", slim(), "--checkpoint-every=24h")
	writeRandom(t, filepath.Join(m.home(), "big"), 30<<20)
	sum := m.local("sha256sum <big")
	m.ctl("env", "create", "keep")
	m.sh("keep", "echo kept >note")
	rest := m.atRest(1)
	names := func() (all []string) {
		for _, env := range items[envRow](m, "env", "list") {
			all = append(all, env.Name)
		}
		return all
	}
	kill := func(pids []int) {
		require.NotEmpty(t, pids)
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	victims := []struct {
		name string
		kill func()
	}{
		{"meshd", func() { m.kill(); m.start("up") }},
		{"containerd", func() { kill(m.helpers("containerd")) }},
		{"the shim", func() { kill(m.shims()) }},
		{"the guests", func() { kill(m.guests()) }},
	}
	// Each check is given whether its operation was acknowledged.
	operations := []struct {
		line  string
		takes time.Duration
		check func(done bool)
	}{
		{"meshctl env create one & meshctl env create two & meshctl env create three; s=$?; wait; exit $s", 250 * time.Millisecond, func(done bool) {
			assert.True(t, !done || slices.Contains(names(), "three"))
		}},
		{"meshctl exec -e target 'echo once >>ran; sleep 0.03'", 50 * time.Millisecond, func(done bool) {
			ran := m.sh("target", "touch ran; cat ran")
			assert.True(t, ran == "once" || ran == "" && !done, ran)
		}},
		{"meshctl cp big target:", 150 * time.Millisecond, func(done bool) {
			got := m.sh("target", "! test -e big || sha256sum <big")
			assert.True(t, got == sum || got == "" && !done, got)
		}},
		{"meshctl env fork target forked", 80 * time.Millisecond, func(done bool) {
			if forked := slices.Contains(names(), "forked"); done || forked {
				assert.Equal(t, "kept", m.sh("forked", "cat note"))
			}
		}},
		{"meshctl env sleep target", 20 * time.Millisecond, func(bool) {}},
		{"meshctl env delete target --purge", 120 * time.Millisecond, func(done bool) { assert.False(t, done && slices.Contains(names(), "target")) }},
	}
	random := rand.New(rand.NewPCG(*faultSeed, 0))
	for range *killRounds {
		for _, victim := range victims {
			for _, op := range operations {
				m.ctl("env", "create", "target")
				m.sh("target", "echo kept >note")
				delay := time.Duration(random.Int64N(int64(op.takes)))
				what := fmt.Sprintf("killing %s %s into `%s`", victim.name, delay, op.line)
				t.Log(what)
				wait := background(t, m.command("bash", "-c", op.line))
				time.Sleep(delay)
				victim.kill()
				done := wait().code == 0
				eventually(t, 45*time.Second, "every workspace to answer", func() bool {
					return !slices.ContainsFunc(append(names(), "keep"), func(name string) bool { return m.try("exec", "-e", name, "sleep 0.1").code != 0 })
				})
				op.check(done)
				for _, name := range names() {
					if name == "keep" || name == "target" {
						require.Equal(t, "kept", m.sh(name, "cat note"), what)
					}
					if name != "keep" {
						m.ctl("env", "delete", name, "--purge")
					}
				}
				m.returnsTo(rest, what)
			}
		}
	}
}
