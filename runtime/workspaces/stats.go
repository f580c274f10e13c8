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
	stats.MemoryBytes, stats.CpuTime = w.Use()
	stats.Tasks, stats.Processes = b.Cgroup.Tasks(), w.Processes()
	return stats, nil
}

// Use is the part of Stats that is cheap to measure.
func (w *Workspace) Use() (memory int64, cpu *durationpb.Duration) {
	if b := w.current(); b != nil {
		return b.Cgroup.Memory(), durationpb.New(b.Cgroup.CPUTime())
	}
	return 0, nil
}

// Processes lists the largest by resident memory.
func (w *Workspace) Processes() (all []*api.EnvStats_Process) {
	if b := w.current(); b != nil {
		eachProcess(b, func(pid int) {
			if p, err := describeProcess(pid); err == nil {
				all = append(all, p)
			}
		})
	}
	slices.SortFunc(all, func(a, b *api.EnvStats_Process) int { return cmp.Compare(b.GetMemoryBytes(), a.GetMemoryBytes()) })
	return all[:min(len(all), listedProcesses)]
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
