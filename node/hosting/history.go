//go:build linux

package hosting

import (
	"bufio"
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/caller"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

type history struct {
	api.UnimplementedHistoryServer
	h *Host
}

// called returns the workspace that a call was admitted to.
func (h *Host) called(ctx context.Context) (*workspaces.Workspace, error) {
	return h.workspace(caller.From(ctx).Env.GetId())
}

func (s history) Take(ctx context.Context, r *api.CheckpointName) (*api.Checkpoint, error) {
	w, err := s.h.called(ctx)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(r.GetName(), "-") {
		return nil, fault.CheckName("checkpoint", r.GetName())
	}
	c := &api.Checkpoint{Name: cmp.Or(r.GetName(), "saved-"), Member: caller.From(ctx).Member()}
	return c, w.Take(ctx, c)
}

func (s history) List(ctx context.Context, _ *emptypb.Empty) (*api.CheckpointList, error) {
	w, err := s.h.called(ctx)
	if err != nil {
		return nil, err
	}
	return &api.CheckpointList{Items: w.Record().GetCheckpoints()}, nil
}

func (s history) Drop(ctx context.Context, r *api.CheckpointName) (*api.Checkpoint, error) {
	w, err := s.h.called(ctx)
	if err != nil {
		return nil, err
	}
	c, err := w.Checkpoint(r.GetName())
	if err != nil {
		return nil, err
	}
	return c, w.Drop(func(other *api.Checkpoint) bool { return other.GetId() == c.GetId() })
}

func (s history) Restore(ctx context.Context, r *api.CheckpointName) (*api.Checkpoint, error) {
	w, err := s.h.called(ctx)
	if err != nil {
		return nil, err
	}
	return w.Restore(ctx, r.GetName(), caller.From(ctx).Member())
}

func (s history) Export(r *api.CheckpointName, stream grpc.ServerStreamingServer[api.Blob]) error {
	w, err := s.h.called(stream.Context())
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(api.BlobWriter(stream.Send), 1<<20)
	return cmp.Or(w.Export(stream.Context(), r.GetName(), out), out.Flush())
}

func (s history) Offer(ctx context.Context, r *api.Relocation) (*api.Origin, error) {
	const offerTime = 6 * time.Hour
	env := caller.From(ctx).Env
	ticket, revoke := s.h.ticket(env.GetId(), r.GetNode(), false)
	time.AfterFunc(offerTime, revoke)
	return &api.Origin{Env: env.GetId(), Ticket: ticket}, nil
}
