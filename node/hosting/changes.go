//go:build linux

package hosting

import (
	"errors"
	"io"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
)

type changes struct {
	api.UnimplementedChangesServer
	h *Host
}

// Diff leaves the work to git in the workspace. The host only carries the checkpoint's files there, from a guest of their own.
func (s changes) Diff(r *api.DiffRequest, stream grpc.ServerStreamingServer[api.Blob]) error {
	ctx := stream.Context()
	w, err := s.h.called(ctx)
	if err != nil {
		return err
	}
	return s.h.Visit(ctx, w.ID, func(guest grpc.ClientConnInterface) error {
		present, err := api.NewProjectsClient(guest).Compare(ctx)
		if err != nil {
			return err
		}
		_ = present.Send(&api.CompareRequest{Diff: r})
		dir, err := present.Recv()
		if err == nil && r.GetCheckpoint() != "" {
			err = w.Peek(ctx, r.GetCheckpoint(), func(earlier grpc.ClientConnInterface) error {
				pack, err := api.NewProjectsClient(earlier).Pack(ctx, &api.PackRequest{Dir: string(dir.GetData()), FilesOnly: true})
				if err != nil {
					return err
				}
				return api.Each(pack, func(piece *api.PackPiece) error { return present.Send(&api.CompareRequest{Earlier: piece}) })
			})
		}
		// After a send that fails, the reason comes by Recv.
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		_ = present.CloseSend()
		return api.Each(present, stream.Send)
	})
}
