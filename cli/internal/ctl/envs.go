package ctl

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func placementFlags() flags {
	return flags{
		text("profile", "give it the limits of `PROFILE`"), text("image", "start it from the OCI `IMAGE` instead of base"),
		text("node", "run it on the host `NODE`"),
	}
}

func envCommands() []*command {
	// one is a command that makes one call about a workspace, and says what became of it.
	one := func(name, args, usage, said string, extra flags, do func(*call, *client.Workspace) (*api.EnvStatus, error)) *command {
		return &command{
			Name: name, Args: args, Usage: usage, Example: "meshctl env " + name + " api", Flags: append(extra, envFlag()),
			Run: online(func(c *call) (result, error) {
				s, err := do(c, c.named())
				v := viewEnv(s)
				if v.Detail != "" {
					c.Warn("%s", v.Detail)
				}
				return app.Say(v, said, v.Name, v.State), err
			}),
		}
	}
	const state = "%s is %s"
	return []*command{
		{Name: "env", Usage: "create and manage workspaces", Sub: append([]*command{
			{
				Name: "create", Args: "[NAME]", Usage: "create a workspace and select it", Example: "meshctl env create api --team core --repo git@github.com:example/api.git\nmeshctl env create --from .", Run: online(createEnv),
				Flags: append(slices.Concat(placementFlags(), seedFlags(), replicaFlags()), text("description", "say what it is for in `TEXT`"), text("team", "it belongs to `TEAM`")),
			},
			{
				Name: "list", Usage: "list the workspaces that you can use", Example: "meshctl env list", Run: online(listEnvs),
				Flags: flags{toggle("deleted", "list those that can be undeleted instead")},
			},
			one("use", "ENV", "select the workspace for commands that name none", "selected %s, which is %s", nil,
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					s, err := w.Envs.Select(c.Ctx(), client.Empty)
					c.warnIfBound(s)
					return s, err
				}),
			{Name: "status", Args: "[ENV]", Usage: "show a workspace, without waking it", Example: "meshctl env status api", Flags: flags{envFlag()}, Run: online(envStatus)},
			{Name: "stats", Args: "[ENV]", Usage: "show its use of disk, memory, CPU and processes", Example: "meshctl env stats api", Flags: flags{envFlag()}, Run: online(envStats)},
			one("edit", "[ENV]", "change its name, description or replicas", "changed %s, which is %s",
				append(replicaFlags(), text("name", "call it `NAME`"), text("description", "describe it with `TEXT`")), editEnv),
			one("sleep", "[ENV]", "freeze it, with its processes intact", state, nil,
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					return w.Lifecycle.Sleep(c.Ctx(), client.Empty)
				}),
			one("wake", "[ENV]", "thaw or start it, as any call would", state, nil,
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					return w.Lifecycle.Wake(c.Ctx(), client.Empty)
				}),
			one("stop", "[ENV]", "end its processes and free its memory, keeping the disk", state, nil,
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					return w.Lifecycle.Stop(c.Ctx(), client.Empty)
				}),
			one("cold-reset", "[ENV]", "end its processes and start it again from the same disk", state, flags{text("reason", "put `TEXT` in the audit log")},
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					return w.Lifecycle.ColdReset(c.Ctx(), &api.ColdResetRequest{Reason: c.String("reason")})
				}),
			{
				Name: "delete", Args: "ENV", Usage: "delete it, keeping the disk for 24 hours", Example: "meshctl env delete api", Run: online(deleteEnv),
				Flags: flags{toggle("purge", "destroy the disk now, for good")},
			},
			{
				Name: "transfer", Args: "ENV", Usage: "give it to a team or a member, without your secrets", Example: "meshctl env transfer api --team core", Run: online(transferEnv),
				Flags: flags{text("team", "to `TEAM`"), text("member", "to the member `NAME`")},
			},
			one("undelete", "ENV", "bring back a deleted workspace", "%s is back, and %s", nil,
				func(c *call, w *client.Workspace) (*api.EnvStatus, error) {
					return w.Envs.Undelete(c.Ctx(), client.Empty)
				}),
		}, historyCommands()...)},
		profilesCommand(),
	}
}

type envView struct {
	Id, Name, Node, State              string
	Description, Owner, Profile, Image string
	Team, Selected                     bool
	Detail, Dir                        string `json:",omitempty"`
	CreatedAt, LastActive, DeletedAt   *time.Time
	Lease                              *leaseView
	Replicas                           []copyView `json:",omitempty"`
}

func viewEnv(s *api.EnvStatus) envView {
	env := s.GetEnv()
	v := envView{
		Id: env.GetId(), Name: env.GetName(), Node: s.GetNodeName(), State: s.GetState().Word(),
		Description: env.GetDescription(), Owner: env.GetOwner(), Profile: env.GetProfile(), Image: env.GetImage(),
		Team: env.GetTeam(), Selected: s.GetSelected(), Detail: s.GetDetail(),
		CreatedAt: moment(env.GetCreatedAt()), LastActive: moment(s.GetLastActive()), DeletedAt: moment(env.GetDeletedAt()),
	}
	v.Replicas = views(s.GetCopies(), func(c *api.EnvStatus_Copy) copyView { return copyView{c.GetNodeName(), moment(c.GetTakenAt())} })
	if env.GetLease() != nil {
		v.Lease = new(viewLease(s))
	}
	return v
}

func (c *call) create(ctx context.Context, r *api.CreateRequest) (*api.EnvStatus, error) {
	return c.client.Create(ctx, c.placed(r), c.report)
}

func (c *call) createProject(r *api.CreateRequest, seed client.Seed) (s *api.EnvStatus, dir string, _ error) {
	ctx, stop := c.interruptible()
	defer stop()
	return c.client.CreateProject(ctx, c.placed(r), seed, c.report)
}

func (c *call) placed(r *api.CreateRequest) *api.CreateRequest {
	r.Profile, r.Image, r.Node, r.Replicas = c.String("profile"), c.String("image"), c.String("node"), c.replicas()
	return r
}

func (c *call) report(event *api.CreateEvent) {
	if c.Progress(event.GetProgress()); event.GetWarning() != "" {
		c.Warn("%s", event.GetWarning())
	}
}

func (c *call) warnIfBound(selected *api.EnvStatus) {
	if b := client.Bound("."); b.Id != "" && selected != nil && b.Id != selected.GetEnv().GetId() {
		c.Warn("in this repository commands still go to %s; `meshctl init %s` changes that", b.Name, selected.GetEnv().GetName())
	}
}

func createEnv(c *call) (result, error) {
	s, dir, err := c.createProject(&api.CreateRequest{Name: c.Arg(0), Description: c.String("description"), Team: c.String("team"), Select: true}, c.seed())
	v := viewEnv(s)
	v.Selected, v.Dir = true, dir
	c.warnIfBound(s)
	return app.Say(v, "created %s on %s%s, and selected it", v.Name, v.Node, when(dir != "", " with the project in "+dir)), err
}

func transferEnv(c *call) (result, error) {
	if (c.String("team") == "") == (c.String("member") == "") {
		return result{}, fault.New(fault.Usage, "a workspace goes to a team or to a member").Fix("give one of --team and --member")
	}
	s, err := c.named().Envs.Transfer(c.Ctx(), &api.Handover{To: c.String("team") + c.String("member"), Team: c.String("team") != ""})
	v := viewEnv(s)
	return app.Say(v, "%s now belongs to %s%s", v.Name, v.Owner, when(!v.Team, ", and is stopped and without previews until they use it")), err
}

func envTable(items []*api.EnvStatus, empty string) result {
	return app.Table(views(items, viewEnv), empty, "NAME OWNER NODE STATE PROFILE LEASE ID DESCRIPTION", func(v envView) []string {
		holder := ""
		if v.Lease != nil {
			holder = v.Lease.Holder
		}
		return []string{v.Name + when(v.Selected, " *"), v.Owner, v.Node, v.State, v.Profile, holder, v.Id, fmt.Sprintf("%.48s", v.Description)}
	})
}

func listEnvs(c *call) (result, error) {
	list, err := c.client.List(c.Ctx(), c.Bool("deleted"))
	c.warnIfStale(list.GetStale())
	return envTable(list.GetItems(), "no workspaces"+when(!c.Bool("deleted"), "; `meshctl env create` makes one")), err
}

func envStatus(c *call) (result, error) {
	s, err := c.named().Envs.Get(c.Ctx(), client.Empty)
	v, lease := viewEnv(s), ""
	if v.Lease != nil {
		lease = v.Lease.String()
	} else if v.Team {
		lease = "free"
	}
	rows := [][]string{
		{"name", v.Name}, {"id", v.Id}, {"description", v.Description}, {"state", v.State}, {"detail", v.Detail}, {"node", v.Node},
		{"owner", when(v.Team, "team ") + v.Owner}, {"lease", lease}, {"profile", v.Profile}, {"image", v.Image},
		{"created", ago(v.CreatedAt)}, {"last active", ago(v.LastActive)}, {"replicas", strings.Join(views(v.Replicas, copyView.String), "; ")},
	}
	return result{Data: v, Text: app.Columns(slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })...)}, err
}

func envStats(c *call) (result, error) {
	type process struct {
		Pid         int32
		Name        string
		MemoryBytes int64
		CpuSeconds  float64
	}
	s, err := c.named().Lifecycle.Stats(c.Ctx(), client.Empty)
	l := viewLimits(s.GetLimits())
	data := struct {
		DiskBytes, MemoryBytes, Tasks int64
		CpuSeconds                    float64
		Limits                        limitsView
		Processes                     []process
	}{s.GetDiskBytes(), s.GetMemoryBytes(), s.GetTasks(), s.GetCpuTime().AsDuration().Seconds(), l, views(s.GetProcesses(), func(p *api.EnvStats_Process) process {
		return process{p.GetPid(), p.GetName(), p.GetMemoryBytes(), p.GetCpuTime().AsDuration().Seconds()}
	})}
	summary := app.Columns(
		[]string{"disk", size(data.DiskBytes) + " of " + size(l.DiskBytes)},
		[]string{"memory", size(data.MemoryBytes) + " of " + size(l.MemoryBytes)},
		[]string{"cpu", fmt.Sprintf("%.1f s, on up to %g cores", data.CpuSeconds, l.Cpus)},
		[]string{"processes", fmt.Sprintf("%d of %d, counting threads", data.Tasks, l.Processes)})
	table := app.Table(data.Processes, "nothing runs", "PID MEMORY CPU NAME", func(p process) []string {
		return []string{strconv.Itoa(int(p.Pid)), size(p.MemoryBytes), fmt.Sprintf("%.1f s", p.CpuSeconds), p.Name}
	})
	return result{Data: data, Text: summary + "\n" + table.Text}, err
}

func editEnv(c *call, w *client.Workspace) (*api.EnvStatus, error) {
	edit := &api.EditRequest{Name: app.Optional(c.Call, "name", c.String), Description: app.Optional(c.Call, "description", c.String), Replicas: c.replicas()}
	if edit.Name == nil && edit.Description == nil && edit.GetReplicas() == nil {
		return nil, fault.New(fault.Usage, "there is nothing to change").Fix("give --name, --description or --replicas")
	}
	return w.Envs.Edit(c.Ctx(), edit)
}

func deleteEnv(c *call) (result, error) {
	s, err := c.named().Envs.Delete(c.Ctx(), &api.DeleteRequest{Purge: c.Bool("purge")})
	v := viewEnv(s)
	if v.Detail != "" {
		c.Warn("%s; it finishes the job when it can", v.Detail)
	}
	if c.Bool("purge") {
		return app.Say(v, "purged %s", v.Name), err
	}
	return app.Say(v, "deleted %s; for 24 hours, `meshctl env undelete %[1]s` brings it back", v.Name), err
}
