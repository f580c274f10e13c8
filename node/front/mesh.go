// Package front is the services that a node gives its own clients: they read
// the local copy of the directory, propose commands, and ask hosts.
package front

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
	"github.com/meshd-project/meshd/mesh/tailnet"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/holds"
)

const (
	// askTime is how long a host has to answer a question that is put to many.
	askTime          = 2 * time.Second
	defaultInviteTTL = 24 * time.Hour
	// invitedHosts is how many hosts an invite names.
	invitedHosts = 3
)

// Self is what the services need to know of their node.
type Self struct {
	Config   config.Config
	Settings []*api.Setting
	// Tailnet is nil on plain TCP.
	Tailnet *tailnet.Network
	// Shutdown begins to stop the node.
	Shutdown func()
}

// Register registers the services.
func Register(services grpc.ServiceRegistrar, keeper *holds.Keeper, self Self) {
	d := keeper.Directory
	api.RegisterMeshServer(services, &mesh{dir: d, self: self})
	api.RegisterEnvsServer(services, &envs{dir: d})
	api.RegisterRunsServer(services, runs{dir: d})
	api.RegisterPoliciesServer(services, &policies{dir: d})
	api.RegisterLeasesServer(services, &leases{dir: d, keeper: keeper})
}

// askEach calls ask for every host at once, each with its index.
func askEach(ctx context.Context, limit time.Duration, hosts []*api.Node, ask func(context.Context, int, *api.Node)) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var all sync.WaitGroup
	for i, host := range hosts {
		all.Go(func() { ask(ctx, i, host) })
	}
	all.Wait()
}

type mesh struct {
	api.UnimplementedMeshServer
	dir  *directory.Directory
	self Self
}

func (m *mesh) Status(ctx context.Context, _ *emptypb.Empty) (*api.MeshStatus, error) {
	d := m.dir
	fresh := d.Sync(ctx)
	roster, quorum := d.Roster(), d.Quorum()
	online := d.Links.Online
	if fresh {
		// Devices connect only to hosts, so it takes a host to know who is there.
		asking, cancel := context.WithTimeout(ctx, askTime)
		defer cancel()
		report, _ := d.Links.Report(asking, quorum.GetLeader())
		quorum = cmp.Or(report.GetQuorum(), quorum)
		online = func(id string) bool { return d.Links.Online(id) || slices.Contains(report.GetConnected(), id) }
	}
	status := &api.MeshStatus{
		MeshId: roster.GetMeshId(), Self: d.Self(), Members: roster.GetMembers(), Teams: roster.GetTeams(),
		Tailnet: m.self.Config.Tailnet, Stale: !fresh, Tolerance: int32(directory.Tolerance(quorum, online)),
		Settings: m.self.Settings, Version: api.Version,
	}
	if m.self.Tailnet != nil {
		if expiry := m.self.Tailnet.KeyExpiry(ctx); expiry != nil {
			status.KeyExpiry = timestamppb.New(*expiry)
		}
	}
	for _, node := range roster.GetNodes() {
		id := node.GetId()
		status.Nodes = append(status.Nodes, &api.NodeStatus{
			Node: node, Online: online(id), Voter: slices.Contains(quorum.GetVoters(), id), Leader: fresh && id == quorum.GetLeader(),
		})
	}
	return status, nil
}

func (m *mesh) Ping(ctx context.Context, r *api.PingRequest) (*api.PingReply, error) {
	hosts := m.dir.Roster().Hosts()
	if r.GetNode() != "" {
		node, err := directory.Confirm(ctx, m.dir, func() (*api.Node, error) { return m.dir.Roster().NodeNamed(r.GetNode()) })
		if err != nil {
			return nil, err
		}
		if hosts = []*api.Node{node}; !node.IsHost() {
			return nil, fault.New(fault.Invalid, "%s is a device, which takes no calls", node.GetName()).Fix("`meshctl node list` shows whether it is online")
		}
	}
	reply := &api.PingReply{Results: make([]*api.PingReply_Result, len(hosts))}
	askEach(ctx, askTime, hosts, func(ctx context.Context, i int, host *api.Node) {
		reply.Results[i] = &api.PingReply_Result{Node: host.GetName()}
		began := time.Now()
		if report, err := m.dir.Links.Report(ctx, host.GetId()); err == nil {
			took, result := time.Since(began), reply.GetResults()[i]
			result.RoundTrip, result.Connected = durationpb.New(took), report.GetConnected()
			result.ClockAhead = durationpb.New(report.GetNow().AsTime().Sub(began.Add(took / 2)))
		}
	})
	return reply, nil
}

// CreateInvite keeps the secret on this node: only its hash goes to the log.
func (m *mesh) CreateInvite(ctx context.Context, r *api.InviteRequest) (*api.InviteReply, error) {
	ttl := cmp.Or(r.GetTtl().AsDuration(), defaultInviteTTL)
	if ttl < 0 || ttl > state.MaxInviteTTL {
		return nil, fault.New(fault.Invalid, "an invite cannot last %s", ttl).Fix("give --ttl up to 720h")
	}
	if r.GetLogin() != "" && !m.self.Config.Tailnet {
		return nil, fault.New(fault.Invalid, "this mesh is not on a tailnet, so it cannot check a login").Fix("leave out --login")
	}
	token := &api.InviteToken{Secret: invite.NewSecret(), Tailnet: m.self.Config.Tailnet, LoginServer: m.self.Config.LoginServer, Host: r.GetHost()}
	entry := &api.Invite{
		Hash: invite.Hash(token.GetSecret()), Member: cmp.Or(r.GetMember(), m.dir.Self().GetMember()), Login: r.GetLogin(),
		Admin: r.GetAdmin(), Host: r.GetHost(), Team: r.GetTeam(), ExpiresAt: timestamppb.New(time.Now().Add(ttl)),
	}
	if _, err := m.dir.Propose(ctx, &api.Command{Op: &api.Command_AddInvite{AddInvite: entry}}); err != nil {
		return nil, err
	}
	hosts := m.dir.Roster().Hosts()
	rank := func(n *api.Node) int {
		if !m.dir.Links.Online(n.GetId()) {
			return 0
		}
		return int(n.GetRole())
	}
	slices.SortStableFunc(hosts, func(a, b *api.Node) int { return rank(b) - rank(a) })
	for _, host := range hosts[:min(len(hosts), invitedHosts)] {
		token.Hosts = append(token.Hosts, &api.Node{Id: host.GetId(), Name: host.GetName(), Addrs: host.GetAddrs()})
	}
	text, err := invite.Format(token)
	return &api.InviteReply{Token: text, Member: entry.GetMember(), ExpiresAt: entry.GetExpiresAt()}, err
}

// change commits a command, and returns the roster as it is afterwards.
func (m *mesh) change(ctx context.Context, cmd *api.Command) (state.Roster, error) {
	_, err := m.dir.Propose(ctx, cmd)
	m.dir.Fresh(ctx)
	return m.dir.Roster(), err
}

func (m *mesh) CreateTeam(ctx context.Context, t *api.Team) (*api.Team, error) {
	_, err := m.dir.Propose(ctx, &api.Command{Op: &api.Command_CreateTeam{CreateTeam: t}})
	return &api.Team{Name: t.GetName(), Members: []string{m.dir.Self().GetMember()}}, err
}

func (m *mesh) ChangeTeam(ctx context.Context, c *api.TeamChange) (*api.Team, error) {
	roster, err := m.change(ctx, &api.Command{Op: &api.Command_ChangeTeam{ChangeTeam: c}})
	team, _ := roster.Team(c.GetTeam())
	return cmp.Or(team, &api.Team{Name: c.GetTeam()}), err
}

func (m *mesh) ChangeNode(ctx context.Context, set *api.SetNode) (*api.Node, error) {
	roster, err := m.change(ctx, &api.Command{Op: &api.Command_SetNode{SetNode: set}})
	if err != nil {
		return nil, err
	}
	return roster.NodeNamed(set.GetNode())
}

func (m *mesh) RemoveNode(ctx context.Context, r *api.Removal) (*emptypb.Empty, error) {
	_, err := m.dir.Propose(ctx, &api.Command{Op: &api.Command_RemoveNode{RemoveNode: r}})
	if self := m.dir.Links.Self; (err == nil || fault.Is(err, fault.NotMember)) && r.GetName() == self {
		// Leaving. A voter that stopped before it has handed over could take the quorum with it.
		return &emptypb.Empty{}, m.dir.HandOver(ctx)
	}
	return &emptypb.Empty{}, err
}

func (m *mesh) RemoveMember(ctx context.Context, r *api.Removal) (*emptypb.Empty, error) {
	_, err := m.dir.Propose(ctx, &api.Command{Op: &api.Command_RemoveMember{RemoveMember: r}})
	return &emptypb.Empty{}, err
}

func (m *mesh) ListProfiles(ctx context.Context, _ *emptypb.Empty) (*api.ProfileList, error) {
	m.dir.Sync(ctx)
	list := &api.ProfileList{}
	for _, p := range m.dir.Roster().GetProfiles() {
		list.Items = append(list.Items, &api.ProfileList_Item{Profile: p, Used: uint32(m.dir.Used(m.dir.Self().GetMember(), p.GetName()))})
	}
	return list, nil
}

func (m *mesh) SetProfile(ctx context.Context, p *api.Profile) (*api.Profile, error) {
	roster, err := m.change(ctx, &api.Command{Op: &api.Command_SetProfile{SetProfile: p}})
	if err != nil {
		return nil, err
	}
	return roster.Profile(p.GetName())
}

func (m *mesh) Shutdown(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	m.self.Shutdown()
	return &emptypb.Empty{}, nil
}

func (m *mesh) SetAuthor(ctx context.Context, a *api.Author) (*api.Author, error) {
	_, err := m.change(ctx, &api.Command{Op: &api.Command_SetAuthor{SetAuthor: a}})
	return a, err
}

func (m *mesh) SetTemplate(ctx context.Context, team *api.Team) (*api.Team, error) {
	if template := team.GetTemplate(); template.GetEnv() != "" {
		env, err := m.dir.Find(ctx, template.GetEnv())
		if err != nil {
			return nil, err
		}
		list, err := api.NewHistoryClient(m.dir.Links.To(env.GetNode())).List(api.HeaderEnv.Set(m.dir.Stamp(ctx), env.GetId()), &emptypb.Empty{})
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(list.GetItems(), func(c *api.Checkpoint) bool {
			return c.GetName() == template.GetCheckpoint() && c.GetKind() == api.Checkpoint_KIND_NAMED
		}) {
			return nil, fault.New(fault.NotFound, "%s has no named checkpoint %.64q", env.GetName(), template.GetCheckpoint()).Fix("make one with `meshctl env checkpoint`")
		}
		template.Env = env.GetId()
	}
	_, err := m.change(ctx, &api.Command{Op: &api.Command_SetTemplate{SetTemplate: team}})
	return team, err
}
