//go:build linux

// Package daemon is containerd itself, with only the plugins that meshd uses.
// meshd runs it as a child process.
package daemon

import (
	"context"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/cmd/containerd/server"
	"github.com/containerd/containerd/v2/cmd/containerd/server/config"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/version"
	"github.com/containerd/log"

	// Each of these registers a plugin.
	_ "github.com/containerd/containerd/api/types/runc/options"
	_ "github.com/containerd/containerd/v2/core/runtime/v2"
	_ "github.com/containerd/containerd/v2/plugins/content/local/plugin"
	_ "github.com/containerd/containerd/v2/plugins/diff/walking/plugin"
	_ "github.com/containerd/containerd/v2/plugins/events"
	_ "github.com/containerd/containerd/v2/plugins/gc"
	_ "github.com/containerd/containerd/v2/plugins/leases"
	_ "github.com/containerd/containerd/v2/plugins/metadata"
	_ "github.com/containerd/containerd/v2/plugins/mount"
	_ "github.com/containerd/containerd/v2/plugins/server/grpc"
	_ "github.com/containerd/containerd/v2/plugins/server/ttrpc"
	_ "github.com/containerd/containerd/v2/plugins/services/containers"
	_ "github.com/containerd/containerd/v2/plugins/services/content"
	_ "github.com/containerd/containerd/v2/plugins/services/diff"
	_ "github.com/containerd/containerd/v2/plugins/services/events"
	_ "github.com/containerd/containerd/v2/plugins/services/images"
	_ "github.com/containerd/containerd/v2/plugins/services/introspection"
	_ "github.com/containerd/containerd/v2/plugins/services/leases"
	_ "github.com/containerd/containerd/v2/plugins/services/namespaces"
	_ "github.com/containerd/containerd/v2/plugins/services/snapshots"
	_ "github.com/containerd/containerd/v2/plugins/services/tasks"
	_ "github.com/containerd/containerd/v2/plugins/services/version"
	_ "github.com/containerd/containerd/v2/plugins/services/warning"
	_ "github.com/containerd/containerd/v2/plugins/snapshots/overlay/plugin"
)

// Command is the argument that makes meshd run Serve, followed by its two directories.
const Command = "containerd"

// Socket is where the daemon with a given run directory listens.
func Socket(runDir string) string { return filepath.Join(runDir, "containerd.sock") }

// Serve runs containerd until ctx ends. It closes ready once it answers.
func Serve(ctx context.Context, root, runDir string, ready *os.File) error {
	if err := log.SetLevel("error"); err != nil {
		return err
	}
	// containerd takes each plugin's settings as an untyped table.
	type table = map[string]any
	c := &config.Config{
		Version: version.ConfigVersion, Root: root, State: filepath.Join(runDir, "containerd"),
		DisabledPlugins: []string{"io.containerd.server.v1.grpc-tcp"},
		// containerd kills the containers of a shim that is slow to answer, by default after 5 s.
		Timeouts: map[string]string{"io.containerd.timeout.shim.load": "2m", "io.containerd.timeout.task.state": "1m"},
		Plugins: table{
			"io.containerd.server.v1.grpc":  table{"address": Socket(runDir)},
			"io.containerd.server.v1.ttrpc": table{"address": Socket(runDir) + ".ttrpc"},
			"io.containerd.shim.v1.manager": table{"socket_dir": filepath.Join(runDir, "s")},
			// An image must survive a power cut as whole as the workspaces on top of it.
			"io.containerd.service.v1.diff-service": table{"default": []string{"walking"}, "sync_fs": true},
		},
	}
	if err := server.CreateTopLevelDirectories(c); err != nil {
		return err
	}
	if err := mount.SetTempMountLocation(filepath.Join(runDir, "mounts")); err != nil {
		return err
	}
	if _, err := mount.CleanupTempMounts(0); err != nil {
		return err
	}
	s, err := server.New(ctx, c)
	if err != nil {
		return err
	}
	defer s.Stop()
	if err := s.Start(ctx); err != nil {
		return err
	}
	s.Wait()
	if _, err := ready.WriteString("ready"); err != nil {
		return err
	}
	if err := ready.Close(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
