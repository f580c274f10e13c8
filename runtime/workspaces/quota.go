//go:build linux

package workspaces

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/runtime/cgroup"
)

const (
	watchPause = 250 * time.Millisecond
	// A disk that may not have reached its limit is measured this often all the same, and one that has, that often.
	measurePause, fullPause = 5 * time.Minute, time.Second
	// grace is how far a workspace may go on growing once its writes are refused.
	grace = 256 << 20
	// lastSpace is the free space at which every workspace's writes are refused, to keep it for the node.
	lastSpace = 512 << 20
)

// meter is what is known of a running workspace's use of a disk that has no quota.
type meter struct {
	at time.Time
	// bytes were in use when the host had lost so many in all.
	bytes, lost int64
	// stoppedAt is the use at which its writes were refused, or zero.
	stoppedAt int64
	took      time.Duration
}

// watchDisks stands in for quotas on plain storage. Measuring a disk takes a walk,
// so that is done when the host has lost, or written, as much as the disk had left.
func (m *Manager) watchDisks() {
	meters, free, written, lost := map[*boot]*meter{}, m.Disks.Free(), bytesWritten(), int64(0)
	for {
		select {
		case <-beat.Next(watchPause):
		case <-m.ctx.Done():
			return
		}
		freeNow, writtenNow, running := m.Disks.Free(), bytesWritten(), map[*boot]*meter{}
		free, written, lost = freeNow, writtenNow, lost+max(0, free-freeNow, writtenNow-written)
		for _, w := range m.All() {
			if b := w.current(); b != nil {
				running[b] = cmp.Or(meters[b], &meter{})
				w.police(b, running[b], lost, free < lastSpace)
			}
		}
		meters = running
	}
}

// bytesWritten counts all that the machine has written to files, which deleting others does not hide.
func bytesWritten() int64 {
	return cgroup.Dir("/proc").Number("vmstat", "nr_dirtied") * int64(os.Getpagesize())
}

func (w *Workspace) police(b *boot, last *meter, lost int64, hostFull bool) {
	limit, pause := w.Record().GetLimits().GetDiskBytes(), measurePause
	if last.stoppedAt != 0 || hostFull || last.bytes+lost-last.lost > limit {
		pause = 4 * last.took
		if last.stoppedAt != 0 {
			pause += fullPause
		}
	}
	if time.Since(last.at) < pause || !last.at.IsZero() && w.Running() == nil {
		return
	}
	began, first := time.Now(), last.at.IsZero()
	bytes, err := w.m.Disks.Usage(b.Disk())
	if err != nil {
		return
	}
	bytes += unlinked(b)
	last.at, last.took, last.bytes, last.lost = time.Now(), time.Since(began), bytes, lost
	switch full := bytes > limit || hostFull; {
	case full && last.stoppedAt != 0 && bytes > last.stoppedAt+grace:
		slog.Warn("a workspace has gone on writing past its disk limit, so its processes are ended", "workspace", w.ID)
		warn("end a workspace's processes", b.Cgroup.V2().Child("commands").Kill(w.m.ctx))
		last.stoppedAt = bytes
	case full:
		limitFiles(b, 0)
		last.stoppedAt = cmp.Or(last.stoppedAt, bytes+1)
	case last.stoppedAt != 0 || first:
		limitFiles(b, unix.RLIM_INFINITY)
		last.stoppedAt = 0
	}
}

func eachProcess(b *boot, visit func(pid int)) {
	b.Cgroup.V2().Walk(func(d cgroup.Dir) {
		for _, pid := range d.IDs("cgroup.procs") {
			visit(pid)
		}
	})
}

// limitFiles with zero stops whatever writes to a file, and leaves reading and deleting alone.
func limitFiles(b *boot, size uint64) {
	warn("limit a workspace's files", b.AsOwner(func() error {
		eachProcess(b, func(pid int) {
			var limit unix.Rlimit
			if unix.Prlimit(pid, unix.RLIMIT_FSIZE, nil, &limit) == nil {
				limit.Cur = min(size, limit.Max)
				_ = unix.Prlimit(pid, unix.RLIMIT_FSIZE, &limit, nil)
			}
		})
		return nil
	}))
}

// unlinked is the size of the files that processes hold open and that no walk finds.
func unlinked(b *boot) (total int64) {
	seen := map[uint64]bool{}
	eachProcess(b, func(pid int) {
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, path := range open {
			var stat unix.Stat_t
			var fs unix.Statfs_t
			if unix.Stat(path, &stat) == nil && stat.Nlink == 0 && !seen[stat.Ino] && unix.Statfs(path, &fs) == nil && fs.Type == unix.OVERLAYFS_SUPER_MAGIC {
				seen[stat.Ino], total = true, total+stat.Blocks*512
			}
		}
	})
	return total
}
