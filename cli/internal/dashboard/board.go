package dashboard

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	shownRuns, shownTerminals = 20, 6
	// workspaceTime is how long a workspace that does not answer may hold the page up.
	workspaceTime = 2 * time.Second
)

// board is what the page shows.
type board struct {
	Mesh       *api.MeshStatus
	Drawing    drawing
	Workspaces []workspace
	Previews   []preview
	Leased     []*api.Env
	Runs       []*api.Run
	// Chosen is the workspace whose terminals are shown, or nil.
	Chosen    *api.EnvStatus
	Terminals []*api.TaskOutput
}

type workspace struct {
	*api.EnvStatus
	CPU, Memory plot
}

type preview struct {
	*api.PreviewStatus
	Env string
}

func (d *Dashboard) gather(ctx context.Context, chosen string) (b board, err error) {
	var (
		pings  *api.PingReply
		list   *api.EnvList
		runs   *api.RunList
		asking sync.WaitGroup
	)
	// These fail only when the node does, which Status then reports.
	asking.Go(func() { pings, _ = d.client.Mesh.Ping(ctx, &api.PingRequest{}) })
	asking.Go(func() { list, _ = d.client.List(ctx, false) })
	asking.Go(func() { runs, _ = d.client.Runs(ctx, &api.RunFilter{Limit: 10 * shownRuns}, "") })
	b.Mesh, err = d.client.Mesh.Status(ctx, client.Empty)
	if asking.Wait(); err != nil {
		return b, err
	}
	b.Drawing, b.Workspaces = draw(b.Mesh, pings), d.sample(list.GetItems())
	// A run that waits for a person is shown however old it is.
	for i, run := range runs.GetItems() {
		if i < shownRuns || run.GetQuestion() != nil {
			b.Runs = append(b.Runs, run)
		}
	}
	for _, s := range list.GetItems() {
		env := s.GetEnv()
		if env.GetLease() != nil {
			b.Leased = append(b.Leased, env)
		}
		if len(env.GetPreviews()) > 0 {
			previews, _ := d.client.Workspace(env.GetId()).Previews.List(ctx, client.Empty)
			for _, p := range previews.GetItems() {
				b.Previews = append(b.Previews, preview{p, env.GetName()})
			}
		}
		if env.GetId() == chosen {
			b.Chosen, b.Terminals = s, d.terminals(ctx, s)
		}
	}
	return b, nil
}

// terminals keeps a running workspace awake, which is why only the chosen one's are read. It wakes none.
func (d *Dashboard) terminals(ctx context.Context, s *api.EnvStatus) (screens []*api.TaskOutput) {
	if s.GetState() != api.EnvState_ENV_STATE_RUNNING {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, workspaceTime)
	defer cancel()
	w := d.client.Workspace(s.GetEnv().GetId())
	tasks, _ := w.Tasks.List(ctx, client.Empty)
	for _, task := range slices.Backward(tasks.GetItems()) {
		if task.GetTerminal() && task.GetExit() == nil && len(screens) < shownTerminals {
			if screen, err := w.Type(ctx, task.GetId(), nil, 0); err == nil {
				screens = append(screens, screen)
			}
		}
	}
	return screens
}
