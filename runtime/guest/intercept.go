//go:build linux

package guest

import (
	"context"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// serve runs a call behind the fence if it carries a token, and turns a panic
// into an error, since the end of PID 1 is the end of every process.
func (g *guest) serve(ctx context.Context, handle func(context.Context) error) (err error) {
	defer g.rest.Reset(restTime)
	defer func() {
		if p := recover(); p != nil {
			err = fault.New(fault.Internal, "the workspace's guest failed: %v", p)
		}
	}()
	if token := api.HeaderToken.Number(ctx); token != 0 {
		var leave func()
		if ctx, leave, err = g.fence.Enter(ctx, token); err != nil {
			return fault.Wrap(err)
		}
		defer leave()
	}
	return fault.Wrap(handle(ctx))
}

func (g *guest) unary(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	err = g.serve(ctx, func(ctx context.Context) (err error) {
		reply, err = handler(ctx, request)
		return err
	})
	return reply, err
}

func (g *guest) stream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return g.serve(stream.Context(), func(ctx context.Context) error { return handler(service, api.WithContext(ctx, stream)) })
}
