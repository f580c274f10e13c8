package ctl

import (
	"errors"
	"os"
	"slices"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

func contextCommand() *command {
	with := func(run func(*app.Call, statedir.Contexts) (result, error)) func(*app.Call) (result, error) {
		return func(c *app.Call) (result, error) {
			contexts, err := statedir.OpenContexts()
			if err != nil {
				return result{}, err
			}
			if names := contexts.Names(); c.Arg(0) != "" && !slices.Contains(names, c.Arg(0)) {
				return result{}, fault.Unknown(fault.NotFound, "context", c.Arg(0), names, "make one with `meshd join --context NAME INVITE`")
			}
			return run(c, contexts)
		}
	}
	return &command{Name: "context", Usage: "switch between the meshes that this machine is in", Sub: []*command{
		{Name: "list", Usage: "list the contexts", Example: "meshctl context list", Run: with(listContexts)},
		{Name: "use", Args: "CONTEXT", Usage: "send later commands to another mesh", Example: "meshd join -d --context work INVITE\nmeshctl context use work", Run: with(useContext)},
		{Name: "remove", Args: "CONTEXT", Usage: "delete a context whose node has left its mesh", Example: "meshd leave --context work\nmeshctl context remove work", Run: with(removeContext)},
	}}
}

type contextView struct {
	Name            string
	StateDir        statedir.Dir
	Current, Member bool
}

func viewContext(contexts statedir.Contexts, name string) contextView {
	path, _ := contexts.Path(name)
	dir, _ := statedir.ForNode(path)
	return contextView{name, dir, name == contexts.Current(), dir.IsMember()}
}

func listContexts(_ *app.Call, contexts statedir.Contexts) (result, error) {
	items := views(contexts.Names(), func(name string) contextView { return viewContext(contexts, name) })
	return app.Table(items, "", "NAME JOINED STATE-DIR", func(v contextView) []string {
		return []string{v.Name + when(v.Current, " *"), when(v.Member, "yes"), string(v.StateDir)}
	}), nil
}

func useContext(c *app.Call, contexts statedir.Contexts) (result, error) {
	for _, name := range []string{"state-dir", "context"} {
		if source := c.Source(name); source != "" {
			c.Warn("%s still comes first", source)
		}
	}
	err := userfile.Write(contexts.CurrentFile(), []byte(c.Arg(0)+"\n"))
	return app.Say(viewContext(contexts, c.Arg(0)), "using %s; agents that are running keep their mesh", c.Arg(0)), err
}

func removeContext(c *app.Call, contexts statedir.Contexts) (result, error) {
	v := viewContext(contexts, c.Arg(0))
	var err error
	switch {
	case v.Name == statedir.DefaultContext:
		return result{}, fault.New(fault.Usage, "the default context cannot be removed").Fix("`meshd leave` takes its node out of its mesh")
	case v.Member:
		return result{}, fault.New(fault.Conflict, "the node of %s is still in its mesh", v.Name).Fix("run `meshd leave --context %s` first", v.Name)
	case v.StateDir.Has(statedir.HostDir):
		return result{}, fault.New(fault.Conflict, "%s may hold workspaces' disks", v.StateDir).Fix("delete it by hand if they can go")
	case v.Current:
		err = os.Remove(contexts.CurrentFile())
	}
	return app.Say(v, "removed %s", v.Name), errors.Join(err, os.RemoveAll(string(v.StateDir)))
}
