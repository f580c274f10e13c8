package previews

import (
	"cmp"
	"context"
	"net"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/node/caller"
)

// edgeService is for other nodes.
type edgeService struct {
	api.UnimplementedEdgeServer
	e *Edge
}

func (s edgeService) Open(stream grpc.BidiStreamingServer[api.Packet, api.Packet]) error {
	ctx := stream.Context()
	return tunnel.Serve(ctx, stream, func(port string) (net.Conn, error) { return s.e.open(ctx, caller.From(ctx).Env.GetId(), port) })
}

func (s edgeService) Prepare(ctx context.Context, p *api.Preview) (*emptypb.Empty, error) {
	if p = caller.From(ctx).Env.Preview(p.GetPort()); p == nil {
		return nil, errNoPreview
	}
	return &emptypb.Empty{}, s.e.prepare(ctx, p)
}

// previewService is for this node's clients.
type previewService struct {
	api.UnimplementedPreviewsServer
	e *Edge
}

func (s previewService) change(ctx context.Context, change *api.Command_PreviewChange) (*api.Env, error) {
	committed, err := s.e.Directory.Propose(ctx, &api.Command{Op: &api.Command_ChangePreview{ChangePreview: change}})
	s.e.Directory.Fresh(ctx)
	return committed.GetEnv(), err
}

func (s previewService) Add(ctx context.Context, r *api.PreviewRequest) (*api.PreviewStatus, error) {
	d, p := s.e.Directory, cmp.Or(r.GetPreview(), &api.Preview{})
	env, err := d.Target(ctx)
	if err != nil {
		return nil, err
	}
	old := env.Preview(p.GetPort())
	if old != nil && r.GetKeepAudience() && p.GetDomain() == "" {
		p.To, p.Domain, p.PreserveHost = old.GetTo(), old.GetDomain(), old.GetPreserveHost() || p.GetPreserveHost()
	}
	if env, err = s.change(ctx, &api.Command_PreviewChange{Env: env.GetId(), Preview: p, ByAgent: r.GetByAgent()}); err != nil {
		return nil, err
	}
	if _, err = api.NewEdgeClient(d.Links.To(env.GetNode())).Prepare(api.HeaderEnv.Set(d.Stamp(ctx), env.GetId()), p); err != nil {
		// A URL that does not work is not left behind, to start working unnoticed.
		_, _ = s.change(context.WithoutCancel(ctx), &api.Command_PreviewChange{Env: env.GetId(), Preview: cmp.Or(old, p), Remove: old == nil})
		return nil, err
	}
	return s.status(env, env.Preview(p.GetPort())), nil
}

func (s previewService) Remove(ctx context.Context, r *api.PreviewRequest) (*emptypb.Empty, error) {
	env, err := s.e.Directory.Target(ctx)
	if err != nil {
		return nil, err
	}
	change := &api.Command_PreviewChange{Env: env.GetId(), Preview: r.GetPreview(), Remove: true}
	if old, domain := env.Preview(r.GetPreview().GetPort()), r.GetPreview().GetDomain(); domain != "" && old != nil {
		if !strings.EqualFold(old.GetDomain(), domain) {
			return nil, fault.New(fault.NotFound, "the preview of port %d does not have the domain %.100q", old.GetPort(), domain).Fix("see `meshctl preview list`")
		}
		change.Preview, change.Remove = proto.CloneOf(old), false
		change.Preview.Domain, change.Preview.To = "", api.Audience_AUDIENCE_MEMBERS
	}
	if _, err = s.change(ctx, change); err == nil {
		s.e.Directory.Tell(ctx, env.GetNode())
	}
	return &emptypb.Empty{}, err
}

func (s previewService) List(ctx context.Context, _ *emptypb.Empty) (*api.PreviewList, error) {
	s.e.Directory.Sync(ctx)
	env, err := s.e.Directory.Target(ctx)
	list := &api.PreviewList{}
	for _, p := range env.GetPreviews() {
		list.Items = append(list.Items, s.status(env, p))
	}
	return list, err
}

func (s previewService) LetAgentsPublish(ctx context.Context, p *api.Permission) (*emptypb.Empty, error) {
	_, err := s.e.Directory.Propose(ctx, &api.Command{Op: &api.Command_LetAgentsPublish{LetAgentsPublish: p.GetAllowed()}})
	return &emptypb.Empty{}, err
}

func (s previewService) status(env *api.Env, p *api.Preview) *api.PreviewStatus {
	status := &api.PreviewStatus{Preview: p, LocalUrl: s.e.localOrigin(env, p) + "/"}
	origin := cmp.Or(s.e.publicOrigin(env, p), tailnetOrigin(s.e.Directory.Roster().Node(env.GetNode()), p))
	status.Url = cmp.Or(origin, s.e.localOrigin(env, p)) + "/"
	owner := env.GetOwner()
	if env.GetTeam() {
		owner = "the members of " + owner
	}
	switch {
	case origin == "" && env.GetTeam():
		status.Audience = "this machine only; " + owner + " each get their own URL from `meshctl preview list`"
	case origin == "":
		status.Audience = "this machine only"
	case p.GetTo() == api.Audience_AUDIENCE_PUBLIC:
		status.Audience = "anyone on the internet"
	case p.GetTo() == api.Audience_AUDIENCE_TAILNET:
		status.Audience = "anyone on the tailnet"
	default:
		status.Audience = owner + ", on the tailnet"
	}
	if origin != "" && strings.HasPrefix(origin, "http:") {
		status.Audience += " (plain HTTP inside the tailnet, which issues no certificates)"
	}
	return status
}
