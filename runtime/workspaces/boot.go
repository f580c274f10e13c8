//go:build linux

package workspaces

import (
	"cmp"
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/engine"
	"github.com/meshd-project/meshd/runtime/gateway"
)

// boot is a running container and the way to its guest.
type boot struct {
	*engine.Container
	guest   *api.Conn
	gateway *gateway.Gateway
	// over ends when the container is stopped.
	over context.Context
	end  context.CancelCauseFunc

	// Guarded by the workspace's mutex.
	frozen bool
	// config is what the container was last told, or nil.
	config *api.GuestConfig
	// limits are those that its cgroups and disk are known to have, or nil.
	limits *api.Limits
	trusts bool
}

func (m *Manager) newBoot(c *engine.Container) (b *boot, err error) {
	b = &boot{Container: c, guest: api.NewConn(c.DialGuest)}
	b.over, b.end = context.WithCancelCause(context.Background())
	b.gateway, err = m.network.Attach(c.InNetwork)
	return b, err
}

// detach lets go of the container and leaves it running.
func (b *boot) detach() {
	_ = b.guest.Close()
	b.gateway.Close()
}

// trust is done once for each container and each run of the node, and for a spare before it is claimed.
func (m *Manager) trust(ctx context.Context, b *boot) (err error) {
	if !b.trusts {
		_, err = api.NewGuestClient(b.guest).Trust(ctx, &api.Authorities{Pem: m.network.Trusted()})
		b.trusts = err == nil
	}
	return err
}

// prepareDisk makes an empty disk on top of an image, and returns the image's digest.
func (m *Manager) prepareDisk(ctx context.Context, disk, image string) (string, error) {
	// An earlier attempt may have got half way.
	if err := m.removeDisk(ctx, disk); err != nil {
		return "", err
	}
	var making errgroup.Group
	making.Go(func() error { return m.Disks.Create(disk) })
	digest, err := m.Images.Pin(ctx, disk, image)
	return digest, cmp.Or(making.Wait(), err)
}

func (m *Manager) run(ctx context.Context, disk string, limits *api.Limits) (*boot, error) {
	layers, config, err := m.Images.Layers(ctx, disk)
	if err != nil {
		return nil, err
	}
	// An overlay that cannot write as it is mounted is read-only, and a full disk could then never be cleaned up.
	if err := m.Disks.SetQuota(disk, disks.NoQuota); err != nil {
		return nil, err
	}
	c, err := m.engine.Run(ctx, engine.Spec{
		Disk: disk, Upper: m.Disks.Upper(disk), Work: m.Disks.Work(disk), Layers: layers,
		Env: config.Env, User: config.User, Dir: config.WorkingDir, Limits: limits,
	})
	if err != nil {
		return nil, err
	}
	if err := m.Disks.SetQuota(disk, limits.GetDiskBytes()); err != nil {
		return nil, errors.Join(err, c.Remove(ctx))
	}
	b, err := m.newBoot(c)
	if err != nil {
		return nil, errors.Join(err, c.Remove(ctx))
	}
	b.limits = limits
	return b, nil
}

// configure makes a container the given workspace's. It is what turns a spare
// into a workspace, and is safe to repeat.
func (m *Manager) configure(ctx context.Context, b *boot, config *api.GuestConfig) error {
	if limits := config.GetLimits(); !proto.Equal(b.limits, limits) {
		if err := m.Disks.SetQuota(b.Disk(), limits.GetDiskBytes()); err != nil {
			return err
		}
		// It fails when more memory is in use than is now allowed, which is no reason to lock the owner out.
		if err := b.SetLimits(ctx, limits); err != nil && b.config == nil && b.limits != nil {
			return err
		} else if err != nil {
			warn("change a workspace's limits before its next start", err, "workspace", config.GetEnvId())
		}
		b.limits = limits
	}
	// The guest's turn comes last, since it runs the project's start commands.
	if err := errors.Join(m.Disks.Claim(b.Disk()), m.trust(ctx, b), b.SetHostname(config.GetEnvName())); err != nil {
		return err
	}
	_, err := api.NewGuestClient(b.guest).Configure(ctx, config)
	return err
}
