package ctl

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

func peopleCommands() []*command {
	return []*command{
		{
			Name: "invite", Usage: "print a token that lets one machine join", Example: "meshctl invite --member bob --team core", Run: online(createInvite),
			Flags: flags{
				text("member", "it is for the member `NAME`, new or not, instead of another machine of yours"),
				text("login", "only the tailnet login `EMAIL` can use it, and then needs no token"),
				toggle("host", "the machine may run workspaces and carry the log"), toggle("admin", "the member becomes an admin"),
				text("team", "the member joins `TEAM`"), duration("ttl", "it expires after `DURATION`", "24h"),
			},
		},
		{Name: "member", Usage: "list and remove people", Sub: []*command{
			{Name: "list", Usage: "list the mesh's members", Example: "meshctl member list", Run: online(listMembers)},
			{
				Name: "author", Args: "NAME EMAIL", Usage: "say whom git names in your commits in workspaces; at first that is whom it names here", Example: "meshctl member author 'Bob Example' bob@example.com",
				Run: online(func(c *call) (result, error) {
					a, err := c.client.Mesh.SetAuthor(c.Ctx(), &api.Author{Name: c.Arg(0), Email: c.Arg(1)})
					return app.Say(struct{ Name, Email string }{a.GetName(), a.GetEmail()}, "you commit as %s <%s>", a.GetName(), a.GetEmail()), err
				}),
			},
			{
				Name: "remove", Args: "NAME", Usage: "cut a member and all their nodes off", Example: "meshctl member remove bob", Run: online(removeMember),
				Flags: flags{toggle("force", "go on although their workspaces are deleted, and those on their hosts lost")},
			},
		}},
		{Name: "team", Usage: "share workspaces", Sub: []*command{
			{Name: "create", Args: "TEAM", Usage: "create a team with you in it", Example: "meshctl team create core", Run: online(createTeam)},
			{Name: "list", Usage: "list the teams", Example: "meshctl team list", Run: online(listTeams)},
			{
				Name: "invite", Args: "TEAM MEMBER", Usage: "ask a member of the mesh into a team", Example: "meshctl team invite core bob",
				Run: changeTeam(api.TeamChange_ACTION_INVITE, "invited %[2]s, who joins with `meshctl team accept %[1]s`"),
			},
			{
				Name: "accept", Args: "TEAM", Usage: "join a team that has invited you", Example: "meshctl team accept core",
				Run: changeTeam(api.TeamChange_ACTION_ACCEPT, "you are in team %s%s"),
			},
			{Name: "members", Args: "TEAM", Usage: "list who is in a team, and who is invited", Example: "meshctl team members core", Run: online(teamMembers)},
			{Name: "envs", Args: "TEAM", Usage: "list a team's workspaces", Example: "meshctl team envs core", Run: online(teamEnvs)},
			{
				Name: "template", Args: "TEAM [ENV] [CHECKPOINT]", Usage: "start the team's new workspaces from a checkpoint or an image; with neither, from base",
				Example: "meshctl team template core golden v1\nmeshctl team template core --image python:3.13", Flags: flags{text("image", "from `IMAGE`")}, Run: online(setTemplate),
			},
			{
				Name: "remove", Args: "TEAM [MEMBER]", Usage: "take a member out of a team, or remove a team with no workspaces",
				Example: "meshctl team remove core bob", Run: changeTeam(api.TeamChange_ACTION_REMOVE, "removed %s %s"),
			},
		}},
	}
}

func createInvite(c *call) (result, error) {
	reply, err := c.client.Mesh.CreateInvite(c.Ctx(), &api.InviteRequest{
		Member: c.String("member"), Login: c.String("login"), Admin: c.Bool("admin"), Host: c.Bool("host"), Team: c.String("team"), Ttl: c.span("ttl"),
	})
	if err != nil {
		return result{}, err
	}
	data := struct {
		Token, Member string
		ExpiresAt     time.Time
	}{reply.GetToken(), reply.GetMember(), reply.GetExpiresAt().AsTime()}
	if c.Format() == app.Text {
		c.Progress(fmt.Sprintf("For one machine of %s, until %s. There, run: %smeshd join -d TOKEN",
			data.Member, data.ExpiresAt.Local().Format(time.DateTime), when(c.Bool("host"), "sudo ")))
	}
	return app.Say(data, "%s", data.Token), nil
}

type memberView struct {
	Name, Login  string
	Admin        bool
	Nodes, Teams []string
}

func listMembers(c *call) (result, error) {
	s, err := c.mesh()
	items := views(s.GetMembers(), func(m *api.Member) memberView {
		v := memberView{m.GetName(), m.GetLogin(), m.GetAdmin(), []string{}, []string{}}
		for _, n := range s.GetNodes() {
			if n.GetNode().GetMember() == v.Name {
				v.Nodes = append(v.Nodes, n.GetNode().GetName())
			}
		}
		for _, t := range s.GetTeams() {
			if slices.Contains(t.GetMembers(), v.Name) {
				v.Teams = append(v.Teams, t.GetName())
			}
		}
		return v
	})
	return app.Table(items, "no members", "NAME ROLE NODES TEAMS LOGIN", func(m memberView) []string {
		return []string{m.Name, when(m.Admin, "admin") + when(!m.Admin, "member"), strings.Join(m.Nodes, ","), strings.Join(m.Teams, ","), m.Login}
	}), err
}

func removeMember(c *call) (result, error) {
	_, err := c.client.Mesh.RemoveMember(c.Ctx(), &api.Removal{Name: c.Arg(0), Force: c.Bool("force")})
	return app.Say(none{}, "removed member %s", c.Arg(0)), err
}

type teamView struct {
	Name             string
	Members, Invited []string
}

func viewTeam(t *api.Team) teamView {
	return teamView{t.GetName(), append([]string{}, t.GetMembers()...), append([]string{}, t.GetInvited()...)}
}

func createTeam(c *call) (result, error) {
	t, err := c.client.Mesh.CreateTeam(c.Ctx(), &api.Team{Name: c.Arg(0)})
	return app.Say(viewTeam(t), "created team %s", t.GetName()), err
}

func listTeams(c *call) (result, error) {
	s, err := c.mesh()
	return app.Table(views(s.GetTeams(), viewTeam), "no teams; `meshctl team create` makes one", "NAME MEMBERS INVITED", func(t teamView) []string {
		return []string{t.Name, strings.Join(t.Members, ","), strings.Join(t.Invited, ",")}
	}), err
}

func changeTeam(action api.TeamChange_Action, done string) func(*app.Call) (result, error) {
	return online(func(c *call) (result, error) {
		t, err := c.client.Mesh.ChangeTeam(c.Ctx(), &api.TeamChange{Team: c.Arg(0), Action: action, Member: c.Arg(1)})
		if action == api.TeamChange_ACTION_REMOVE {
			return app.Say(viewTeam(t), done, c.Arg(1)+when(c.Arg(1) != "", " from ")+"team", c.Arg(0)), err
		}
		return app.Say(viewTeam(t), done, c.Arg(0), c.Arg(1)), err
	})
}

// team finds the one that the first argument names, and returns the caller's name with it.
func (c *call) team() (team teamView, self string, err error) {
	s, err := c.mesh()
	if err != nil {
		return team, "", err
	}
	teams := views(s.GetTeams(), viewTeam)
	if i := slices.IndexFunc(teams, func(t teamView) bool { return t.Name == c.Arg(0) }); i >= 0 {
		return teams[i], s.GetSelf().GetMember(), nil
	}
	return team, "", fault.Unknown(fault.NotFound, "team", c.Arg(0), views(s.GetTeams(), (*api.Team).GetName), "see `meshctl team list`")
}

func teamMembers(c *call) (result, error) {
	type entry struct{ Name, State string }
	t, _, err := c.team()
	items := slices.Concat(
		views(t.Members, func(name string) entry { return entry{name, "member"} }),
		views(t.Invited, func(name string) entry { return entry{name, "invited"} }))
	return app.Table(items, "nobody", "NAME STATE", func(e entry) []string { return []string{e.Name, e.State} }), err
}

func teamEnvs(c *call) (result, error) {
	t, self, err := c.team()
	if err != nil {
		return result{}, err
	}
	if !slices.Contains(t.Members, self) {
		return result{}, fault.New(fault.NotAllowed, "you are not in team %s", t.Name).Fix("ask one of its members for `meshctl team invite`")
	}
	list, err := c.client.List(c.Ctx(), false)
	return envTable(slices.DeleteFunc(list.GetItems(), func(s *api.EnvStatus) bool { return s.GetEnv().GetOwner() != t.Name }), "no workspaces"), err
}

func setTemplate(c *call) (result, error) {
	template := &api.Template{Image: c.String("image"), Env: c.Arg(1), Checkpoint: c.Arg(2)}
	_, err := c.client.Mesh.SetTemplate(c.Ctx(), &api.Team{Name: c.Arg(0), Template: template})
	from := cmp.Or(when(c.Arg(1) != "", c.Arg(2)+" of "+c.Arg(1)), template.GetImage(), api.BaseImage)
	return app.Say(struct{ Team, From string }{c.Arg(0), from}, "%s's new workspaces start from %s", c.Arg(0), from), err
}
