package ctl

import (
	"io"
	"os"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func historyCommands() []*command {
	return []*command{
		{
			Name: "checkpoint", Args: "ENV [NAME]", Usage: "save its files as they are now; processes are not saved", Example: "meshctl env checkpoint api before-upgrade",
			Flags: flags{toggle("drop", "remove the checkpoint NAME instead")}, Run: online(takeCheckpoint),
		},
		{Name: "checkpoints", Args: "[ENV]", Usage: "list its checkpoints", Example: "meshctl env checkpoints api", Flags: flags{envFlag()}, Run: online(listCheckpoints)},
		{
			Name: "restore", Args: "ENV NAME", Usage: "go back to a checkpoint's files; every process ends", Example: "meshctl env restore api before-upgrade",
			Run: online(func(c *call) (result, error) {
				undo, err := c.named().History.Restore(c.Ctx(), &api.CheckpointName{Name: c.Arg(1)})
				return app.Say(struct{ Undo checkpointView }{viewCheckpoint(undo)}, "restored %s; `meshctl env restore %s %s` undoes it", c.Arg(1), c.Arg(0), undo.GetName()), err
			}),
		},
		{
			Name: "fork", Args: "ENV [NEW]", Usage: "make an independent workspace with its files, and none of its processes", Example: "meshctl env fork api api-try2 --node rack2", Run: online(forkEnv),
			Flags: append(replicaFlags(), text("node", "run it on the host `NODE`"), text("checkpoint", "start from the checkpoint `NAME`"),
				text("profile", "give it the limits of `PROFILE`"), text("team", "it belongs to `TEAM`"), text("description", "say what it is for in `TEXT`")),
		},
		{
			Name: "move", Args: "ENV NODE", Usage: "take it to another host; its processes end", Example: "meshctl env move api rack2 --yes", Flags: flags{toggle("yes", "go on although processes are running")},
			Run: online(func(c *call) (result, error) {
				s, err := c.named().Move(c.Ctx(), c.Arg(1), c.Bool("yes"), c.Progress)
				return app.Say(viewEnv(s), "%s is on %s", s.GetEnv().GetName(), s.GetNodeName()), err
			}),
		},
		{
			Name: "recover", Args: "ENV", Usage: "start its newest replica, when its host is lost", Example: "meshctl env recover api --yes", Flags: flags{toggle("yes", "go on although the latest changes are missing")},
			Run: online(func(c *call) (result, error) {
				s, err := c.named().Envs.Recover(c.Ctx(), &api.Consent{Yes: c.Bool("yes")})
				v := viewEnv(s)
				return app.Say(v, "%s is on %s, as it was %s", v.Name, v.Node, ago(v.newestCopy())), err
			}),
		},
		{
			Name: "export", Args: "ENV FILE", Usage: "write it as an image for `docker load` or `meshctl image import`; - is stdout", Example: "meshctl env export api api.tar",
			Flags: flags{text("checkpoint", "write the checkpoint `NAME` instead of the present")}, Run: online(exportEnv),
		},
	}
}

func replicaFlags() flags {
	return flags{
		count("replicas", "keep its checkpoints on `N` other hosts", "1 for a team's, else 0"),
		&cli.StringSliceFlag{Name: "replica-on", Usage: "keep them only on `NODE`; may be repeated"},
	}
}

// replicas is nil if neither flag was given.
func (c *call) replicas() *api.Replicas {
	r := &api.Replicas{Nodes: words(c.StringSlice("replica-on"))}
	if c.IsSet("replicas") {
		r.Count = new(uint32(min(c.Uint("replicas"), 1<<16)))
	} else if len(r.GetNodes()) == 0 {
		return nil
	}
	return r
}

type copyView struct {
	Node    string
	TakenAt *time.Time
}

func (v copyView) String() string {
	return v.Node + " has " + when(v.TakenAt == nil, "no copy yet, or does not answer") + when(v.TakenAt != nil, "a copy from "+ago(v.TakenAt))
}

func (v envView) newestCopy() (newest *time.Time) {
	for _, c := range v.Replicas {
		if newest == nil || c.TakenAt != nil && c.TakenAt.After(*newest) {
			newest = c.TakenAt
		}
	}
	return newest
}

type checkpointView struct {
	Id, Name, Kind, Member string
	TakenAt                *time.Time
	AddedBytes             int64
}

func viewCheckpoint(c *api.Checkpoint) checkpointView {
	return checkpointView{c.GetId(), c.GetName(), c.GetKind().Word(), c.GetMember(), moment(c.GetTakenAt()), c.GetAddedBytes()}
}

func takeCheckpoint(c *call) (result, error) {
	call, did := c.named().History.Take, "saved"
	if c.Bool("drop") {
		call, did = c.named().History.Drop, "dropped"
	}
	point, err := call(c.Ctx(), &api.CheckpointName{Name: c.Arg(1)})
	return app.Say(viewCheckpoint(point), "%s %s", did, point.GetName()), err
}

func listCheckpoints(c *call) (result, error) {
	list, err := c.named().History.List(c.Ctx(), client.Empty)
	return app.Table(views(list.GetItems(), viewCheckpoint), "no checkpoints", "NAME TAKEN KIND BY ADDED", func(v checkpointView) []string {
		return []string{v.Name, ago(v.TakenAt), v.Kind, v.Member, size(v.AddedBytes)}
	}), err
}

func forkEnv(c *call) (result, error) {
	s, err := c.create(c.Ctx(), &api.CreateRequest{
		Name: c.Arg(1), Description: c.String("description"), Team: c.String("team"), Origin: &api.Origin{Env: c.Arg(0), Checkpoint: c.String("checkpoint")},
	})
	return app.Say(viewEnv(s), "forked %s as %s on %s", c.Arg(0), s.GetEnv().GetName(), s.GetNodeName()), err
}

// exportEnv leaves an earlier file of that name as it is until the new one is whole.
func exportEnv(c *call) (result, error) {
	ctx, stop := c.interruptible()
	defer stop()
	if path := c.Arg(1); path == "-" && (c.Format() != app.Text || app.IsTerminal(os.Stdout)) {
		return result{}, fault.New(fault.Usage, "an archive cannot go to a terminal, or into JSON").Fix("name a file, or pipe it")
	} else if path == "-" {
		return result{}, c.named().Export(ctx, c.String("checkpoint"), c.Stdout)
	}
	var written int64
	err := userfile.Replace(c.Arg(1), func(f io.Writer) error {
		bar := newBar(-1)
		defer bar.Exit()
		return c.named().Export(ctx, c.String("checkpoint"), io.MultiWriter(f, bar, counter{&written}))
	})
	return app.Say(struct {
		Path  string
		Bytes int64
	}{c.Arg(1), written}, "wrote %s, %s", c.Arg(1), size(written)), err
}

type counter struct{ total *int64 }

func (c counter) Write(data []byte) (int, error) {
	*c.total += int64(len(data))
	return len(data), nil
}
