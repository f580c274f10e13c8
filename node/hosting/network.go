//go:build linux

package hosting

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/gateway"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

// rules reads the directory, so a change counts from the workspace's next connection on.
func (h *Host) rules(id string) gateway.Rules {
	env := h.Env(id)
	if w := h.manager.Get(id); env == nil || w == nil || h.dir.Self() == nil || w.Record().GetEnv().GetOwner() != env.GetOwner() {
		return gateway.Closed
	}
	rules := gateway.Rules{Egress: env.GetEgress(), Opened: h.dir.Self().GetOpened()}
	for _, secret := range h.dir.SecretsFor(env) {
		rules.Secrets = append(rules.Secrets, gateway.Secret{Secret: secret, Value: func(ctx context.Context) (string, error) {
			if !state.Serves(secret, env) {
				return "", fmt.Errorf("the secret %s is %s's, and serves only while they hold the lease", secret.GetName(), secret.GetMember())
			}
			return h.keeper.Value(ctx, secret)
		}})
	}
	return rules
}

// personal is the part of a guest's settings that depends on whom the workspace serves.
func (h *Host) personal(w *workspaces.Workspace) *api.GuestConfig {
	env := cmp.Or(h.Env(w.ID), &api.Env{})
	config := &api.GuestConfig{Member: env.GetOwner()}
	if env.GetTeam() {
		// Between leases it stays the last holder's, which spares a holder's every command a change.
		config.Member = cmp.Or(env.GetLease().GetHolder(), w.Served())
	}
	member, _ := h.dir.Roster().Member(config.GetMember())
	if config.Author = member.GetAuthor(); config.GetAuthor() == nil && env.GetTeam() && member != nil {
		config.Author = &api.Author{Name: member.GetName(), Email: member.GetName() + "@meshd.invalid"}
	}
	for _, secret := range h.dir.SecretsFor(env) {
		if !secret.GetShared() && secret.GetMember() != config.GetMember() {
			continue
		}
		config.Env = append(config.Env, secret.GetName()+"="+secret.Placeholder())
		for _, host := range secret.GetHosts() {
			config.GitLogins = append(config.GitLogins, &api.GuestConfig_GitLogin{Host: host, Placeholder: secret.Placeholder()})
		}
	}
	return config
}

// Nudge implements router.Host.
func (h *Host) Nudge(id string) {
	if w := h.manager.Get(id); w != nil {
		w.Nudge()
	}
}

// Dial connects to a port on a workspace's loopback, and wakes it for that.
func (h *Host) Dial(ctx context.Context, id string, port uint16) (conn net.Conn, err error) {
	w, err := h.workspace(id)
	if err != nil {
		return nil, err
	}
	return w.Dial(ctx, port)
}

type gatewayService struct {
	api.UnimplementedGatewayServer
	h *Host
}

func (g gatewayService) Refusals(ctx context.Context, _ *emptypb.Empty) (*api.RefusalList, error) {
	w, err := g.h.called(ctx)
	if err != nil {
		return nil, err
	}
	return &api.RefusalList{Items: w.Refusals()}, nil
}
