package front

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/holds"
)

// settleTime is how long a delete waits for the host to have stopped or purged the workspace.
const settleTime = 40 * time.Second

type envs struct {
	api.UnimplementedEnvsServer
	dir      *directory.Directory
	visitors visitors
}

// describe is a workspace as the directory alone has it.
func describe(d *directory.Directory, env *api.Env) *api.EnvStatus {
	s := &api.EnvStatus{Env: env, NodeName: d.Roster().Node(env.GetNode()).GetName(), Selected: env.GetId() == d.Selected()}
	if env.GetDeletedAt() != nil {
		s.State = api.EnvState_ENV_STATE_DELETED
	}
	return s
}

// inspect asks the workspaces' hosts for their states.
func (e *envs) inspect(ctx context.Context, limit time.Duration, all ...*api.Env) []*api.EnvStatus {
	statuses, byHost := make([]*api.EnvStatus, len(all)), map[string]map[string]*api.EnvStatus{}
	for i, env := range all {
		statuses[i] = describe(e.dir, env)
		statuses[i].State = cmp.Or(statuses[i].GetState(), api.EnvState_ENV_STATE_UNREACHABLE)
		if byHost[env.GetNode()] == nil {
			byHost[env.GetNode()] = map[string]*api.EnvStatus{}
		}
		byHost[env.GetNode()][env.GetId()] = statuses[i]
	}
	hosts := slices.DeleteFunc(e.dir.Roster().Hosts(), func(n *api.Node) bool { return byHost[n.GetId()] == nil })
	askEach(e.dir.Stamp(ctx), limit, hosts, func(ctx context.Context, _ int, host *api.Node) {
		ours, request := byHost[host.GetId()], &api.InspectRequest{}
		for id := range ours {
			request.Ids = append(request.Ids, id)
		}
		if !e.dir.Links.Online(host.GetId()) {
			// It may be just back, but a list must not wait long for one that is off.
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, askTime/8)
			defer cancel()
		}
		list, err := api.NewHostingClient(e.dir.Links.To(host.GetId())).Inspect(ctx, request)
		for _, s := range ours {
			if err != nil {
				s.Detail = "host " + host.GetName() + " did not answer: " + fault.From(err).Message
			}
		}
		for _, item := range list.GetItems() {
			if s := ours[item.GetEnv().GetId()]; s != nil && s.GetEnv().GetDeletedAt() == nil && item.GetState() != api.EnvState_ENV_STATE_UNSPECIFIED {
				s.State, s.Detail, s.LastActive = item.GetState(), item.GetDetail(), item.GetLastActive()
				s.MemoryBytes, s.CpuTime = item.GetMemoryBytes(), item.GetCpuTime()
			}
		}
	})
	return statuses
}

func (e *envs) Create(r *api.CreateRequest, stream grpc.ServerStreamingServer[api.CreateEvent]) error {
	ctx := stream.Context()
	host, err := e.place(ctx, r)
	if err != nil {
		return err
	}
	events, err := api.NewHostingClient(e.dir.Links.To(host.GetId())).Provision(e.dir.Stamp(ctx), r)
	for id := ""; err == nil; {
		var event *api.CreateEvent
		if event, err = events.Recv(); errors.Is(err, io.EOF) && r.GetSelect() {
			return e.dir.Select(id)
		} else if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			id = event.GetStatus().GetEnv().GetId()
			e.dir.Saw(event.GetIndex())
			err = stream.Send(event)
		}
	}
	return err
}

func (e *envs) List(ctx context.Context, r *api.ListRequest) (*api.EnvList, error) {
	fresh := e.dir.Sync(ctx)
	roster, member := e.dir.Roster(), e.dir.Self().GetMember()
	wanted := func(env *api.Env) bool {
		return roster.MayUse(member, env) && !env.GetPurge() && r.GetDeleted() == (env.GetDeletedAt() != nil)
	}
	all := slices.Concat(e.dir.Envs(wanted), slices.DeleteFunc(e.dir.Unregistered(), func(env *api.Env) bool { return !wanted(env) }))
	return &api.EnvList{Items: e.inspect(ctx, askTime, all...), Stale: !fresh}, nil
}

func (e *envs) Resolve(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	env, err := e.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	return describe(e.dir, env), nil
}

func (e *envs) Get(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	e.dir.Sync(ctx)
	env, err := e.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	copies := make(chan []*api.EnvStatus_Copy, 1)
	go func() {
		copies <- e.copies(ctx, env, func(host string) bool { return slices.Contains(env.GetReplicaNodes(), host) })
	}()
	status := e.inspect(ctx, askTime, env)[0]
	status.Copies = <-copies
	return status, nil
}

func (e *envs) Select(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	env, err := e.dir.Target(ctx)
	if err == nil {
		err = e.dir.Select(env.GetId())
	}
	if err != nil {
		return nil, err
	}
	return e.inspect(ctx, askTime, env)[0], nil
}

// change commits a command about a workspace, and returns that as it is afterwards.
func (e *envs) change(ctx context.Context, limit time.Duration, before *api.Env, cmd *api.Command) (*api.EnvStatus, error) {
	committed, err := e.dir.Propose(ctx, cmd)
	if err != nil {
		return nil, err
	}
	// With no record left, a purge is over already.
	after := cmp.Or(committed.GetEnv(), &api.Env{Id: before.GetId(), Name: before.GetName(), DeletedAt: before.GetCreatedAt(), Purge: true})
	return e.inspect(ctx, limit, after)[0], nil
}

func (e *envs) Edit(ctx context.Context, r *api.EditRequest) (*api.EnvStatus, error) {
	env, err := e.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	edit := &api.Command_EditEnv{Id: env.GetId(), Name: r.Name, Description: r.Description, Replicas: r.GetReplicas()}
	if r.Name != nil && r.GetName() == "" {
		edit.Name = new(api.DefaultName(env.GetId()))
	}
	return e.change(ctx, askTime, env, &api.Command{Op: &api.Command_EditEnv_{EditEnv: edit}})
}

func (e *envs) deleted(ctx context.Context) (*api.Env, error) {
	return directory.Confirm(ctx, e.dir, func() (*api.Env, error) {
		return e.dir.ResolveDeleted(e.dir.Self().GetMember(), api.HeaderEnv.Get(ctx))
	})
}

// Delete is done once the log has it. A host that is off, or a workspace that is broken, cannot hold it up.
func (e *envs) Delete(ctx context.Context, r *api.DeleteRequest) (*api.EnvStatus, error) {
	env, err := e.dir.Target(ctx)
	if r.GetPurge() && fault.Is(err, fault.EnvNotFound) {
		if deleted, missing := e.deleted(ctx); missing == nil {
			env, err = deleted, nil
		}
	}
	if err != nil {
		return nil, err
	}
	return e.change(ctx, settleTime, env, &api.Command{Op: &api.Command_DeleteEnv_{DeleteEnv: &api.Command_DeleteEnv{Id: env.GetId(), Purge: r.GetPurge()}}})
}

func (e *envs) Undelete(ctx context.Context, _ *emptypb.Empty) (*api.EnvStatus, error) {
	env, err := e.deleted(ctx)
	if err != nil {
		return nil, err
	}
	return e.change(ctx, askTime, env, &api.Command{Op: &api.Command_UndeleteEnv{UndeleteEnv: &api.Command_EnvId{Id: env.GetId()}}})
}

func (e *envs) Transfer(ctx context.Context, h *api.Handover) (*api.EnvStatus, error) {
	env, err := e.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	h.Env = env.GetId()
	if _, err := e.dir.Propose(ctx, &api.Command{Op: &api.Command_TransferEnv{TransferEnv: h}}); err != nil {
		return nil, err
	}
	e.dir.Tell(ctx, env.GetNode())
	// The caller may no longer see it.
	env = directory.WithoutLease(env)
	env.Owner, env.Team = h.GetTo(), h.GetTeam()
	return describe(e.dir, env), nil
}

func (e *envs) Join(ctx context.Context, v *api.Visitor) (*api.VisitorList, error) {
	env, err := e.dir.Target(ctx)
	if err != nil {
		return nil, err
	}
	return &api.VisitorList{Items: e.visitors.join(holds.From(ctx), env.GetId(), v.GetName())}, nil
}
