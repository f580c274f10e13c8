//go:build linux

package hosting

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/caller"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/runtime/images"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const progressPause = 200 * time.Millisecond

type hostingService struct {
	api.UnimplementedHostingServer
	h *Host
}

// describe turns a request into the workspace that it asks for, or says why there cannot be one.
func (h *Host) describe(member string, r *api.CreateRequest) (*api.Env, error) {
	roster := h.dir.Roster()
	profile, err := roster.Profile(r.GetProfile())
	if err := cmp.Or(err, roster.MayPlace(member, r.GetTeam(), h.dir.Self()), images.CheckName(r.GetImage())); err != nil {
		return nil, err
	}
	id := api.NewID("env")
	env := &api.Env{
		Id: id, Name: cmp.Or(r.GetName(), api.DefaultName(id)), Description: r.GetDescription(),
		Owner: cmp.Or(r.GetTeam(), member), Team: r.GetTeam() != "", Creator: member, Node: h.dir.Links.Self, Epoch: 1,
		Profile: profile.GetName(), Image: cmp.Or(r.GetImage(), api.BaseImage), CreatedAt: timestamppb.Now(),
	}
	for _, other := range h.Unregistered() {
		if other.GetOwner() == env.GetOwner() && other.GetName() == env.GetName() {
			return nil, fault.New(fault.NameTaken, "%s already has a workspace called %s", env.GetOwner(), env.GetName()).Fix("choose another name")
		}
	}
	if original := h.dir.Env(r.GetOrigin().GetEnv()); original != nil {
		// Else a fork would be a way round the policy.
		env.Egress = original.GetEgress()
	}
	if env.Replicas, err = roster.CleanReplicas(env, r.GetReplicas()); err != nil {
		return nil, err
	}
	return env, h.dir.MayRegister(env)
}

// Provision starts the workspace and commits its entry side by side.
func (s hostingService) Provision(r *api.CreateRequest, stream grpc.ServerStreamingServer[api.CreateEvent]) error {
	h, ctx := s.h, stream.Context()
	member := caller.From(ctx).Member()
	env, err := directory.Confirm(ctx, h.dir, func() (*api.Env, error) { return h.describe(member, r) })
	if err != nil {
		return err
	}
	t := h.tending(env.GetId())
	t.busy.Lock()
	registered := make(chan error, 1)
	go func() { registered <- h.register(context.WithoutCancel(ctx), env, false) }()
	w, err := h.make(member, env, r, throttled(func(line string) { _ = stream.Send(&api.CreateEvent{Progress: line}) }))
	started := make(chan error, 1)
	if err == nil {
		go func() { started <- h.Visit(ctx, w.ID, func(grpc.ClientConnInterface) error { return nil }) }()
	}
	event := &api.CreateEvent{}
	if refusal := <-registered; fault.Is(refusal, fault.NoQuorum) && !env.GetTeam() && member == h.dir.Self().GetMember() {
		event.Warning = "the mesh has no quorum, so other machines will see the workspace only once it has one"
	} else {
		err = cmp.Or(err, refusal)
	}
	t.busy.Unlock()
	if err == nil {
		err = h.report(w, event, started, stream)
	}
	// With nobody left to tell, a workspace stays: to finish starting, or to show why it did not.
	if err != nil && (ctx.Err() == nil || w == nil || h.dir.Env(w.ID) == nil) {
		return errors.Join(err, h.purge(context.WithoutCancel(ctx), env.GetId()))
	}
	return err
}

func (h *Host) make(member string, env *api.Env, r *api.CreateRequest, progress func(string)) (*workspaces.Workspace, error) {
	record, origin := &api.HostedEnv{MeshId: h.dir.Roster().GetMeshId(), Env: env, Limits: h.limits(env, nil)}, r.GetOrigin()
	if origin == nil {
		return h.manager.Create(record, r.GetLogin())
	}
	original := cmp.Or(h.Env(origin.GetEnv()), h.dir.Env(origin.GetEnv()))
	if original == nil || original.GetDeletedAt() != nil || !h.dir.Roster().MayUse(member, original) {
		return nil, fault.New(fault.EnvNotFound, "there is no workspace %.64q to fork", origin.GetEnv()).Fix("see `meshctl env list`")
	}
	if original.GetNode() != h.dir.Links.Self {
		return h.manager.ForkFrom(h.ctx, record, h.source(original.GetNode(), origin, progress), origin.GetCheckpoint())
	}
	w, err := h.workspace(original.GetId())
	if err != nil {
		return nil, err
	}
	return h.manager.Fork(h.ctx, record, w, origin.GetCheckpoint())
}

func (h *Host) report(w *workspaces.Workspace, event *api.CreateEvent, started <-chan error, stream grpc.ServerStreamingServer[api.CreateEvent]) error {
	for sent := false; ; {
		select {
		case err := <-started:
			if err != nil {
				return err
			}
			event.Status = h.status(w)
			// The caller's next call must find the workspace in its own copy.
			event.Index = h.dir.Seen()
			return stream.Send(event)
		case <-time.After(progressPause):
		}
		if status := h.status(w); !sent || status.GetDetail() != event.GetProgress() {
			sent, event.Status, event.Progress, event.Index = true, status, status.GetDetail(), h.dir.Seen()
			if err := stream.Send(event); err != nil {
				return err
			}
			event = &api.CreateEvent{Progress: event.GetProgress()}
		}
	}
}

func (s hostingService) Inspect(ctx context.Context, r *api.InspectRequest) (*api.EnvList, error) {
	h, member, list := s.h, caller.From(ctx).Member(), &api.EnvList{}
	for _, id := range r.GetIds() {
		env, w := cmp.Or(h.Env(id), h.dir.Env(id)), h.manager.Get(id)
		if env == nil || w == nil || !h.dir.Roster().MayUse(member, env) {
			continue
		}
		if env.GetNode() != h.dir.Links.Self {
			if all := w.Record().GetCheckpoints(); w.Record().GetCopy() && len(all) > 0 {
				list.Items = append(list.Items, &api.EnvStatus{Env: env, Copies: []*api.EnvStatus_Copy{{TakenAt: all[len(all)-1].GetTakenAt()}}})
			}
			continue
		}
		if env.GetDeletedAt() != nil {
			if err := h.reconcile(ctx, w); err != nil {
				return nil, err
			}
		}
		status := h.status(w)
		status.MemoryBytes, status.CpuTime = w.Use()
		list.Items = append(list.Items, status)
	}
	return list, nil
}
