package front

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// place chooses a new workspace's host. For a fork, it also fills in the request from the original.
func (e *envs) place(ctx context.Context, r *api.CreateRequest) (*api.Node, error) {
	if team, err := e.dir.Roster().Team(r.GetTeam()); err == nil && r.GetImage() == "" && r.GetOrigin() == nil {
		template := team.GetTemplate()
		if r.Image = template.GetImage(); template.GetEnv() != "" {
			if env := e.dir.Env(template.GetEnv()); env.GetOwner() != team.GetName() || env.GetDeletedAt() != nil {
				return nil, fault.New(fault.EnvNotFound, "the workspace that is %s's template is gone", team.GetName()).Fix("choose another with `meshctl team template`, or give --image")
			}
			r.Origin = &api.Origin{Env: template.GetEnv(), Checkpoint: template.GetCheckpoint()}
		}
	}
	if r.GetOrigin() == nil {
		return e.dir.Place(ctx, r.GetNode(), r.GetTeam())
	}
	if r.GetImage() != "" {
		return nil, fault.New(fault.Invalid, "a fork has its original's image")
	}
	original, err := e.dir.Target(metadata.NewIncomingContext(ctx, metadata.Pairs(string(api.HeaderEnv), r.GetOrigin().GetEnv())))
	if err != nil {
		return nil, err
	}
	r.Origin.Env, r.Profile, r.Image = original.GetId(), cmp.Or(r.GetProfile(), original.GetProfile()), original.GetImage()
	if original.GetTeam() {
		r.Team = cmp.Or(r.GetTeam(), original.GetOwner())
	}
	host, err := e.dir.Place(ctx, cmp.Or(r.GetNode(), original.GetNode()), r.GetTeam())
	if err != nil || host.GetId() == original.GetNode() {
		return host, err
	}
	offer, err := api.NewHistoryClient(e.dir.Links.To(original.GetNode())).Offer(api.HeaderEnv.Set(e.dir.Stamp(ctx), original.GetId()), &api.Relocation{Node: host.GetId()})
	r.Origin.Ticket = offer.GetTicket()
	return host, err
}

// copies asks some hosts how old their copy of a workspace is.
func (e *envs) copies(ctx context.Context, env *api.Env, asked func(host string) bool) []*api.EnvStatus_Copy {
	hosts := slices.DeleteFunc(e.dir.Roster().Hosts(), func(n *api.Node) bool { return !asked(n.GetId()) })
	copies := make([]*api.EnvStatus_Copy, len(hosts))
	askEach(e.dir.Stamp(ctx), askTime, hosts, func(ctx context.Context, i int, host *api.Node) {
		if copies[i] = (&api.EnvStatus_Copy{NodeName: host.GetName()}); !e.dir.Links.Online(host.GetId()) {
			return
		}
		list, _ := api.NewHostingClient(e.dir.Links.To(host.GetId())).Inspect(ctx, &api.InspectRequest{Ids: []string{env.GetId()}})
		for _, item := range list.GetItems() {
			for _, c := range item.GetCopies() {
				copies[i].TakenAt = c.GetTakenAt()
			}
		}
	})
	return copies
}

func (e *envs) Recover(ctx context.Context, consent *api.Consent) (*api.EnvStatus, error) {
	status, err := e.Get(ctx, nil)
	if err != nil {
		return nil, err
	}
	// A host that was relieved of the replica while the workspace's own was away still has it.
	env := status.GetEnv()
	copies := e.copies(ctx, env, func(host string) bool { return host != env.GetNode() })
	copies = slices.DeleteFunc(copies, func(c *api.EnvStatus_Copy) bool { return c.GetTakenAt() == nil })
	switch {
	case status.GetState() != api.EnvState_ENV_STATE_UNREACHABLE:
		return nil, fault.New(fault.Conflict, "%s answers, so %s is not lost", status.GetNodeName(), env.GetName()).Fix("`meshctl env move` loses nothing")
	case len(copies) == 0:
		return nil, fault.New(fault.NotFound, "no host that answers has a replica of %s", env.GetName()).Fix("bring its host back, or one of those in `meshctl env status`")
	}
	newest := slices.MaxFunc(copies, func(a, b *api.EnvStatus_Copy) int { return a.GetTakenAt().AsTime().Compare(b.GetTakenAt().AsTime()) })
	if at := newest.GetTakenAt().AsTime(); !consent.GetYes() {
		return nil, fault.New(fault.NeedsConsent, "the newest copy of %s, on %s, is from %s, so up to %s of changes would be missing; a host that is only cut off goes on serving its own until it is back",
			env.GetName(), newest.GetNodeName(), at.Format(time.RFC3339), time.Since(at).Round(time.Second)).Fix("add --yes to go on")
	}
	host, err := e.dir.Roster().NodeNamed(newest.GetNodeName())
	if err != nil {
		return nil, err
	}
	if _, err := e.dir.Propose(ctx, &api.Command{Op: &api.Command_RecoverEnv{RecoverEnv: &api.Command_MoveStep{Env: env.GetId(), Move: &api.Move{Node: host.GetId()}}}}); err != nil {
		return nil, err
	}
	status, err = api.NewLifecycleClient(e.dir.Links.To(host.GetId())).Wake(api.HeaderEnv.Set(e.dir.Stamp(ctx), env.GetId()), &emptypb.Empty{})
	if err == nil {
		status.Copies = []*api.EnvStatus_Copy{newest}
	}
	return status, err
}
