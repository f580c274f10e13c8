package ctl

import (
	"cmp"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func meshCommands() []*command {
	return []*command{
		{Name: "status", Usage: "show this node, the quorum, the selected workspace, and where each setting came from", Example: "meshctl status", Flags: flags{envFlag()}, Run: online(status)},
		{Name: "ping", Args: "[NODE]", Usage: "time a round trip to every host, or to one", Example: "meshctl ping rack1", Run: online(ping)},
		{Name: "node", Usage: "list, change and remove machines", Sub: []*command{
			{Name: "list", Usage: "list the mesh's nodes", Example: "meshctl node list", Run: online(listNodes)},
			{
				Name: "set", Args: "NODE", Usage: "make a host a server or private, or take that back", Example: "meshctl node set rack2 --server=false", Run: online(setNode),
				Flags: flags{toggle("server", "it is always on: it may vote, and takes anyone's workspaces"), toggle("private", "it runs only its member's personal workspaces"),
					toggle("drained", "it gets no workspace or replica unless it is named")},
			},
			{
				Name: "drain", Args: "NODE", Usage: "move every workspace off a host, and give it no new ones", Example: "meshctl node drain rack1 --yes",
				Flags: flags{toggle("yes", "go on although processes are running")},
				Run: online(func(c *call) (result, error) {
					err := c.client.Drain(c.Ctx(), c.Arg(0), c.Bool("yes"), c.Progress)
					return app.Say(struct{ Name string }{c.Arg(0)}, "%s is drained; `meshctl node set %[1]s --drained=false` lets it take workspaces again", c.Arg(0)), err
				}),
			},
			{
				Name: "remove", Args: "NODE", Usage: "cut a node off from the mesh", Example: "meshctl node remove old-laptop", Run: online(removeNode),
				Flags: flags{toggle("force", "go on although its workspaces leave the directory")},
			},
		}},
		{
			Name: "audit", Usage: "show who changed what, where and when", Example: "meshctl audit --env api --since 1h", Run: online(showAudit),
			Flags: flags{
				text("env", "only the workspace `ENV`", "e"), text("member", "only the member `NAME`"),
				duration("since", "only the last `DURATION`", "all"), count("limit", "the newest `N` records", "100"),
			},
		},
		{Name: "explain", Args: "CODE", Usage: "say what an error code means", Example: "meshctl explain LEASE_HELD", Run: explain},
		{Name: "version", Usage: "show meshctl's version", Example: "meshctl version", Run: func(*app.Call) (result, error) {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			return app.Say(struct{ Version, Platform string }{api.Version, platform}, "meshctl %s %s", api.Version, platform), nil
		}},
	}
}

type nodeView struct {
	Id, Name, Member, Role         string
	Voter, Leader, Online, Private bool
	Addresses                      []string
	Version                        string
}

func viewNode(s *api.NodeStatus) nodeView {
	n := s.GetNode()
	return nodeView{
		n.GetId(), n.GetName(), n.GetMember(), n.GetRole().Word(), s.GetVoter(), s.GetLeader(), s.GetOnline(), n.GetPrivate(),
		append([]string{}, n.GetAddrs()...), n.GetVersion(),
	}
}

func (c *call) mesh() (*api.MeshStatus, error) {
	s, err := c.client.Mesh.Status(c.Ctx(), client.Empty)
	c.warnIfStale(s.GetStale())
	return s, err
}

type statusView struct {
	MeshId, Node, Role, Member, Version string
	Tailnet, Quorum                     bool
	Leader                              string
	Voters, Nodes, Online               int
	// Tolerance is how many more voters can be lost.
	Tolerance int
	Selected  string
	Settings  []settingView
}

type settingView struct{ Name, Value, Source string }

// settings lists meshctl's own, and then the node's.
func (c *call) settings(s *api.MeshStatus) []settingView {
	dir := settingView{"state_dir", c.StateDir(), cmp.Or(c.Source("state-dir"), c.Source("context"), when(c.StateDir() != "", "the current context"), "default")}
	return append([]settingView{dir}, views(s.GetSettings(), func(s *api.Setting) settingView { return settingView{s.GetName(), s.GetValue(), s.GetSource()} })...)
}

func status(c *call) (result, error) {
	s, err := c.mesh()
	if err != nil {
		return result{}, err
	}
	self := s.GetSelf()
	v := statusView{
		MeshId: s.GetMeshId(), Node: self.GetName(), Role: self.GetRole().Word(), Member: self.GetMember(), Version: self.GetVersion(),
		Tailnet: s.GetTailnet(), Quorum: !s.GetStale(), Nodes: len(s.GetNodes()), Tolerance: int(max(s.GetTolerance(), 0)),
	}
	var missing []string
	for _, n := range views(s.GetNodes(), viewNode) {
		if n.Leader {
			v.Leader = n.Name
		}
		if n.Online {
			v.Online++
		}
		if n.Voter {
			if v.Voters++; !n.Online {
				missing = append(missing, n.Name)
			}
		}
	}
	quorum := fmt.Sprintf("led by %s; can lose %d of its %d voters", v.Leader, v.Tolerance, v.Voters)
	if !v.Quorum {
		quorum = "none: work under way goes on, and nothing new is granted"
	}
	if selected, err := c.inside().Envs.Resolve(c.Ctx(), client.Empty); err == nil {
		v.Selected = selected.GetEnv().GetName()
	}
	why := cmp.Or(c.Source("env"), when(client.Bound(".").Id != "", "meshctl init"), "meshctl env use")
	v.Settings = c.settings(s)
	var settings [][]string
	for _, setting := range v.Settings {
		if setting.Source != "default" {
			settings = append(settings, []string{setting.Name, setting.Value, "from " + setting.Source})
		}
	}
	return result{Data: v, Text: app.Columns(
		[]string{"node", fmt.Sprintf("%s, a %s of %s", v.Node, v.Role, v.Member)},
		[]string{"mesh", fmt.Sprintf("%d of %d nodes online%s", v.Online, v.Nodes, when(v.Tailnet, ", on a tailnet"))},
		[]string{"quorum", quorum + when(len(missing) > 0, "; missing "+strings.Join(missing, ", "))},
		[]string{"selected", cmp.Or(when(v.Selected == "", "no workspace"), v.Selected+", from "+why)},
	) + "\n" + app.Columns(settings...) + when(len(settings) > 0, "the other ") + "settings have their defaults\n"}, nil
}

type pingView struct {
	Node        string
	Online      bool
	RoundTripMs float64
}

func ping(c *call) (result, error) {
	reply, err := c.client.Mesh.Ping(c.Ctx(), &api.PingRequest{Node: c.Arg(0)})
	items := views(reply.GetResults(), func(r *api.PingReply_Result) pingView {
		return pingView{r.GetNode(), r.GetRoundTrip() != nil, float64(r.GetRoundTrip().AsDuration().Microseconds()) / 1000}
	})
	if err == nil && c.Arg(0) != "" && !items[0].Online {
		err = fault.New(fault.NodeOffline, "host %s does not answer", items[0].Node).Fix("check that it is on and that meshd runs there")
	}
	return app.Table(items, "no hosts", "HOST ROUND-TRIP", func(p pingView) []string {
		return []string{p.Node, when(p.Online, fmt.Sprintf("%.2f ms", p.RoundTripMs)) + when(!p.Online, "no answer")}
	}), err
}

func listNodes(c *call) (result, error) {
	s, err := c.mesh()
	return app.Table(views(s.GetNodes(), viewNode), "no nodes", "NAME MEMBER ROLE RAFT STATE", func(n nodeView) []string {
		return []string{
			n.Name, n.Member, n.Role + when(n.Private, ", private"),
			when(n.Leader, "leader") + when(n.Voter && !n.Leader, "voter"), when(n.Online, "online") + when(!n.Online, "offline"),
		}
	}), err
}

func setNode(c *call) (result, error) {
	set := &api.SetNode{Node: c.Arg(0), Server: app.Optional(c.Call, "server", c.Bool), Private: app.Optional(c.Call, "private", c.Bool), Drained: app.Optional(c.Call, "drained", c.Bool)}
	if cmp.Or(set.Server, set.Private, set.Drained) == nil {
		return result{}, fault.New(fault.Usage, "there is nothing to change").Fix("give --server, --private or --drained, with =false to take one back")
	}
	n, err := c.client.Mesh.ChangeNode(c.Ctx(), set)
	data := struct {
		Name, Role string
		Private    bool
	}{n.GetName(), n.GetRole().Word(), n.GetPrivate()}
	return app.Say(data, "%s is a %s%s", n.GetName(), when(n.GetDrained(), "drained ")+when(n.GetPrivate(), "private "), n.GetRole().Word()), err
}

func removeNode(c *call) (result, error) {
	_, err := c.client.Mesh.RemoveNode(c.Ctx(), &api.Removal{Name: c.Arg(0), Force: c.Bool("force")})
	return app.Say(none{}, "removed node %s", c.Arg(0)), err
}

type auditView struct {
	Time                                                     time.Time
	Member, From, Host, Action, Env, EnvId, Subject, Failure string
}

func showAudit(c *call) (result, error) {
	q := &api.AuditRequest{Env: c.String("env"), Member: c.String("member"), Limit: 100}
	if c.IsSet("limit") {
		q.Limit = uint32(min(c.Uint("limit"), 1<<30))
	}
	if c.IsSet("since") {
		q.Since = timestamppb.New(time.Now().Add(-c.Duration("since")))
	}
	list, err := c.client.Mesh.Audit(c.Ctx(), q)
	if missing := list.GetMissing(); len(missing) > 0 {
		c.Warn("the calls that %s served are missing, for want of an answer", strings.Join(missing, ", "))
	}
	items := views(list.GetItems(), func(r *api.AuditRecord) auditView {
		return auditView{r.GetTime().AsTime(), r.GetMember(), r.GetFrom(), r.GetHost(), r.GetAction(), r.GetEnvName(), r.GetEnvId(), r.GetSubject(), r.GetFailure()}
	})
	return app.Table(items, "no records", "TIME MEMBER FROM HOST ACTION ENV SUBJECT FAILURE", func(r auditView) []string {
		return []string{r.Time.Local().Format(time.DateTime), r.Member, r.From, r.Host, r.Action, r.Env, r.Subject, r.Failure}
	}), err
}

func errorCodes() []string {
	return views(slices.Sorted(maps.Keys(fault.Meanings)), func(code fault.Code) string { return string(code) })
}

func explain(c *app.Call) (result, error) {
	code := fault.Code(strings.ToUpper(c.Arg(0)))
	meaning, ok := fault.Meanings[code]
	if !ok {
		return result{}, fault.Unknown(fault.NotFound, "error code", c.Arg(0), views(errorCodes(), strings.ToLower), "take it from Failure.Code in -o json")
	}
	return app.Say(meaning, "%s (%s, retryable: %s): %s", code, meaning.Kind, strconv.FormatBool(meaning.Retryable), meaning.Text), nil
}
