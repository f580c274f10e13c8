//go:build linux

package hosting

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

type lifecycle struct {
	api.UnimplementedLifecycleServer
	h *Host
}

func (l lifecycle) change(ctx context.Context, do func(*workspaces.Workspace, context.Context) error) (*api.EnvStatus, error) {
	w, err := l.h.called(ctx)
	if err == nil {
		err = do(w, ctx)
	}
	if err != nil {
		return nil, err
	}
	return l.h.status(w), nil
}

// Wake has only to report: its rule has woken the workspace.
func (l lifecycle) Wake(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	return l.change(ctx, func(*workspaces.Workspace, context.Context) error { return nil })
}

func (l lifecycle) Sleep(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	return l.change(ctx, (*workspaces.Workspace).Sleep)
}

func (l lifecycle) Stop(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	return l.change(ctx, (*workspaces.Workspace).Stop)
}

func (l lifecycle) ColdReset(ctx context.Context, _ *api.ColdResetRequest) (*api.EnvStatus, error) {
	return l.change(ctx, func(w *workspaces.Workspace, ctx context.Context) error {
		if err := w.Stop(ctx); err != nil {
			return err
		}
		return l.h.Visit(ctx, w.ID, func(grpc.ClientConnInterface) error { return nil })
	})
}

func (l lifecycle) Stats(ctx context.Context, _ *emptypb.Empty) (*api.EnvStats, error) {
	w, err := l.h.called(ctx)
	if err != nil {
		return nil, err
	}
	return w.Stats()
}
