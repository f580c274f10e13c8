//go:build linux

package journeys

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/runtime/cgroup"
)

// census counts what a host keeps outside its own memory.
type census struct{ Guests, Shims, Mounts, Cgroups, Disks, Vaults, Bundles, RuncStates int }

func directories(pattern ...string) []string {
	paths, _ := filepath.Glob(filepath.Join(pattern...))
	return slices.DeleteFunc(paths, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || !info.IsDir()
	})
}

func (m *machine) key() string { return statedir.Dir(m.dir).Key() }

// guests lists the first processes of the host's containers or, given a name, of that workspace.
func (m *machine) guests(name ...string) (pids []int) {
	for _, dir := range directories(string(cgroup.Path("meshd-"+m.key()).V2()), "*") {
		for _, pid := range cgroup.Dir(dir).IDs("cgroup.procs") {
			if hosts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/root/etc/hosts", pid)); len(name) == 0 || strings.HasSuffix(string(hosts), "\t"+name[0]+"\n") {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// helpers lists the node's processes that have an argument.
func (m *machine) helpers(argument string) (pids []int) {
	all, err := procfs.AllProcs()
	require.NoError(m.t, err)
	for _, p := range all {
		if line, _ := p.CmdLine(); slices.Contains(line, argument) && strings.Contains(strings.Join(line, " "), m.key()) {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func (m *machine) shims() []int { return m.helpers(filepath.Join(bin, "meshd-shim")) }

func (m *machine) census() census {
	run := statedir.Dir(m.dir).RunDir()
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	require.NoError(m.t, err)
	c := census{
		Guests: len(m.guests()), Shims: len(m.shims()), Disks: len(directories(m.dir, "host/disks/*")), Vaults: len(directories(m.dir, "host/vaults/*")),
		Cgroups: len(directories("/sys/fs/cgroup/meshd-"+m.key(), "*")) + len(directories("/sys/fs/cgroup/*/meshd-"+m.key(), "*")),
		Bundles: len(directories(run, "containerd/*.task/*/*")), RuncStates: len(directories(run, "runc/*/*")),
	}
	for line := range strings.Lines(string(mounts)) {
		if strings.Contains(line, run) || strings.Contains(line, m.dir) {
			c.Mounts++
		}
	}
	return c
}

// atRest is the census once some workspaces and the two spares run.
func (m *machine) atRest(workspaces int) (c census) {
	eventually(m.t, time.Minute, "the spares", func() bool {
		last := c
		time.Sleep(300 * time.Millisecond)
		c = m.census()
		return c == last && c.Guests == workspaces+2 && c.Bundles == c.Guests && c.RuncStates == c.Guests
	})
	return c
}

func (m *machine) returnsTo(want census, after string) {
	m.t.Helper()
	require.EventuallyWithT(m.t, func(t *assert.CollectT) { assert.Equal(t, want, m.census()) }, 45*time.Second, 50*time.Millisecond, after)
}
