package secrets

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

type service struct {
	api.UnimplementedSecretsServer
	*Keeper
}

// own makes a request's secret the caller's, with its workspace by id.
func (s service) own(ctx context.Context, given *api.Secret) (*api.Secret, error) {
	secret := cmp.Or(given, &api.Secret{})
	if secret.Member, secret.Boxes = s.dir.Self().GetMember(), nil; secret.GetEnv() == "" {
		return secret, nil
	}
	env, err := s.dir.Find(ctx, secret.GetEnv())
	secret.Env = env.GetId()
	return secret, err
}

func (s service) Set(ctx context.Context, r *api.SecretRequest) (*api.SecretStatus, error) {
	s.dir.Sync(ctx)
	secret, err := s.own(ctx, r.GetSecret())
	switch err = cmp.Or(err, state.CleanSecret(secret)); {
	case err != nil:
		return nil, err
	case len(r.GetValue()) > api.MaxSecret:
		return nil, fault.New(fault.TooLarge, "the value is over the limit of %d KiB", api.MaxSecret>>10)
	case len(r.GetValue()) == 0 || !httpguts.ValidHeaderFieldValue(string(r.GetValue())):
		return nil, fault.New(fault.Invalid, "the value is empty, or has a line break or a control character in it").Fix("give one line, since it goes into an HTTP header")
	}
	secret.Id = api.NewID("secret")
	needing := s.dir.Lacking(secret)
	if secret.Boxes, err = seal(secret, r.GetValue(), append([]*api.Node{s.dir.Self()}, needing...)); err != nil {
		return nil, err
	}
	if _, err := s.dir.Propose(ctx, &api.Command{Op: &api.Command_SetSecret{SetSecret: secret}}); err != nil {
		return nil, err
	}
	s.tell(ctx, needing)
	return s.status(secret), nil
}

// tell makes a change count in the very next command.
func (s service) tell(ctx context.Context, nodes []*api.Node) {
	var all sync.WaitGroup
	for _, node := range nodes {
		if node.IsHost() && s.dir.Links.Online(node.GetId()) {
			all.Go(func() { s.dir.Tell(ctx, node.GetId()) })
		}
	}
	all.Wait()
}

func (s service) status(secret *api.Secret) *api.SecretStatus {
	status := &api.SecretStatus{Secret: proto.CloneOf(secret), EnvName: s.dir.Env(secret.GetEnv()).GetName()}
	status.Secret.Boxes = nil
	for _, node := range s.dir.Lacking(secret) {
		if node.IsHost() {
			status.Waiting = append(status.Waiting, node.GetName())
		}
	}
	return status
}

func (s service) List(ctx context.Context, _ *emptypb.Empty) (*api.SecretList, error) {
	s.dir.Sync(ctx)
	list := &api.SecretList{}
	for _, secret := range s.dir.Secrets(s.dir.Self().GetMember()) {
		list.Items = append(list.Items, s.status(secret))
	}
	slices.SortStableFunc(list.Items, func(a, b *api.SecretStatus) int { return cmp.Compare(a.GetSecret().GetName(), b.GetSecret().GetName()) })
	return list, nil
}

func (s service) Remove(ctx context.Context, given *api.Secret) (*emptypb.Empty, error) {
	secret, err := s.own(ctx, given)
	if err == nil {
		_, err = s.dir.Propose(ctx, &api.Command{Op: &api.Command_RemoveSecret{RemoveSecret: secret}})
	}
	if err == nil {
		s.tell(ctx, s.dir.Lacking(secret))
	}
	return &emptypb.Empty{}, err
}
