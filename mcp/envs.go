package mcp

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	listEnvsArgs struct {
		Skip    number `json:"skip" help:"How many to pass over, to read a long list."`
		Folders flag   `json:"folders" help:"List the user's approved project folders instead, for env_create."`
	}
	createArgs struct {
		Name        text `json:"name" help:"2 to 32 of a-z, 0-9 and -. Default: a generated one."`
		Description text `json:"description" help:"What it is for."`
		Profile     text `json:"profile" help:"Its size, from profiles_list."`
		Image       text `json:"image" help:"An OCI image. Default: base, which is Debian with Python, Node, git and a C toolchain."`
		Node        text `json:"node" help:"The host to run it on. Default: the user's own, else the least loaded server."`
		Team        text `json:"team" help:"Share it with this team. One member at a time can then change it."`
		Repo        text `json:"repo" help:"A git repository to clone into it, with the user's secret for that host."`
		Ref         text `json:"ref" help:"The branch, tag or commit of repo to check out."`
		Folder      text `json:"folder" help:"One of the user's approved folders to copy into it; list_environments lists them."`
	}
	updateArgs struct {
		where
		Name             text `json:"name" help:"A new name."`
		Description      text `json:"description" help:"A new description."`
		ClearName        flag `json:"clear_name" help:"Go back to a generated name."`
		ClearDescription flag `json:"clear_description" help:"Remove the description."`
	}
	resetArgs struct {
		where
		Reason text `json:"reason" required:"true" help:"Why, for the audit log."`
	}
	deleteArgs struct {
		Environment text `json:"environment" required:"true" help:"The name or id of the workspace to delete."`
	}
	leaseArgs struct {
		where
		Action text `json:"action" help:"status (the default), or release to let the next member in now."`
	}
)

func (b *bridge) addEnvTools() {
	add(b, "list_environments", reads, "List the workspaces that you can use.", b.listEnvs)
	add(b, "profiles_list", reads, "List the sizes of workspace, and how many of each you have.", b.listProfiles)
	add(b, "env_create", adds, "Create a persistent Linux workspace, which becomes this session's default.", b.createEnv)
	addIn(b, "env_update", adds, "Rename a workspace or change its description.", updateEnv)
	addIn(b, "env_status", reads, "Show a workspace's state, without waking it.", envStatus)
	addIn(b, "env_wake", adds, "Wake a sleeping or stopped workspace. Any other tool does so too.", wakeEnv)
	addIn(b, "env_cold_reset", destroys, "Restart a stuck workspace. Every process ends; the disk stays as it is.", resetEnv)
	addIn(b, "env_stats", reads, "Show a workspace's own use of disk, memory, CPU and processes.", envStats)
	addIn(b, "env_lease", adds, "Show who holds a team workspace, or give up this session's hold. Tools that change it take the lease by themselves.", b.envLease)
	add(b, "env_delete", destroys, "Delete a workspace. The user can undelete it for 24 hours.", b.deleteEnv)
	add(b, "reload_config", reads, "Take the workspace that the user has now selected as this session's default.", b.reload)
}

func (b *bridge) listEnvs(ctx context.Context, a *listEnvsArgs) (*reply, error) {
	if a.Folders {
		return b.listFolders(ctx)
	}
	list, err := b.client.List(ctx, false)
	if err != nil {
		return nil, err
	}
	if len(list.GetItems()) == 0 {
		return say("no environments; env_create makes one"), nil
	}
	r := &reply{}
	for i := int(a.Skip.small()); i < len(list.GetItems()); i++ {
		if len(r.text) > pageBytes {
			return r.line("truncated: %d more; call again with skip %d", len(list.GetItems())-i, i), nil
		}
		s := list.GetItems()[i]
		env := s.GetEnv()
		r.line("%s (%s)  state=%s  tier=%s  node=%s", env.GetId(), env.GetName(), s.GetState().Word(), env.GetProfile(), s.GetNodeName())
		if env.GetDescription() != "" {
			r.text = fmt.Appendf(r.text, "  description=%q", env.GetDescription())
		}
		if env.GetTeam() {
			r.text = fmt.Appendf(r.text, "  team=%s", env.GetOwner())
		}
	}
	if list.GetStale() {
		r.line("note: the mesh has no quorum, so this list may be stale")
	}
	return r, nil
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func (b *bridge) listProfiles(ctx context.Context, _ *struct{}) (*reply, error) {
	list, err := b.client.Mesh.ListProfiles(ctx, client.Empty)
	r := &reply{}
	for _, item := range list.GetItems() {
		p, sleep, mark := item.GetProfile(), "never sleeps", ""
		if idle := p.GetIdle().AsDuration(); idle > 0 {
			sleep = "sleeps after " + idle.String() + " idle"
		}
		if p.GetDefault() {
			mark = "  (default)"
		}
		l := p.GetLimits()
		r.line("%s  %g CPU  %s memory  %s disk  envs=%d/%d  %s%s",
			p.GetName(), l.GetCpus(), size(l.GetMemoryBytes()), size(l.GetDiskBytes()), item.GetUsed(), p.GetMaxEnvs(), sleep, mark)
	}
	return r, err
}

func identify(s *api.EnvStatus) *reply {
	env := s.GetEnv()
	// A description is another member's text, and must not pass for further lines of the result.
	description := strconv.Quote(env.GetDescription())
	if plain := description[1 : len(description)-1]; plain == env.GetDescription() {
		description = plain
	}
	return say("env_id: %s", env.GetId()).line("name: %s", env.GetName()).line("description: %s", description).line("state: %s", s.GetState().Word())
}

func (r *reply) endpoint(s *api.EnvStatus) *reply {
	return r.line("endpoint: meshd://%s/%s", s.GetNodeName(), s.GetEnv().GetId())
}

func (b *bridge) createEnv(ctx context.Context, a *createArgs) (*reply, error) {
	notes := &reply{}
	status, dir, err := b.client.CreateProject(ctx, &api.CreateRequest{
		Name: string(a.Name), Description: string(a.Description), Profile: string(a.Profile),
		Image: string(a.Image), Node: string(a.Node), Team: string(a.Team),
	}, client.Seed{Repo: string(a.Repo), Ref: string(a.Ref), Folder: string(a.Folder)}, func(event *api.CreateEvent) { notes.block("note: ", event.GetWarning()) })
	if err != nil {
		return nil, err
	}
	b.pin(status.GetEnv().GetId())
	return identify(status).endpoint(status).block("directory: ", dir).block("", string(notes.text)), nil
}

func updateEnv(ctx context.Context, w *client.Workspace, a *updateArgs) (*reply, error) {
	if bool(a.ClearName) && a.Name != "" || bool(a.ClearDescription) && a.Description != "" {
		return nil, fault.New(fault.Invalid, "a field cannot be both set and cleared").Fix("give one or the other")
	}
	edit := &api.EditRequest{}
	if a.Name != "" || a.ClearName {
		edit.Name = new(string(a.Name))
	}
	if a.Description != "" || a.ClearDescription {
		edit.Description = new(string(a.Description))
	}
	status, err := w.Envs.Edit(ctx, edit)
	return identify(status), err
}

func envStatus(ctx context.Context, w *client.Workspace, _ *where) (*reply, error) {
	s, err := w.Envs.Get(ctx, client.Empty)
	active := "unknown"
	if s.GetLastActive() != nil {
		active = s.GetLastActive().AsTime().Format(time.RFC3339)
	}
	r := identify(s).line("tier: %s", s.GetEnv().GetProfile()).endpoint(s).
		line("created: %s", s.GetEnv().GetCreatedAt().AsTime().Format(time.RFC3339)).line("last_active: %s", active).block("detail: ", s.GetDetail())
	if s.GetEnv().GetTeam() {
		r.line("team: %s", s.GetEnv().GetOwner()).lease(s.GetEnv())
	}
	return r, err
}

func (r *reply) lease(env *api.Env) *reply {
	switch lease := env.GetLease(); {
	case !env.GetTeam():
		return r.line("lease: none needed, the workspace is personal")
	case lease == nil:
		return r.line("lease: free")
	default:
		return r.line("lease: held by %s until %s", lease.GetHolder(), lease.Expiry().Format(time.RFC3339))
	}
}

func (b *bridge) envLease(ctx context.Context, w *client.Workspace, a *leaseArgs) (*reply, error) {
	switch a.Action {
	case "release":
		if _, err := w.Leases.EndHold(ctx, client.Empty); err != nil {
			return nil, err
		}
	case "", "status":
	default:
		return nil, fault.New(fault.Invalid, "there is no action %.32q", a.Action).Fix("use status or release")
	}
	s, err := w.Envs.Get(ctx, client.Empty)
	return new(reply).lease(s.GetEnv()), err
}

func awake(s *api.EnvStatus) *reply {
	return say("env_id: %s", s.GetEnv().GetId()).line("state: %s", s.GetState().Word()).endpoint(s)
}

func wakeEnv(ctx context.Context, w *client.Workspace, _ *where) (*reply, error) {
	s, err := w.Lifecycle.Wake(ctx, client.Empty)
	return awake(s), err
}

func resetEnv(ctx context.Context, w *client.Workspace, a *resetArgs) (*reply, error) {
	s, err := w.Lifecycle.ColdReset(ctx, &api.ColdResetRequest{Reason: string(a.Reason)})
	return awake(s).line("recovery: processes, terminals and tasks have ended; the disk is as it was"), err
}

func envStats(ctx context.Context, w *client.Workspace, _ *where) (*reply, error) {
	s, err := w.Lifecycle.Stats(ctx, client.Empty)
	l := s.GetLimits()
	r := say("=== disk ===").line("%s used of %s, not counting the image", size(s.GetDiskBytes()), size(l.GetDiskBytes())).
		line("=== memory ===").line("%s used of %s, not counting the file cache", size(s.GetMemoryBytes()), size(l.GetMemoryBytes())).
		line("=== cpu ===").line("%s used since it started, on up to %g cores", s.GetCpuTime().AsDuration().Round(time.Millisecond), l.GetCpus()).
		line("=== processes ===").line("%d processes and threads of %d", s.GetTasks(), l.GetProcesses())
	for _, p := range s.GetProcesses() {
		r.line("pid=%d  memory=%s  cpu=%s  %q", p.GetPid(), size(p.GetMemoryBytes()), p.GetCpuTime().AsDuration(), p.GetName())
	}
	return r, err
}

func (b *bridge) deleteEnv(ctx context.Context, a *deleteArgs) (*reply, error) {
	if a.Environment == "" {
		return nil, fault.New(fault.Invalid, "environment is required").Fix("name the workspace to delete")
	}
	s, err := b.client.Workspace(string(a.Environment)).Envs.Delete(ctx, &api.DeleteRequest{})
	return say("env_id: %s", s.GetEnv().GetId()).line("state: deleted").
		line("recovery: for 24 hours, `meshctl env undelete %s` brings it back", s.GetEnv().GetName()), err
}

func (b *bridge) reload(ctx context.Context, _ *struct{}) (*reply, error) {
	s, err := b.client.Workspace(b.Env).Envs.Resolve(ctx, client.Empty)
	if err != nil && !fault.Is(err, fault.NoEnvSelected) {
		return nil, err
	}
	if b.pin(s.GetEnv().GetId()); s == nil {
		return say("Configuration reloaded; no environment is selected."), nil
	}
	return say("Configuration reloaded; the default environment is %s (%s).", s.GetEnv().GetId(), s.GetEnv().GetName()), nil
}
