//go:build linux

package journeys

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
)

var leakCycles = flag.Int("cycles", 30, "how many workspaces TestNothingLeaks makes and purges, with 200 calls for each")

// footprint is what a node, and the processes around it, use. Memory and disk are in MiB.
type footprint struct{ Goroutines, Descriptors, Heap, Disk float64 }

// metered is a node with its metrics on.
type metered struct {
	*machine
	metrics string
}

func (m metered) footprint() (f footprint) {
	m.t.Helper()
	text := m.local(fmt.Sprintf("nsenter -t %[2]d -n curl -sf -o /dev/null '%[1]s/debug/pprof/heap?gc=1' -o /dev/null '%[1]s/debug/pprof/heap?gc=1' %[1]s/metrics", m.metrics, m.pid))
	metric := func(name string) float64 {
		_, rest, _ := strings.Cut(text, "\n"+name+" ")
		value, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		require.NoError(m.t, err)
		return value
	}
	f.Goroutines, f.Heap = metric("go_goroutines"), metric("go_memstats_heap_alloc_bytes")/(1<<20)
	for _, pid := range slices.Concat([]int{m.pid}, m.guests(), m.shims(), m.helpers("containerd")) {
		p, _ := procfs.NewProc(pid)
		open, _ := p.FileDescriptorsLen()
		f.Descriptors += float64(open)
	}
	if pool := (unix.Statfs_t{}); unix.Statfs(m.dir+"/host/disks", &pool) == nil {
		outside, err := strconv.ParseFloat(m.local("sync -f "+m.dir+"/host/disks; du -sxm --exclude=pool.img --exclude=audit "+m.dir+" | cut -f1"), 64)
		require.NoError(m.t, err)
		f.Disk = outside + float64(int64(pool.Blocks-pool.Bfree)*pool.Bsize>>20)
	}
	return f
}

// staysNear allows for pools, caches and bounded logs. None of the allowances grows with the work.
func (m metered) staysNear(before footprint) {
	m.t.Helper()
	var now footprint
	require.EventuallyWithT(m.t, func(t *assert.CollectT) {
		now = m.footprint()
		assert.LessOrEqual(t, now.Goroutines, before.Goroutines+10, "goroutines")
		assert.LessOrEqual(t, now.Descriptors, before.Descriptors+10, "descriptors")
		assert.LessOrEqual(t, now.Heap, before.Heap+8, "heap")
		assert.LessOrEqual(t, now.Disk, before.Disk+16, "disk")
	}, time.Minute, 500*time.Millisecond)
	m.t.Logf("%s: %+.1f before, %+.1f after", m.name, before, now)
}

func TestNothingLeaks(t *testing.T) {
	t.Parallel()
	rack, laptop := metered{metrics: freeAddr()}, metered{metrics: freeAddr()}
	rack.machine = found(t, "rack", slim(), "--metrics", rack.metrics)
	laptop.machine = rack.addDevice("laptop", "", "--metrics", laptop.metrics)
	laptop.ctl("team", "create", "core")
	laptop.ctl("env", "create", "api", "--team=core")
	laptop.sh("api", "echo text >note")
	c := laptop.client()
	work := func(cycles int) {
		atOnce(4, func(worker int) {
			w := c.Workspace("api")
			for i := worker; i < cycles; i += 4 {
				made, err := c.Create(t.Context(), &api.CreateRequest{}, func(*api.CreateEvent) {})
				require.NoError(t, err)
				brief := c.Workspace(made.GetEnv().GetId())
				require.NoError(t, someCall(t.Context(), brief, 0))
				_, err = brief.Envs.Delete(t.Context(), &api.DeleteRequest{Purge: true})
				require.NoError(t, err)
				for n := range 180 {
					require.NoError(t, someCall(t.Context(), w, n))
				}
				for n := range 20 {
					ctx, cancel := context.WithCancel(t.Context())
					time.AfterFunc(rand.N(3*time.Millisecond), cancel)
					_ = someCall(ctx, w, n)
				}
			}
		})
	}
	work(4)
	rest, before := rack.atRest(1), [2]footprint{rack.footprint(), laptop.footprint()}
	work(*leakCycles)
	rack.returnsTo(rest, "the work")
	rack.staysNear(before[0])
	laptop.staysNear(before[1])
	eventually(t, 10*time.Second, "the commands' cgroups to go", func() bool { return laptop.sh("api", "ls -d /.meshd/cgroup/*/ | wc -l") == "1" })
}

// someCall is one of a command, a file's size, a write and a download.
func someCall(ctx context.Context, w *client.Workspace, n int) (err error) {
	switch n % 4 {
	case 0:
		_, err = w.Run(ctx, &api.StartRequest{Argv: []string{"echo"}}, client.Streams{Stdout: io.Discard, Stderr: io.Discard})
	case 1:
		_, err = w.Files.Stat(ctx, &api.StatRequest{Path: "note"})
	case 2:
		_, err = w.Files.Write(ctx, &api.WriteFileRequest{Path: "/dev/shm/written", Data: []byte("text")})
	default:
		batches, failure := w.Files.Download(ctx, &api.DownloadRequest{Path: "note"})
		if err = failure; err == nil {
			err = api.Each(batches, func(*api.Batch) error { return nil })
		}
	}
	return err
}

func TestAShimThatContainerdHasLostTrackOfEndsWithTheNode(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", slim(), "--storage=dir")
	m.ctl("env", "create", "api")
	m.down()
	// As when containerd is killed while it starts a container: the next one removes that without telling the shim.
	m.local("rm " + statedir.Dir(m.dir).RunDir() + "/containerd/*.task/*/*/bootstrap.json")
	m.start("up")
	m.sh("api", "true")
	m.must(m.command(m.meshd, "down", "--all"))
	eventually(t, 5*time.Second, "the shim to end", func() bool { return len(m.shims()) == 0 })
}
