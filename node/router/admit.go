package router

import (
	"context"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/audit"
	"github.com/meshd-project/meshd/node/caller"
)

const maxCallID = 64

// call is a call that this node is to serve.
type call struct {
	*api.Method
	// from is the id that the connection's key proves.
	from string
	// local is true for a client of this node's own socket.
	local bool
	env   string
	token uint64
}

// admit is the one chain before anything is served: who is calling, may they,
// do they hold the lease. Then it wakes, serves and audits as the rule says.
func (r *Router) admit(ctx context.Context, c call, stream grpc.ServerStream) (err error) {
	c.env, c.token = api.HeaderEnv.Get(ctx), api.HeaderToken.Number(ctx)
	index := api.HeaderIndex.Number(ctx)
	if (c.GetAccess() != api.Access_ACCESS_USER || c.GetRoute() == api.Route_ROUTE_HOST) && !c.local {
		r.Directory.CatchUp(ctx, index)
	}
	behind := r.Directory.Index() < index
	who, err := r.check(c)
	// The grant, or the workspace itself, may be on its way here.
	if err != nil && !c.local && behind && r.Directory.CatchUp(ctx, index) {
		who, err = r.check(c)
	}
	if c.GetChanges() && !c.local && r.Audit != nil && who.Node != nil {
		record := &api.AuditRecord{
			Time: timestamppb.Now(), Member: who.Member(), From: who.Node.GetName(), Action: audit.Action(c.Method),
			EnvId: who.Env.GetId(), EnvName: who.Env.GetName(), EnvOwner: who.Env.GetOwner(),
		}
		defer func() {
			if err != nil {
				record.Failure = string(fault.From(err).Code)
			}
			r.Audit(record)
		}()
		if err == nil {
			var start []byte
			stream, start, err = peek(stream, audit.Peek)
			record.Subject = audit.Subject(c.Input, start)
		}
	}
	if err != nil {
		return err
	}
	// The guest fences the calls that it serves.
	recheck := r.checkAccess
	if c.GetRoute() == api.Route_ROUTE_HOST {
		recheck = r.check
	}
	ctx, leave := r.Directory.While(caller.With(ctx, who), func() error {
		_, err := recheck(c)
		return err
	})
	defer leave()
	return r.serve(ctx, c, who, stream)
}

func (r *Router) check(c call) (caller.Caller, error) {
	who, err := r.checkAccess(c)
	if err != nil || !c.GetLease() || !who.Env.GetTeam() {
		return who, err
	}
	// One holder is honoured: the newest that this host has applied.
	if lease := who.Env.GetLease(); lease.GetHolder() != who.Member() {
		return who, state.Held(who.Env)
	} else if lease.GetToken() != c.token {
		return who, fault.New(fault.LeaseNotHeld, "the call was made under another grant of the lease than its host knows").Fix("try again")
	}
	// A power cut must not bring back the former holder once this one has been served.
	return who, r.Directory.Replica.Durable(c.token)
}

func (r *Router) checkAccess(c call) (caller.Caller, error) {
	d := r.Directory
	roster := d.Roster()
	who := caller.Caller{ID: c.from, Node: roster.Node(c.from)}
	// Raft goes on with a voter that was removed until it has handed over.
	handingOver := strings.HasPrefix(c.Name, "/"+api.Peer_ServiceDesc.ServiceName+"/") &&
		(who.Node != nil || c.Name == api.Peer_Report_FullMethodName && d.Links.Known(c.from))
	switch {
	case handingOver:
		return who, nil
	case c.local && c.GetAccess() == api.Access_ACCESS_LOCAL:
		return who, nil
	case who.Node == nil:
		return who, state.NotMember()
	case d.Self() == nil:
		return who, fault.New(fault.NodeOffline, "the host has left the mesh")
	}
	switch c.GetAccess() {
	case api.Access_ACCESS_MEMBER:
		return who, nil
	case api.Access_ACCESS_OPERATOR:
		if who.Member() == d.Self().GetMember() || roster.IsAdmin(who.Member()) {
			return who, nil
		}
		return who, fault.New(fault.NotAllowed, "only %s or an admin may do that on %s", d.Self().GetMember(), d.Self().GetName())
	case api.Access_ACCESS_OWN:
		if who.Member() == d.Self().GetMember() {
			return who, nil
		}
		return who, fault.New(fault.NotAllowed, "only %s may do that on %s", d.Self().GetMember(), d.Self().GetName())
	case api.Access_ACCESS_HOST:
		if who.Node.IsHost() {
			return who, nil
		}
		return who, fault.New(fault.NotAllowed, "%s is for hosts", c.Name)
	case api.Access_ACCESS_USER, api.Access_ACCESS_VIEWER:
		env, err := r.checkUser(c, who)
		who.Env = env
		return who, err
	default:
		return who, fault.New(fault.NotAllowed, "%s is not for other nodes", c.Name)
	}
}

func (r *Router) checkUser(c call, who caller.Caller) (*api.Env, error) {
	d := r.Directory
	mayUse := func(env *api.Env) bool {
		return env != nil && env.GetDeletedAt() == nil &&
			(d.Roster().MayUse(who.Member(), env) || c.GetAccess() == api.Access_ACCESS_VIEWER && env.Left(who.ID) != nil)
	}
	if r.Host != nil {
		if env := r.Host.Env(c.env); mayUse(env) {
			return env, nil
		}
	}
	if env := d.Env(c.env); mayUse(env) && env.GetNode() != d.Links.Self {
		return nil, fault.New(fault.Moved, "%s is on %s", env.GetName(), d.Roster().Node(env.GetNode()).GetName()).Fix("try again")
	}
	return nil, fault.New(fault.EnvNotFound, "%s has no workspace %.64q that you may use", d.Self().GetName(), c.env).Fix("see `meshctl env list`")
}

func (r *Router) serve(ctx context.Context, c call, who caller.Caller, stream grpc.ServerStream) error {
	serve := func(grpc.ClientConnInterface) error {
		handle := r.handlers[c.Name]
		if handle == nil {
			return r.unsupported(c.Name)
		}
		return handle(api.WithContext(ctx, stream))
	}
	if c.GetRoute() == api.Route_ROUTE_GUEST {
		id, boot := api.HeaderCall.Get(ctx), api.HeaderBoot.Get(ctx)
		if len(id) > maxCallID {
			return fault.New(fault.Invalid, "the call's id is over %d bytes long", maxCallID)
		}
		onward := api.HeaderMember.Set(api.HeaderBoot.Set(api.HeaderCall.Set(ctx, id), boot), who.Member())
		if c.GetLease() && who.Env.GetTeam() {
			onward = api.HeaderToken.SetNumber(onward, c.token)
		}
		if !c.Unary {
			stream = nudging{stream, func() { r.Host.Nudge(c.env) }}
		}
		serve = func(guest grpc.ClientConnInterface) error { return forward(onward, guest, c.Method, stream) }
	}
	if c.GetChanges() && who.Env != nil {
		done, err := r.Host.Change(ctx, c.env)
		if err != nil {
			return err
		}
		defer done()
	}
	if c.GetWakes() {
		return r.Host.Visit(ctx, c.env, serve)
	}
	return serve(nil)
}

// nudging thaws a workspace that was put to sleep with the stream open, when there is more for it.
type nudging struct {
	grpc.ServerStream
	nudge func()
}

func (n nudging) RecvMsg(v any) error {
	err := n.ServerStream.RecvMsg(v)
	if err == nil {
		n.nudge()
	}
	return err
}
