package ctl

import (
	"fmt"
	"strconv"
	"time"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func profilesCommand() *command {
	return &command{Name: "profiles", Usage: "list the sizes of workspace", Example: "meshctl profiles", Run: online(listProfiles), Sub: []*command{{
		Name: "set", Args: "NAME", Usage: "change a profile, or add one that starts as a copy of the default",
		Example: "meshctl profiles set standard --memory 8G --idle 1h", Run: online(setProfile),
		Flags: flags{
			&cli.Float64Flag{Name: "cpus", Usage: "up to `N` cores", DefaultText: "as it is"},
			text("memory", "up to `SIZE` of memory, such as 4G"), text("disk", "up to `SIZE` of disk"),
			count("processes", "up to `N` processes and threads", "as it is"), count("max-envs", "each member may create `N`", "as it is"),
			duration("idle", "freeze a workspace after `DURATION` idle, or never with 0", "as it is"), toggle("default", "make it the default"),
		},
	}}}
}

type limitsView struct {
	Cpus                              float64
	MemoryBytes, DiskBytes, Processes int64
}

func viewLimits(l *api.Limits) limitsView {
	return limitsView{l.GetCpus(), l.GetMemoryBytes(), l.GetDiskBytes(), l.GetProcesses()}
}

type profileView struct {
	Name string
	limitsView
	Used, MaxEnvs uint32
	IdleSeconds   float64
	Default       bool
}

func viewProfile(item *api.ProfileList_Item) profileView {
	p := item.GetProfile()
	return profileView{p.GetName(), viewLimits(p.GetLimits()), item.GetUsed(), p.GetMaxEnvs(), p.GetIdle().AsDuration().Seconds(), p.GetDefault()}
}

func profileTable(items ...*api.ProfileList_Item) result {
	return app.Table(views(items, viewProfile), "no profiles", "NAME CPUS MEMORY DISK PROCESSES ENVS SLEEPS", func(p profileView) []string {
		idle := time.Duration(p.IdleSeconds * float64(time.Second))
		return []string{
			p.Name + when(p.Default, " (default)"), fmt.Sprint(p.Cpus), size(p.MemoryBytes), size(p.DiskBytes), strconv.FormatInt(p.Processes, 10),
			fmt.Sprintf("%d/%d", p.Used, p.MaxEnvs), when(idle > 0, "after "+idle.String()) + when(idle == 0, "never"),
		}
	})
}

func listProfiles(c *call) (result, error) {
	list, err := c.client.Mesh.ListProfiles(c.Ctx(), client.Empty)
	return profileTable(list.GetItems()...), err
}

func setProfile(c *call) (result, error) {
	list, err := c.client.Mesh.ListProfiles(c.Ctx(), client.Empty)
	if err != nil {
		return result{}, err
	}
	item := &api.ProfileList_Item{}
	for _, known := range list.GetItems() {
		if p := known.GetProfile(); p.GetName() == c.Arg(0) {
			item = proto.CloneOf(known)
			break
		} else if p.GetDefault() {
			item.Profile = proto.CloneOf(p)
		}
	}
	p := item.GetProfile()
	p.Name, p.Default = c.Arg(0), c.Bool("default")
	for name, field := range map[string]*int64{"memory": &p.Limits.MemoryBytes, "disk": &p.Limits.DiskBytes} {
		if !c.IsSet(name) {
			continue
		}
		if *field, err = units.RAMInBytes(c.String(name)); err != nil {
			return result{}, fault.New(fault.Usage, "%q is not a size", c.String(name)).Fix("write it as 512M or 4G")
		}
	}
	if c.IsSet("cpus") {
		p.Limits.Cpus = c.Float64("cpus")
	}
	if c.IsSet("processes") {
		p.Limits.Processes = int64(c.Uint("processes"))
	}
	if c.IsSet("max-envs") {
		p.MaxEnvs = uint32(min(c.Uint("max-envs"), 1<<30))
	}
	if c.IsSet("idle") {
		p.Idle = c.span("idle")
	}
	item.Profile, err = c.client.Mesh.SetProfile(c.Ctx(), p)
	return result{Data: viewProfile(item), Text: profileTable(item).Text}, err
}
