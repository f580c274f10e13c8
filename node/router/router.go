// Package router is the path of every call through a node. It reads the
// method's rule and has no code for any one method: route.go sends a local
// client's call to the node that serves it, and admit.go is that node's check.
package router

import (
	"context"
	"log/slog"
	"runtime"
	"runtime/debug"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/p2p"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/holds"
)

// maxCalls bounds the calls in flight on one connection. Further ones wait.
const maxCalls = 8192

// Host is this node's workspaces.
type Host interface {
	// Env returns a workspace that is on this host, or nil.
	Env(id string) *api.Env
	// Visit wakes a workspace, and keeps it awake while use runs.
	Visit(ctx context.Context, id string, use func(guest grpc.ClientConnInterface) error) error
	// Change waits while a workspace is about to move, and keeps that waiting for a moment until done is called.
	Change(ctx context.Context, id string) (done func(), err error)
	// Nudge begins to thaw a workspace that is asleep.
	Nudge(id string)
}

// Router serves a node's connections.
type Router struct {
	Directory *directory.Directory
	Holds     *holds.Keeper
	// Host and Audit are nil on a device.
	Host  Host
	Audit func(*api.AuditRecord)
	// Observe, if set, is told of each call that has ended.
	Observe func(method string, took time.Duration, err error)

	handlers map[string]func(grpc.ServerStream) error
}

// RegisterService implements grpc.ServiceRegistrar, for the services that the node itself serves.
func (r *Router) RegisterService(desc *grpc.ServiceDesc, service any) {
	if r.handlers == nil {
		r.handlers = map[string]func(grpc.ServerStream) error{}
	}
	for _, m := range desc.Methods {
		r.handlers["/"+desc.ServiceName+"/"+m.MethodName] = func(stream grpc.ServerStream) error {
			reply, err := m.Handler(service, stream.Context(), stream.RecvMsg, nil)
			if err != nil {
				return err
			}
			return stream.SendMsg(reply)
		}
	}
	for _, s := range desc.Streams {
		r.handlers["/"+desc.ServiceName+"/"+s.StreamName] = func(stream grpc.ServerStream) error { return s.Handler(service, stream) }
	}
}

// ForClients returns the server for the node's own socket.
func (r *Router) ForClients() *grpc.Server {
	return r.server(r.route, grpc.StatsHandler(sessions{r.Holds}))
}

// ForPeers returns the server for streams from other nodes.
func (r *Router) ForPeers() *grpc.Server {
	return r.server(func(m *api.Method, stream grpc.ServerStream) error {
		from, _ := peer.FromContext(stream.Context())
		addr, _ := from.Addr.(p2p.Addr)
		return r.admit(stream.Context(), call{Method: m, from: addr.ID}, stream)
	})
}

// ForSelf returns the server for the node's calls to itself.
func (r *Router) ForSelf() *grpc.Server {
	return r.server(func(m *api.Method, stream grpc.ServerStream) error {
		return r.admit(stream.Context(), call{Method: m, from: r.Directory.Links.Self}, stream)
	})
}

func (r *Router) server(handle func(*api.Method, grpc.ServerStream) error, more ...grpc.ServerOption) *grpc.Server {
	handler := func(_ any, stream grpc.ServerStream) (err error) {
		name, _ := grpc.MethodFromServerStream(stream)
		defer func() {
			if p := recover(); p != nil {
				slog.Error("a call panicked", "method", name, "panic", p, "stack", string(debug.Stack()))
				err = fault.New(fault.Internal, "the node failed in %s", name).Fix("its log has the details")
			}
		}()
		m, ok := api.Lookup(name)
		if !ok {
			return r.unsupported(name)
		}
		if r.Observe != nil {
			defer func(began time.Time) { r.Observe(name, time.Since(began), err) }(time.Now())
		}
		if !m.Unary {
			return fault.Wrap(handle(m, stream))
		}
		call := &answered{ServerStream: stream}
		if err := handle(m, call); err != nil {
			return fault.Wrap(err)
		}
		return stream.SendMsg(call.reply)
	}
	return grpc.NewServer(api.ServerOptions(append(more, grpc.UnknownServiceHandler(handler), grpc.ForceServerCodecV2(frameCodec),
		grpc.MaxConcurrentStreams(maxCalls), grpc.NumStreamWorkers(uint32(runtime.GOMAXPROCS(0))), grpc.WaitForHandlers(true))...)...)
}

func (r *Router) unsupported(method string) error {
	return fault.New(fault.Unsupported, "%s has version %s, which does not serve %.100s", r.Directory.Self().GetName(), api.Version, method).Fix("upgrade meshd on that machine, and restart it")
}

// sessions gives each client connection a session, and ends it with the connection.
type sessions struct{ keeper *holds.Keeper }

func (s sessions) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return s.keeper.Attach(ctx)
}

func (sessions) HandleConn(ctx context.Context, event stats.ConnStats) {
	if _, ended := event.(*stats.ConnEnd); ended {
		holds.From(ctx).Closed.Store(true)
		holds.From(ctx).End(ctx)
	}
}

func (sessions) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (sessions) HandleRPC(context.Context, stats.RPCStats)                       {}
