//go:build linux

package hosting

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

type draining struct {
	api.UnimplementedDrainingServer
	h *Host
}

func (s draining) Drain(consent *api.Consent, stream grpc.ServerStreamingServer[api.Progress]) error {
	h, ctx := s.h, stream.Context()
	var all []*workspaces.Workspace
	var busy []string
	for _, w := range h.manager.All() {
		if env := h.Env(w.ID); env == nil || env.GetDeletedAt() != nil {
			continue
		} else if all = append(all, w); running(w) != "" {
			// What runs in another member's workspace is not an operator's to see.
			busy = append(busy, env.GetOwner()+"/"+env.GetName())
		}
	}
	if slices.Sort(busy); len(busy) > 0 && !consent.GetYes() {
		return fault.New(fault.NeedsConsent, "a move ends a workspace's processes, and some are running in %s", strings.Join(busy, ", ")).Fix("add --yes to go on")
	}
	if err := h.step(ctx, &api.Command{Op: &api.Command_SetNode{SetNode: &api.SetNode{Node: h.dir.Links.Self, Drained: new(true)}}}); err != nil {
		return err
	}
	var stayed []string
	for _, w := range all {
		env := w.Record().GetEnv()
		say := func(line string) {
			_ = stream.Send(&api.Progress{Line: env.GetOwner() + "/" + env.GetName() + ": " + line})
		}
		to, err := h.refuge(env)
		if err == nil {
			err = h.move(w, to, say)
		}
		if err != nil {
			stayed = append(stayed, fmt.Sprintf("%s/%s (%s)", env.GetOwner(), env.GetName(), fault.From(err).Message))
		} else {
			say("moved to " + to.GetName())
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	if len(stayed) > 0 {
		return fault.New(fault.Conflict, "these are still on %s: %s", h.dir.Self().GetName(), strings.Join(stayed, ", ")).Fix("drain it again when that is mended")
	}
	return nil
}

// refuge chooses where a drained workspace goes: to its replica, else as a new one of its owner's would.
func (h *Host) refuge(env *api.Env) (*api.Node, error) {
	roster := h.dir.Roster()
	hosts := slices.DeleteFunc(roster.Hosts(), func(n *api.Node) bool {
		return n.GetDrained() || !h.dir.Links.Online(n.GetId()) || roster.MayHost(env, n) != nil || n.GetRole() != api.Role_ROLE_SERVER && n.GetMember() != env.GetOwner()
	})
	if len(hosts) == 0 {
		return nil, fault.New(fault.NodeNotFound, "no other host that would take it is online")
	}
	cost := func(n *api.Node) float64 {
		switch {
		case slices.Contains(h.dir.Env(env.GetId()).GetReplicaNodes(), n.GetId()):
			return -2
		case n.GetMember() == env.GetOwner() && n.GetRole() != api.Role_ROLE_SERVER:
			return -1
		}
		return h.dir.Crowding(n)
	}
	return slices.MinFunc(hosts, func(a, b *api.Node) int { return cmp.Compare(cost(a), cost(b)) }), nil
}
