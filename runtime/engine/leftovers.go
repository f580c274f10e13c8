//go:build linux

package engine

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/runtime/engine/daemon"
)

// unmountLayers removes what a shim leaves if it is killed on the way to a container's root.
func (e *Engine) unmountLayers() (err error) {
	e.shim.Lock()
	defer e.shim.Unlock()
	left, _ := filepath.Glob(filepath.Join(e.RunDir, "mounts", "ovl-idmapped*"))
	for _, dir := range left {
		err = errors.Join(err, mount.UnmountRecursive(dir, unix.MNT_DETACH))
	}
	return err
}

// removeStrayBundles removes the directories that a shim, or the runc of a killed one, was still writing to when containerd gave them up.
func (e *Engine) removeStrayBundles(ctx context.Context) {
	bundles, _ := filepath.Glob(filepath.Join(e.RunDir, "containerd", "*.task", namespace, "*"))
	states, _ := filepath.Glob(filepath.Join(e.RunDir, "runc", namespace, "*"))
	for _, bundle := range append(bundles, states...) {
		// containerd puts a dot before the name of one that it is removing.
		id := strings.TrimPrefix(filepath.Base(bundle), ".")
		e.mu.Lock()
		joined := e.containers[id]
		e.mu.Unlock()
		if joined {
			continue
		}
		if _, err := e.Client.LoadContainer(ctx, id); errdefs.IsNotFound(err) {
			// Nothing is removed recursively, in case a workspace's root is mounted there.
			inside, _ := filepath.Glob(filepath.Join(bundle, "*"))
			for _, path := range append(inside, bundle) {
				_ = os.Remove(path)
			}
		}
	}
}

// endStrayShim ends a shim that waits for a container which containerd has removed without telling it, as it does with one that it was killed while starting.
func (e *Engine) endStrayShim() error {
	all, err := procfs.AllProcs()
	for _, p := range all {
		line, _ := p.CmdLine()
		if len(line) > 0 && filepath.Base(line[0]) == filepath.Base(e.programs.shim) && slices.Contains(line, daemon.Socket(e.RunDir)) {
			_ = unix.Kill(p.PID, unix.SIGKILL)
		}
	}
	return err
}
