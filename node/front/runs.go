package front

import (
	"context"
	"slices"
	"sync"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/node/directory"
)

type runs struct {
	api.UnimplementedRunsServer
	dir *directory.Directory
}

func (r runs) List(ctx context.Context, f *api.RunFilter) (*api.RunList, error) {
	r.dir.Sync(ctx)
	roster, member := r.dir.Roster(), r.dir.Self().GetMember()
	if f.GetEnv() != "" {
		env, err := r.dir.Find(ctx, f.GetEnv())
		if err != nil {
			return nil, err
		}
		f.Env = env.GetId()
	}
	hosting := map[string]bool{}
	for _, env := range r.dir.Envs(func(env *api.Env) bool {
		return roster.MayUse(member, env) && (f.GetEnv() == "" || f.GetEnv() == env.GetId())
	}) {
		hosting[env.GetNode()] = true
	}
	var mu sync.Mutex
	all := &api.RunList{}
	askEach(r.dir.Stamp(ctx), askTime, slices.DeleteFunc(roster.Hosts(), func(n *api.Node) bool { return !hosting[n.GetId()] }), func(ctx context.Context, _ int, host *api.Node) {
		list, err := api.NewQueueClient(r.dir.Links.To(host.GetId())).List(ctx, f)
		mu.Lock()
		defer mu.Unlock()
		if all.Items = append(all.Items, list.GetItems()...); err != nil {
			all.Missing = append(all.Missing, host.GetName())
		}
	})
	all.KeepNewest(f.GetLimit())
	return all, nil
}
