package ctl

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func secretCommand() *command {
	// MESHCTL_ENV does not count here: it would quietly narrow a secret that was meant for all.
	scope := func() flags {
		return flags{
			text("env", "it is for the workspace `ENV` only, instead of all your personal ones", "e"), text("team", "it is for the workspaces of `TEAM`, and serves all its members"),
			toggle("mine", "with --team, it serves only while you hold the lease"),
			toggle("everywhere", "it is for your personal workspaces, and your teams' while you hold the lease"),
		}
	}
	return &command{Name: "secret", Usage: "let workspaces use a token without seeing it", Sub: []*command{
		{
			Name: "set", Args: "NAME", Usage: "store a value from stdin or a prompt; $NAME in a workspace stands for it in requests to its hosts",
			Example: "gh auth token | meshctl secret set GH_TOKEN --host github.com --host api.github.com", Run: online(setSecret),
			Flags: append(scope(), &cli.StringSliceFlag{Name: "host", Usage: "send it to `NAME` or *.NAME over HTTPS; may be repeated"}),
		},
		{Name: "list", Usage: "list your secrets, and your teams'", Example: "meshctl secret list", Run: online(listSecrets)},
		{
			Name: "remove", Args: "NAME", Usage: "remove a secret", Example: "meshctl secret remove GH_TOKEN", Flags: scope(),
			Run: online(func(c *call) (result, error) {
				_, err := c.client.Secrets.Remove(c.Ctx(), c.secret())
				return app.Say(struct{ Name string }{c.Arg(0)}, "removed %s", c.Arg(0)), err
			}),
		},
	}}
}

func (c *call) secret() *api.Secret {
	return &api.Secret{Name: c.Arg(0), Env: c.String("env"), Team: c.String("team"), Shared: c.String("team") != "" && !c.Bool("mine"), Everywhere: c.Bool("everywhere"), Hosts: words(c.StringSlice("host"))}
}

type secretView struct {
	Name, Member, Env, Team, Placeholder string
	Hosts, Waiting                       []string
	Shared, Everywhere                   bool
}

func viewSecret(status *api.SecretStatus) secretView {
	s := status.GetSecret()
	return secretView{s.GetName(), s.GetMember(), status.GetEnvName(), s.GetTeam(), s.Placeholder(), s.GetHosts(), append([]string{}, status.GetWaiting()...), s.GetShared(), s.GetEverywhere()}
}

func (v secretView) scope() string {
	switch {
	case v.Everywhere:
		return "all the workspaces that " + v.Member + " uses"
	case v.Env != "":
		return "workspace " + v.Env
	case v.Team != "":
		return "the workspaces of " + v.Team + when(!v.Shared, ", under "+v.Member+"'s lease")
	}
	return v.Member + "'s personal workspaces"
}

// readSecret takes one line, without what editors and shells put around it.
func (c *call) readSecret(name string) (value []byte, err error) {
	if stdin := int(os.Stdin.Fd()); term.IsTerminal(stdin) {
		fmt.Fprintf(c.Stderr, "Enter %s (not shown): ", app.Clean(name))
		defer fmt.Fprintln(c.Stderr)
		value, err = term.ReadPassword(stdin)
	} else {
		value, err = io.ReadAll(io.LimitReader(app.TextOf(os.Stdin), 2*api.MaxSecret))
	}
	return bytes.TrimSpace(value), err
}

func setSecret(c *call) (result, error) {
	secret := c.secret()
	if len(secret.GetHosts()) == 0 {
		return result{}, fault.New(fault.Usage, "a secret needs the hosts that it may be sent to").Fix("add --host api.example.com")
	}
	value, err := c.readSecret("the value of " + secret.GetName())
	if err != nil {
		return result{}, err
	}
	status, err := c.client.Secrets.Set(c.Ctx(), &api.SecretRequest{Secret: secret, Value: value})
	c.client.Introduce(c.Ctx())
	v := viewSecret(status)
	return app.Say(v, "$%s in %s stands for it, in requests to %s", v.Name, v.scope(), strings.Join(v.Hosts, ", ")), err
}

func listSecrets(c *call) (result, error) {
	list, err := c.client.Secrets.List(c.Ctx(), client.Empty)
	items := views(list.GetItems(), viewSecret)
	for _, v := range items {
		if len(v.Waiting) > 0 {
			c.Warn("%s reaches %s when one of %s's machines is online", v.Name, strings.Join(v.Waiting, ", "), v.Member)
		}
	}
	return app.Table(items, "no secrets", "NAME HOSTS SET-BY FOR", func(v secretView) []string {
		return []string{v.Name, strings.Join(v.Hosts, ","), v.Member, v.scope()}
	}), err
}
