package router

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// frame is a message that is passed on without being decoded.
type frame struct{ data mem.BufferSlice }

// codec is protobuf, except for frames.
type codec struct{ encoding.CodecV2 }

var (
	frameCodec = codec{encoding.GetCodecV2(proto.Name)}
	asFrames   = grpc.ForceCodecV2(frameCodec)
)

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if f, ok := v.(*frame); ok {
		return f.data, nil
	}
	return c.CodecV2.Marshal(v)
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	if f, ok := v.(*frame); ok {
		data.Ref()
		f.data = data
		return nil
	}
	return c.CodecV2.Unmarshal(data, v)
}

// peeked is a stream whose first message has been read already.
type peeked struct {
	grpc.ServerStream
	first *frame
}

// peek returns the stream as it was, and the start of its first message.
func peek(stream grpc.ServerStream, limit int) (grpc.ServerStream, []byte, error) {
	first := &frame{}
	if err := stream.RecvMsg(first); err != nil {
		return nil, nil, err
	}
	start := make([]byte, min(first.data.Len(), limit))
	first.data.CopyTo(start)
	return &peeked{stream, first}, start, nil
}

func (p *peeked) RecvMsg(v any) error {
	if p.first == nil {
		return p.ServerStream.RecvMsg(v)
	}
	data := p.first.data
	defer data.Free()
	p.first = nil
	return frameCodec.Unmarshal(data, v)
}

// answered keeps a unary call's reply until the call is over, so that one packet carries the reply and its status.
type answered struct {
	grpc.ServerStream
	reply any
}

func (a *answered) SendMsg(v any) error {
	a.reply = v
	return nil
}

// forward passes a call of any method on, with the headers that ctx has for it.
func forward(ctx context.Context, to grpc.ClientConnInterface, m *api.Method, in grpc.ServerStream) error {
	var err error
	if m.Unary {
		var request, reply frame
		if err = in.RecvMsg(&request); err != nil {
			return err
		}
		if err = to.Invoke(ctx, m.Name, &request, &reply, asFrames); err == nil {
			return in.SendMsg(&reply)
		}
	} else {
		err = forwardStream(ctx, to, m, in)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case status.Code(err) == codes.Canceled:
		// Not by the caller: the connection onward was closed.
		return fault.From(status.Error(codes.Unavailable, ""))
	}
	return err
}

func forwardStream(ctx context.Context, to grpc.ClientConnInterface, m *api.Method, in grpc.ServerStream) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out, err := to.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, m.Name, asFrames)
	if err != nil {
		return err
	}
	go func() {
		for {
			var f frame
			switch err := in.RecvMsg(&f); {
			case errors.Is(err, io.EOF):
				_ = out.CloseSend()
				return
			case err != nil:
				cancel()
				return
			case out.SendMsg(&f) != nil:
				// The other direction brings the reason.
				return
			}
		}
	}()
	for {
		var f frame
		if err := out.RecvMsg(&f); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := in.SendMsg(&f); err != nil {
			return err
		}
	}
}
