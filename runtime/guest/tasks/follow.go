//go:build linux

package tasks

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
)

// Follow implements api.TasksServer. It runs at most a window ahead of its reader.
func (s *Service) Follow(stream grpc.BidiStreamingServer[api.ReadRequest, api.TaskOutput]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	t, err := s.table.find(first.GetTask(), api.HeaderMember.Get(ctx))
	if err != nil {
		return err
	}
	position := func(w *api.Wait) uint64 { return w.GetStdoutOffset() + w.GetStderrOffset() }
	var read atomic.Uint64
	moved := make(chan struct{}, 1)
	note := func(r *api.ReadRequest) {
		t.acknowledge(r.GetWait())
		read.Store(position(r.GetWait()))
		select {
		case moved <- struct{}{}:
		default:
		}
	}
	note(first)
	go func() {
		for r, err := stream.Recv(); err == nil; r, err = stream.Recv() {
			note(r)
		}
	}()
	next := &api.Wait{}
	proto.Merge(next, first.GetWait())
	for next.Acknowledge = false; ; {
		out, err := t.await(ctx, next)
		if err != nil {
			return err
		}
		if !out.Final() {
			// It would be most of each message.
			out.Task = nil
		}
		if err := stream.Send(out); err != nil || out.Final() {
			return err
		}
		next.StdoutOffset, next.StderrOffset = out.GetStdout().GetHead().End(), out.GetStderr().GetHead().End()
		for position(next) >= read.Load()+window {
			select {
			case <-moved:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
}
