package router

import (
	"context"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/holds"
)

// route takes a local client's call to the node that serves it.
func (r *Router) route(m *api.Method, stream grpc.ServerStream) error {
	ctx, d := stream.Context(), r.Directory
	switch {
	case m.Name == api.Mesh_Shutdown_FullMethodName:
		// A node that was removed can still be stopped.
		return r.handlers[m.Name](stream)
	case d.Self() == nil:
		return state.NotMember()
	case m.GetRoute() == api.Route_ROUTE_HERE && m.GetAccess() != api.Access_ACCESS_LOCAL, m.GetAccess() == api.Access_ACCESS_INTERNAL:
		return fault.New(fault.NotAllowed, "%s is not for clients", m.Name)
	}
	d.Fresh(ctx)
	to, headers := d.Links.Self, metadata.MD{}
	set := func(h api.Header, value string) {
		if value != "" {
			headers[string(h)] = []string{value}
		}
	}
	switch m.GetRoute() {
	case api.Route_ROUTE_NODE:
		host, err := d.Place(ctx, api.HeaderNode.Get(ctx), "")
		if err != nil {
			return err
		}
		to = host.GetId()
	case api.Route_ROUTE_HOST, api.Route_ROUTE_GUEST:
		env, err := d.Target(ctx)
		if err != nil {
			return err
		}
		if d.Roster().Node(env.GetNode()) == nil {
			return fault.New(fault.NodeOffline, "the host of %s has been removed", env.GetName()).Fix("`meshctl env recover %s` starts its replica", env.GetName())
		}
		token, done, err := hold(ctx, m, env, stream)
		if err != nil {
			return err
		}
		defer done()
		to = env.GetNode()
		set(api.HeaderEnv, env.GetId())
		set(api.HeaderToken, token)
		set(api.HeaderCall, api.HeaderCall.Get(ctx))
		set(api.HeaderBoot, api.HeaderBoot.Get(ctx))
		stream.SetTrailer(metadata.Pairs(string(api.HeaderEnv), env.GetId()))
	default:
		return r.admit(ctx, call{Method: m, from: to, local: true}, stream)
	}
	set(api.HeaderIndex, strconv.FormatUint(d.Seen(), 10))
	if to == d.Links.Self {
		return r.admit(metadata.NewIncomingContext(ctx, headers), call{Method: m, from: to}, stream)
	}
	return forward(metadata.NewOutgoingContext(ctx, headers), d.Links.To(to), m, stream)
}

// hold takes the lease for a call that needs it, and returns its token.
func hold(ctx context.Context, m *api.Method, env *api.Env, stream grpc.ServerStream) (token string, done func(), err error) {
	switch {
	case !env.GetTeam():
		return "", func() {}, nil
	case !m.GetLease():
		return "", holds.From(ctx).Keep(env.GetId()), nil
	}
	use, err := holds.From(ctx).Use(ctx, env)
	if err != nil {
		return "", nil, err
	}
	token, granted := strconv.FormatUint(use.Token, 10), "0"
	if use.Granted {
		granted = token
	}
	stream.SetTrailer(metadata.Pairs(string(api.HeaderToken), granted))
	return token, use.Done, nil
}
