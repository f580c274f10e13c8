package ctl

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func egressCommand() *command {
	return &command{Name: "egress", Usage: "say where workspaces may connect", Sub: []*command{
		{
			Name: "show", Usage: "show a workspace's policy, and what its host has opened", Example: "meshctl egress show", Flags: flags{envFlag()},
			Run: online(func(c *call) (result, error) {
				s, err := c.inside().Policies.Show(c.Ctx(), client.Empty)
				return showEgress(s), err
			}),
		},
		{
			Name: "set", Args: "POLICY...", Usage: "let a workspace reach the internet (open), nothing (none), or only some domains",
			Example: "meshctl egress set none\nmeshctl egress set github.com '*.githubusercontent.com'", Flags: flags{envFlag()}, Run: online(setEgress),
		},
		{
			Name: "allow", Args: "DESTINATION...", Usage: "let the workspaces on your host reach a private name, address or range",
			Example: "meshctl egress allow registry.example.ts.net:443 10.0.8.0/24", Run: online(allowEgress),
			Flags: flags{text("node", "on your host `NODE`"), toggle("remove", "take it back")},
		},
		{Name: "log", Usage: "list what a workspace was refused", Example: "meshctl egress log", Flags: flags{envFlag()}, Run: online(listRefusals)},
	}}
}

// words splits lists that were typed with commas.
func words(given []string) []string {
	return strings.Fields(strings.ReplaceAll(strings.Join(given, " "), ",", " "))
}

func showEgress(s *api.EgressStatus) result {
	egress := s.GetEnv().GetEgress()
	v := struct {
		Env, Node, Mode string
		Domains, Opened []string
	}{s.GetEnv().GetName(), s.GetHost().GetName(), egress.GetMode().Word(), append([]string{}, egress.GetDomains()...), append([]string{}, s.GetHost().GetOpened()...)}
	reach := map[api.Egress_Mode]string{api.Egress_MODE_OPEN: "the public internet", api.Egress_MODE_NONE: "nothing", api.Egress_MODE_LIST: "only " + strings.Join(v.Domains, ", ")}
	r := app.Say(v, "%s may reach %s", v.Env, reach[egress.GetMode()])
	r.Text += when(len(v.Opened) > 0 && egress.GetMode() != api.Egress_MODE_NONE, app.Say(v, "private destinations open on %s: %s", v.Node, strings.Join(v.Opened, ", ")).Text)
	return r
}

func setEgress(c *call) (result, error) {
	egress := &api.Egress{Mode: api.Egress_MODE_LIST, Domains: words(c.Args().Slice())}
	if mode, ok := map[string]api.Egress_Mode{"open": api.Egress_MODE_OPEN, "none": api.Egress_MODE_NONE}[c.Arg(0)]; ok && c.NArg() == 1 {
		egress = &api.Egress{Mode: mode}
	}
	if i := slices.IndexFunc(egress.GetDomains(), func(domain string) bool { return !strings.Contains(domain, ".") }); i >= 0 && c.NArg() == 1 {
		return result{}, fault.Unknown(fault.Usage, "policy", egress.GetDomains()[i], []string{"open", "none"}, "give open, none, or domains")
	}
	s, err := c.inside().Policies.Set(c.Ctx(), egress)
	if s.GetPending() {
		c.Warn("%s did not answer, and follows the new policy once it hears of it", s.GetHost().GetName())
	}
	return showEgress(s), err
}

func allowEgress(c *call) (result, error) {
	host, err := c.client.Workspace("").Policies.Open(c.Ctx(), &api.Opening{Node: c.String("node"), Destinations: words(c.Args().Slice()), Remove: c.Bool("remove")})
	v := struct {
		Node   string
		Opened []string
	}{host.GetName(), append([]string{}, host.GetOpened()...)}
	return app.Say(v, "private destinations open on %s: %s", v.Node, strings.Join(v.Opened, ", ")+when(len(v.Opened) == 0, "none")), err
}

func listRefusals(c *call) (result, error) {
	type refusal struct {
		Destination, Reason string
		Count               uint64
		Last                *time.Time
	}
	list, err := c.inside().Gateway.Refusals(c.Ctx(), client.Empty)
	items := views(list.GetItems(), func(r *api.Refusal) refusal {
		return refusal{r.GetDestination(), r.GetReason(), r.GetCount(), moment(r.GetLast())}
	})
	return app.Table(items, "nothing was refused", "LAST COUNT DESTINATION REASON", func(r refusal) []string {
		return []string{ago(r.Last), fmt.Sprint(r.Count), r.Destination, r.Reason}
	}), err
}
