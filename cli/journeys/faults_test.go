//go:build linux

package journeys

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

var (
	faultCount = flag.Int("faults", 40, "how many faults TestLeasesUnderFaults injects")
	faultSeed  = flag.Uint64("seed", 1, "the seed of its schedule")
)

const (
	servers  = 5
	faultTTL = 1500 * time.Millisecond
)

var ledgers = []string{"ledger-a", "ledger-b"}

// TestLeasesUnderFaults has five members compete for two workspaces, each from
// a server of their own, while servers are killed, paused, cut off and given wrong clocks.
func TestLeasesUnderFaults(t *testing.T) {
	l := newLAN(t)
	for i := range servers {
		m := l.add(fmt.Sprint("rack", i))
		m.meshd = filepath.Join(bin, "meshd-faulty")
		flags := []string{"--storage=dir", "--hold-ttl", faultTTL.String()}
		if i < len(ledgers) {
			flags = append(flags, slim())
		}
		if i == 0 {
			m.start(append([]string{"up", "--name=rack0", "--member=member-0"}, flags...)...).ctl("team", "create", "core")
		} else {
			l.machines[0].admit(m, fmt.Sprint("--host --team core --member member-", i), append(flags, "--server")...)
		}
	}
	first := l.machines[0]
	first.awaitVoters(servers)
	for i, name := range ledgers {
		first.ctl("env", "create", name, "--team=core", "--node", l.machines[i].name)
	}

	h := &history{began: time.Now()}
	ctx, stop := context.WithCancel(t.Context())
	var members sync.WaitGroup
	for i, m := range l.machines {
		for j, env := range ledgers {
			random := rand.New(rand.NewPCG(*faultSeed, uint64(1+i*len(ledgers)+j)))
			members.Go(func() { compete(ctx, h, random, m.dir, fmt.Sprint("member-", i), env) })
		}
	}
	injected := injectFaults(l, rand.New(rand.NewPCG(*faultSeed, 0)))
	stop()
	members.Wait()

	first.awaitVoters(servers)
	t.Logf("seed %d: %d faults %v in %s", *faultSeed, *faultCount, injected, time.Since(h.began).Round(time.Second))
	h.check(t)
	for _, env := range ledgers {
		eventually(t, time.Minute, "the lease of "+env, func() bool { return first.try("lease", "acquire", env).code == 0 })
		checkLedger(t, env, first.sh(env, "cat log"))
	}
}

// checkLedger reads what the holders' foreground commands wrote.
func checkLedger(t *testing.T, env, log string) {
	var token uint64
	holder, turns, lines := "", 0, 0
	for line := range strings.Lines(log) {
		var next uint64
		var by string
		_, err := fmt.Sscan(line, &next, &by)
		lines++
		require.NoError(t, err, "%s line %d: %q", env, lines, line)
		require.GreaterOrEqual(t, next, token, "%s line %d: %s wrote after the lease had passed to %s", env, lines, by, holder)
		if next == token {
			require.Equal(t, holder, by, "%s line %d: one token, two holders", env, lines)
		} else {
			turns++
		}
		token, holder = next, by
	}
	t.Logf("%s: %d lines under %d tokens, none out of turn", env, lines, turns)
	assert.GreaterOrEqual(t, turns, 1+*faultCount/20, "too little happened to show anything")
}

// compete is one member's loop. It often walks away from a running command and from its lease.
func compete(ctx context.Context, h *history, random *rand.Rand, dir, member, env string) {
	for ctx.Err() == nil {
		time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
		c, err := client.New(dir)
		if err != nil {
			panic(err)
		}
		w, ttl := c.Workspace(env), &api.LeaseRequest{Ttl: durationpb.New(faultTTL)}
		if h.do(env, member, opAcquire, func(ctx context.Context) (*api.EnvStatus, error) { return w.Leases.Acquire(ctx, ttl) }) {
			patience, cancel := context.WithTimeout(ctx, time.Duration(50+random.IntN(500))*time.Millisecond)
			script := fmt.Sprintf(`for i in {1..%d}; do echo $MESHD_LEASE_TOKEN $MESHD_LEASE_HOLDER >>log; sleep 0.02; done`, 1+random.IntN(150))
			// What counts is what it wrote, however the call went.
			_, _ = w.Run(patience, &api.StartRequest{Shell: script}, client.Streams{Stdout: io.Discard, Stderr: io.Discard})
			cancel()
			if random.IntN(3) == 0 {
				h.do(env, member, opHeartbeat, func(ctx context.Context) (*api.EnvStatus, error) { return w.Leases.Heartbeat(ctx, ttl) })
			}
			if random.IntN(4) > 0 {
				h.do(env, member, opRelease, func(ctx context.Context) (*api.EnvStatus, error) { return w.Leases.Release(ctx, client.Empty) })
			} else {
				_ = c.Close()
				time.Sleep(2 * faultTTL)
			}
		}
		_ = c.Close()
	}
}

// injectFaults returns how many there were of each kind. Faults overlap, so the quorum is lost at times.
func injectFaults(l *lan, random *rand.Rand) map[string]int {
	injected := map[string]int{}
	var busy [servers]sync.Mutex
	var healing sync.WaitGroup
	for range *faultCount {
		order := random.Perm(servers)
		kind := []string{"kill", "skew", "pause", "isolate", "split", "one-way"}[random.IntN(6)]
		lasts := time.Duration(min(100+random.ExpFloat64()*900, 6000)) * time.Millisecond
		skew := time.Duration(random.IntN(7200)-3600) * time.Second
		injected[kind]++
		time.Sleep(time.Duration(random.IntN(1200)) * time.Millisecond)
		victim := order[0]
		busy[victim].Lock()
		heal := injectFault(l, kind, order, skew)
		healing.Go(func() {
			defer busy[victim].Unlock()
			time.Sleep(lasts)
			heal()
		})
	}
	healing.Wait()
	return injected
}

func injectFault(l *lan, kind string, order []int, skew time.Duration) (heal func()) {
	m := l.machines[order[0]]
	switch kind {
	case "kill", "skew":
		if m.kill(); kind == "skew" {
			m.env = append(m.env, "MESHD_TEST_SKEW="+skew.String())
		}
		return func() { m.start("up") }
	case "pause":
		m.signal(syscall.SIGSTOP)
		return func() { m.signal(syscall.SIGCONT) }
	case "one-way":
		return l.deafen(order[0], order[1:3]...)
	}
	side := order[:map[string]int{"isolate": 1, "split": 2}[kind]]
	var heals []func()
	for _, i := range order {
		if slices.Contains(side, i) {
			heals = append(heals, l.deafen(i, order[len(side):]...))
		} else {
			heals = append(heals, l.deafen(i, side...))
		}
	}
	return func() {
		for _, heal := range heals {
			heal()
		}
	}
}
