//go:build linux

package workspaces

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/cgroup"
)

const listedProcesses = 15

// Stats measures the workspace from outside, so it neither wakes nor trusts it.
func (w *Workspace) Stats() (_ *api.EnvStats, err error) {
	record := w.Record()
	stats := &api.EnvStats{Limits: record.GetLimits()}
	if record.GetImageDigest() != "" {
		if stats.DiskBytes, err = w.m.Disks.Usage(record.GetDisk()); err != nil {
			return nil, err
		}
	}
	b := w.current()
	if b == nil {
		return stats, nil
	}
	stats.MemoryBytes, stats.Tasks, stats.CpuTime = b.Cgroup.Memory(), b.Cgroup.Tasks(), durationpb.New(b.Cgroup.CPUTime())
	b.Cgroup.V2().Walk(func(d cgroup.Dir) {
		for _, pid := range d.IDs("cgroup.procs") {
			if p, err := describeProcess(pid); err == nil {
				stats.Processes = append(stats.Processes, p)
			}
		}
	})
	slices.SortFunc(stats.Processes, func(a, b *api.EnvStats_Process) int { return cmp.Compare(b.GetMemoryBytes(), a.GetMemoryBytes()) })
	stats.Processes = stats.Processes[:min(len(stats.Processes), listedProcesses)]
	return stats, nil
}

func describeProcess(pid int) (*api.EnvStats_Process, error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	stat, err := p.Stat()
	if err != nil {
		return nil, err
	}
	status, err := p.NewStatus()
	if err != nil {
		return nil, err
	}
	if n := len(status.NSpids); n > 0 {
		pid = int(status.NSpids[n-1])
	}
	return &api.EnvStats_Process{
		Pid: int32(pid), Name: strings.ToValidUTF8(stat.Comm, "?"), MemoryBytes: int64(stat.ResidentMemory()),
		CpuTime: durationpb.New(time.Duration(stat.CPUTime() * float64(time.Second))),
	}, nil
}
