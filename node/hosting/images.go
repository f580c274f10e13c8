//go:build linux

package hosting

import (
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
)

type imageService struct {
	api.UnimplementedImagesServer
	h *Host
}

func (s imageService) list(items ...*api.Image) *api.ImageList {
	return &api.ImageList{NodeName: s.h.dir.Self().GetName(), Items: items}
}

func (s imageService) List(ctx context.Context, _ *emptypb.Empty) (*api.ImageList, error) {
	items, err := s.h.manager.Images.List(ctx)
	return s.list(items...), err
}

func (s imageService) Pull(r *api.PullRequest, stream grpc.ServerStreamingServer[api.ImageEvent]) error {
	var sending sync.Mutex
	over := false
	send := func(event *api.ImageEvent) error {
		sending.Lock()
		defer sending.Unlock()
		if over {
			return nil
		}
		over = event.GetDone() != nil
		return stream.Send(event)
	}
	image, err := s.h.manager.Images.Pull(stream.Context(), r.GetName(), r.GetLogin(), func(line string) { _ = send(&api.ImageEvent{Progress: line}) })
	if err != nil {
		return err
	}
	return send(&api.ImageEvent{Done: s.list(image)})
}

func (s imageService) Import(stream grpc.ClientStreamingServer[api.ImportChunk, api.ImageList]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		var err error
		for chunk := first; err == nil; {
			if _, err = w.Write(chunk.GetData()); err == nil {
				chunk, err = stream.Recv()
			}
		}
		w.CloseWithError(err)
	}()
	imported, err := s.h.manager.Images.Import(stream.Context(), r, first.GetName(), first.GetFallbackName())
	if err := errors.Join(err, s.changed(stream.Context(), first.GetName())); err != nil {
		return err
	}
	return stream.SendAndClose(s.list(imported...))
}

func (s imageService) Remove(ctx context.Context, image *api.Image) (*emptypb.Empty, error) {
	if err := s.h.manager.Images.Remove(ctx, image.GetName()); err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, s.changed(ctx, image.GetName())
}

func (s imageService) changed(ctx context.Context, name string) error {
	if name != api.BaseImage {
		return nil
	}
	return s.h.manager.BaseChanged(ctx)
}
