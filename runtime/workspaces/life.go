//go:build linux

package workspaces

import (
	"context"
	"errors"
	"os"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// guestTime is how long a guest has to answer its host.
	guestTime = 10 * time.Second
	// busyShare of a core keeps a workspace awake with no call or task: a build left behind with nohup, say.
	busyShare = 0.1
)

// wakeOnce returns the attempt that is under way, beginning one if there is none. The caller holds mu.
func (w *Workspace) wakeOnce() *waking {
	if w.waking != nil {
		return w.waking
	}
	ctx, cancel := context.WithCancel(w.m.ctx)
	attempt := &waking{done: make(chan struct{}), cancel: cancel}
	w.waking = attempt
	w.m.background.Go(func() {
		defer close(attempt.done)
		defer cancel()
		err := w.fetchImage(ctx, func(line string) {
			w.mu.Lock()
			defer w.mu.Unlock()
			attempt.progress = line
		})
		w.changing.Lock()
		defer w.changing.Unlock()
		if attempt.err = err; err == nil {
			attempt.err = w.wake(ctx)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.waking, w.failure = nil, attempt.err
		w.ready = attempt.err == nil && proto.Equal(w.guestConfig(), w.boot.config)
		switch {
		case attempt.err == nil:
		case w.gate != nil || w.record.GetCopy():
			w.failure = nil
		case w.m.ctx.Err() != nil:
			attempt.err = fault.New(fault.NodeOffline, "the workspace's host is shutting down").Fix("try again when it is back")
		case ctx.Err() != nil:
			w.failure, attempt.err = nil, fault.New(fault.Conflict, "the workspace was stopped as it started")
		}
	})
	return attempt
}

// fetchImage precedes a first start. It can take any time, so nothing else has to wait for it.
func (w *Workspace) fetchImage(ctx context.Context, progress func(string)) error {
	record := w.Record()
	if record.GetImageDigest() != "" || record.GetCopy() || record.GetEnv().GetDeletedAt() != nil {
		return nil
	}
	return w.m.Images.Ensure(ctx, record.GetEnv().GetImage(), w.login, progress)
}

func (w *Workspace) wake(ctx context.Context) error {
	w.mu.Lock()
	record, b, config, gone := w.record, w.boot, w.guestConfig(), w.purged || w.record.GetEnv().GetDeletedAt() != nil
	w.mu.Unlock()
	if gone {
		return fault.New(fault.EnvNotFound, "workspace %s was deleted", record.GetEnv().GetName())
	}
	switch {
	case record.GetCopy():
		return ErrMoved
	case w.isShut():
		return errBusy
	case ctx.Err() != nil:
		return ctx.Err()
	}
	if b == nil || !b.Alive() {
		var err error
		if b, err = w.start(ctx); err != nil {
			return err
		}
	}
	if b.frozen {
		if err := b.Cgroup.V2().Thaw(); err != nil {
			return err
		}
		w.setFrozen(b, false)
	}
	if proto.Equal(config, b.config) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*guestTime)
	defer cancel()
	if err := w.m.configure(ctx, b, config); err != nil {
		return fault.New(fault.StartFailed, "workspace %s did not come up: %v", config.GetEnvName(), fault.From(err).Message).
			Fix("`meshctl env cold-reset` starts it again")
	}
	b.config = config
	return nil
}

func (w *Workspace) start(ctx context.Context) (*boot, error) {
	if err := w.halt(ctx); err != nil {
		return nil, err
	}
	record := w.Record()
	if record.GetImageDigest() == "" {
		w.m.spares.want()
		digest, err := w.m.prepareDisk(ctx, record.GetDisk(), record.GetEnv().GetImage())
		if err == nil {
			err = w.save(func(r *api.HostedEnv) { r.ImageDigest = digest })
		}
		if err != nil {
			return nil, err
		}
		w.login = nil
	}
	b, err := w.m.run(context.WithoutCancel(ctx), record.GetDisk(), record.GetLimits())
	if err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.adopt(b)
	}
	return b, err
}

func (w *Workspace) setFrozen(b *boot, frozen bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	b.frozen, w.ready = frozen, false
}

// Sleep freezes a running workspace, with its processes intact.
func (w *Workspace) Sleep(ctx context.Context) error {
	return w.freeze(ctx, func() bool { return true })
}

// freeze asks still, under the mutex, whether it is to go ahead.
func (w *Workspace) freeze(ctx context.Context, still func() bool) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	w.mu.Lock()
	b := w.boot
	if b == nil || b.frozen || !b.Alive() || !still() {
		w.mu.Unlock()
		return nil
	}
	b.frozen, w.ready, w.rested = true, false, time.Now()
	w.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, guestTime)
	defer cancel()
	if err := b.Cgroup.V2().Freeze(ctx); err != nil {
		return err
	}
	return w.save(func(*api.HostedEnv) {})
}

type cpuSample struct {
	at   time.Time
	used time.Duration
}

// NeedsTending reports, cheaply, whether Tend may have something to do.
func (w *Workspace) NeedsTending(idle time.Duration) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.boot != nil && !w.boot.Alive() || w.quietFor(idle)
}

// quietFor needs the mutex.
func (w *Workspace) quietFor(idle time.Duration) bool {
	return w.boot != nil && !w.boot.frozen && w.calls == 0 && w.waking == nil && idle > 0 && time.Since(w.active) >= idle
}

// Tend removes a container that has ended, and freezes one that has been idle
// for the given time. It is to be called every second or so.
func (w *Workspace) Tend(ctx context.Context, idle time.Duration) error {
	w.mu.Lock()
	b, since, before := w.boot, w.active, w.cpu
	quiet := w.quietFor(idle)
	w.mu.Unlock()
	if b != nil && !b.Alive() && w.changing.TryLock() {
		defer w.changing.Unlock()
		if w.current() != b {
			return nil
		}
		return w.halt(ctx)
	}
	if !quiet {
		return nil
	}
	now := cpuSample{time.Now(), b.Cgroup.CPUTime()}
	w.mu.Lock()
	w.cpu = now
	w.mu.Unlock()
	if before.at.Before(since) {
		// It takes two samples to see a rate.
		return nil
	}
	asking, cancel := context.WithTimeout(ctx, guestTime)
	defer cancel()
	// A guest that does not answer is not working for anyone.
	info, _ := api.NewGuestClient(b.guest).Boot(asking, &emptypb.Empty{})
	if info.GetBusy() || float64(now.used-before.used) > busyShare*float64(now.at.Sub(before.at)) {
		w.touch()
		return nil
	}
	return w.freeze(ctx, func() bool { return w.calls == 0 && w.active.Equal(since) })
}

// interrupt takes changing, first ending a start that is under way.
func (w *Workspace) interrupt() {
	w.mu.Lock()
	if w.waking != nil {
		w.waking.cancel()
	}
	w.mu.Unlock()
	w.changing.Lock()
}

// Stop ends the workspace's processes, politely at first, and frees its memory.
func (w *Workspace) Stop(ctx context.Context) error {
	w.interrupt()
	defer w.changing.Unlock()
	b := w.current()
	if b == nil {
		return nil
	}
	w.setFrozen(b, false)
	if b.Alive() && b.Cgroup.V2().Thaw() == nil {
		asking, cancel := context.WithTimeout(ctx, guestTime)
		defer cancel()
		// Whatever it answers, the kill follows.
		_, _ = api.NewGuestClient(b.guest).Halt(asking, &emptypb.Empty{})
	}
	if err := w.halt(ctx); err != nil {
		return err
	}
	warn("store when a workspace was last active", w.save(func(*api.HostedEnv) {}))
	return nil
}

// kill ends the container, if there is one, and returns it.
func (w *Workspace) kill(ctx context.Context) (*boot, error) {
	w.mu.Lock()
	b := w.boot
	w.ready = false
	w.mu.Unlock()
	if b == nil {
		return nil, nil
	}
	b.end(nil)
	b.detach()
	return b, b.Halt(context.WithoutCancel(ctx))
}

// halt kills and removes the container. The caller holds changing.
func (w *Workspace) halt(ctx context.Context) error {
	b, err := w.kill(ctx)
	if b == nil || err != nil {
		return err
	}
	// What is left is an entry in containerd, which the next start of the node would remove too.
	warn("remove a container's entry", b.Remove(context.WithoutCancel(ctx)))
	w.mu.Lock()
	defer w.mu.Unlock()
	w.boot, w.rested = nil, time.Now()
	return nil
}

// Purge destroys the workspace. It frees the disk before it writes anything,
// so it works when the host's is full, and it can be repeated after a failure.
func (w *Workspace) Purge(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	w.interrupt()
	defer w.changing.Unlock()
	w.mu.Lock()
	w.purged = true
	w.mu.Unlock()
	if _, err := w.kill(ctx); err != nil {
		return err
	}
	if s := w.staged.Swap(nil); s != nil {
		warn("remove a disk", w.m.Disks.Remove(s.disk))
	}
	defer w.reopen()
	w.m.Disks.AwaitDiscarded()
	if err := errors.Join(os.RemoveAll(w.m.vaultDir(w.ID)), w.removeSnapshots(nil), w.m.removeDisk(ctx, w.Record().GetDisk())); err != nil {
		return err
	}
	if err := w.halt(ctx); err != nil {
		return err
	}
	return w.m.forget(w.ID)
}
