package front

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/holds"
)

const (
	defaultTTL = 30 * time.Minute
)

type leases struct {
	api.UnimplementedLeasesServer
	dir    *directory.Directory
	keeper *holds.Keeper
}

// change commits a change to the explicit hold on the call's workspace.
func (l *leases) change(ctx context.Context, ttl *durationpb.Duration, command func(*api.Command_HoldChange) *api.Command) (*api.EnvStatus, error) {
	env, err := l.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	committed, err := l.dir.Propose(ctx, command(&api.Command_HoldChange{Env: env.GetId(), Hold: &api.Hold{Id: state.ExplicitHold, Ttl: ttl}}))
	if err != nil {
		return nil, err
	}
	return describe(l.dir, cmp.Or(committed.GetEnv(), env)), nil
}

func (l *leases) Acquire(ctx context.Context, r *api.LeaseRequest) (status *api.EnvStatus, err error) {
	var env string
	take := func() (err error) {
		status, err = l.change(ctx, cmp.Or(r.GetTtl(), durationpb.New(defaultTTL)), func(c *api.Command_HoldChange) *api.Command {
			env, c.Force = c.GetEnv(), r.GetForce()
			return &api.Command{Op: &api.Command_Acquire{Acquire: c}}
		})
		return err
	}
	for err = take(); r.GetWait() && fault.Is(err, fault.LeaseHeld); {
		err = l.keeper.Queue(ctx, env, take)
	}
	return status, err
}

func (l *leases) Heartbeat(ctx context.Context, r *api.LeaseRequest) (*api.EnvStatus, error) {
	return l.change(ctx, r.GetTtl(), func(c *api.Command_HoldChange) *api.Command { return &api.Command{Op: &api.Command_Renew{Renew: c}} })
}

func (l *leases) Release(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	return l.change(ctx, nil, func(c *api.Command_HoldChange) *api.Command {
		return &api.Command{Op: &api.Command_Release{Release: c}}
	})
}

func (l *leases) EndHold(ctx context.Context, _ *emptypb.Empty) (*emptypb.Empty, error) {
	env, err := l.dir.Target(ctx)
	if err == nil {
		holds.From(ctx).End(ctx, env.GetId())
	}
	return &emptypb.Empty{}, err
}

func (*leases) EndSession(ctx context.Context, _ *emptypb.Empty) (*emptypb.Empty, error) {
	holds.From(ctx).End(ctx)
	return &emptypb.Empty{}, nil
}

func (l *leases) Give(ctx context.Context, h *api.Handover) (*api.EnvStatus, error) {
	return l.change(ctx, cmp.Or(h.GetTtl(), durationpb.New(defaultTTL)), func(c *api.Command_HoldChange) *api.Command {
		return &api.Command{Op: &api.Command_GiveLease{GiveLease: &api.Handover{Env: c.GetEnv(), To: h.GetTo(), Ttl: c.GetHold().GetTtl()}}}
	})
}
