//go:build linux

package hosting

import (
	"context"
	"fmt"
	"net"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/gateway"
)

// rules reads the directory, so a change counts from the workspace's next connection on.
func (h *Host) rules(id string) gateway.Rules {
	env := h.Env(id)
	if env == nil || h.dir.Self() == nil {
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

func (h *Host) placeholders(id string) (vars []string) {
	for _, secret := range h.rules(id).Secrets {
		vars = append(vars, secret.GetName()+"="+secret.Placeholder())
	}
	return vars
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
