package node

import (
	"context"
	"errors"
	"os"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/hosting"
	"github.com/meshd-project/meshd/node/previews"
	"github.com/meshd-project/meshd/node/secrets"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/engine"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

// hostRuntime is nil on a device.
type hostRuntime = *workspaces.Manager

func runtimeOptions(dir statedir.Dir, storage, baseImage string) workspaces.Options {
	if storage == "" {
		storage = disks.Auto
	}
	return workspaces.Options{
		Options: engine.Options{Dir: dir.Join(statedir.HostDir), RunDir: dir.RunDir(), Key: dir.Key()}, Storage: storage, BaseImage: baseImage,
	}
}

func (n *node) checkRuntime() error { return workspaces.Check(runtimeOptions(n.Dir, "", "")) }

func (n *node) openRuntime(context.Context) (err error) {
	if !n.isHost {
		return nil
	}
	options := runtimeOptions(n.Dir, n.Config.Storage, n.Config.BaseImage)
	if n.tailnet != nil {
		options.Tailnet = n.tailnet
	}
	if n.runtime, err = workspaces.Open(options); err != nil {
		return err
	}
	n.onClose(func() error {
		// With nothing to keep running, as after a refused invite, nothing stays mounted either.
		if len(n.runtime.All()) == 0 {
			return n.runtime.Shutdown()
		}
		return n.runtime.Close()
	})
	return nil
}

func (n *node) attachRuntime(keeper *secrets.Keeper, edge *previews.Edge) {
	if n.isHost {
		host := hosting.New(n.dir, n.runtime, keeper, n.Config, n.router)
		n.router.Host, n.dir.Unregistered, edge.DialHere = host, host.Unregistered, host.Dial
		n.background(host.Run, host.KeepHistory)
		n.stopping = host.Stop
	}
}

// StopWorkspaces stops every workspace of a node that is not running, and
// leaves no process, mount, cgroup or loop device. The caller holds the lock.
func StopWorkspaces(dir statedir.Dir) error {
	if dir.Has(statedir.HostDir) {
		options := runtimeOptions(dir, "", "")
		if err := errors.Join(workspaces.Check(options), os.MkdirAll(dir.RunDir(), 0o711)); err != nil {
			return err
		}
		manager, err := workspaces.Open(options)
		if err != nil {
			return err
		}
		if err := manager.Shutdown(); err != nil {
			return err
		}
	}
	return os.RemoveAll(dir.RunDir())
}

// hosted lists the workspaces that live here, with what they use.
func (n *node) hosted() (all []*api.EnvStatus) {
	if !n.isHost {
		return nil
	}
	for _, w := range n.runtime.All() {
		if s := w.Status(); !w.Record().GetCopy() && s.GetEnv().GetDeletedAt() == nil {
			s.MemoryBytes, s.CpuTime = w.Use()
			all = append(all, s)
		}
	}
	return all
}

func checkHost(dir statedir.Dir) []fault.Finding {
	return append(workspaces.Checks(runtimeOptions(dir, "", "")), disks.Checks(dir.Join(statedir.HostDir))...)
}
