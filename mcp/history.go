package mcp

import (
	"context"
	"slices"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	forkArgs struct {
		where
		Name        text `json:"name" help:"The new workspace's name. Default: a generated one."`
		Description text `json:"description" help:"What it is for."`
		Checkpoint  text `json:"checkpoint" help:"Start from this checkpoint. Default: the present."`
		Node        text `json:"node" help:"The host to run it on. Default: the original's, which is the quickest."`
	}
	checkpointArgs struct {
		where
		Action text `json:"action" help:"create (the default), list or restore."`
		Name   text `json:"name" help:"The checkpoint's name: 2 to 32 of a-z, 0-9 and -. Needed to restore."`
	}
)

func (b *bridge) addHistoryTools() {
	addIn(b, "env_diff", reads, "Show what has changed in the project, committed or not, since its start or a checkpoint.", b.showDiff)
	addIn(b, "env_fork", adds, "Make an independent copy of a workspace, to try another approach in. It has the files and no processes. The default workspace stays the same.", b.forkEnv)
	addIn(b, "env_checkpoint", destroys, "Save a workspace's files, list what is saved, or go back. Processes are not saved, and a restore ends them all. A restore can be undone.", checkpoint)
}

func (b *bridge) forkEnv(ctx context.Context, w *client.Workspace, a *forkArgs) (*reply, error) {
	status, err := b.client.Create(ctx, &api.CreateRequest{
		Name: string(a.Name), Description: string(a.Description), Node: string(a.Node), Origin: &api.Origin{Env: w.Ref(), Checkpoint: string(a.Checkpoint)},
	}, func(*api.CreateEvent) {})
	return identify(status).endpoint(status), err
}

func checkpoint(ctx context.Context, w *client.Workspace, a *checkpointArgs) (*reply, error) {
	name := &api.CheckpointName{Name: string(a.Name)}
	switch a.Action {
	case "", "create":
		c, err := w.History.Take(ctx, name)
		return say("checkpoint: %s", c.GetName()), err
	case "restore":
		undo, err := w.History.Restore(ctx, name)
		return say("restored: %s", a.Name).line("undo: restore %s", undo.GetName()).line("note: every process, task and terminal has ended"), err
	case "list":
		list, err := w.History.List(ctx, client.Empty)
		r := &reply{}
		for _, c := range slices.Backward(list.GetItems()) {
			r.line("%s  %s  %s", c.GetName(), c.GetTakenAt().AsTime().Format(time.RFC3339), c.GetKind().Word())
		}
		if len(r.text) == 0 {
			r.line("no checkpoints")
		}
		return r, err
	}
	return nil, fault.New(fault.Invalid, "there is no action %.32q", a.Action).Fix("use create, list or restore")
}
