package front

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/node/directory"
)

type policies struct {
	api.UnimplementedPoliciesServer
	dir *directory.Directory
}

func (p *policies) Show(ctx context.Context, _ *emptypb.Empty) (*api.EgressStatus, error) {
	p.dir.Sync(ctx)
	env, err := p.dir.Target(ctx)
	return &api.EgressStatus{Env: env, Host: p.dir.Roster().Node(env.GetNode())}, err
}

func (p *policies) Set(ctx context.Context, egress *api.Egress) (*api.EgressStatus, error) {
	env, err := p.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	committed, err := p.dir.Propose(ctx, &api.Command{Op: &api.Command_SetEgress_{SetEgress: &api.Command_SetEgress{Env: env.GetId(), Egress: egress}}})
	if err != nil {
		return nil, err
	}
	return &api.EgressStatus{Env: committed.GetEnv(), Host: p.dir.Roster().Node(env.GetNode()), Pending: !p.dir.Tell(ctx, env.GetNode())}, nil
}

func (p *policies) Open(ctx context.Context, o *api.Opening) (*api.Node, error) {
	if self := p.dir.Self(); o.GetNode() == "" && self.IsHost() {
		o.Node = self.GetId()
	}
	host, err := p.dir.Roster().NodeNamed(o.GetNode())
	if o.GetNode() == "" {
		host, err = p.dir.Place(ctx, "", "")
	}
	o.Node = cmp.Or(host.GetId(), o.GetNode())
	if err == nil {
		_, err = p.dir.Propose(ctx, &api.Command{Op: &api.Command_Open{Open: o}})
	}
	if err != nil {
		return nil, err
	}
	p.dir.Tell(ctx, host.GetId())
	return p.dir.Roster().NodeNamed(host.GetId())
}
