//go:build linux

package journeys

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/identity"
	"github.com/meshd-project/meshd/mesh/p2p"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// An expectation has a letter for the owner (an admin, who holds the lease), a
// teammate, another member, a removed member and a stranger: y if the call gets
// past every check of who is calling, and n if it does not.
const (
	nobody  = "nnnnn"
	owner   = "ynnnn"
	team    = "yynnn"
	members = "yyynn"
)

// access says who may make a call through their own node, and who by speaking to the host directly.
type access struct {
	local, direct string
	request       proto.Message
}

func accessTable() map[string]access {
	return map[string]access{
		"Mesh/Status":       {members, nobody, nil},
		"Mesh/Ping":         {members, nobody, nil},
		"Mesh/Share":        {members, nobody, nil},
		"Mesh/Audit":        {members, nobody, &api.AuditRequest{Limit: 1}},
		"Mesh/ListProfiles": {members, nobody, nil},
		"Mesh/CreateTeam":   {members, nobody, &api.Team{Name: "core"}},
		"Mesh/CreateInvite": {owner, nobody, &api.InviteRequest{Host: true}},
		"Mesh/ChangeTeam":   {team, nobody, &api.TeamChange{Team: "core", Action: api.TeamChange_ACTION_INVITE, Member: "bob"}},
		"Mesh/ChangeNode":   {owner, nobody, &api.SetNode{Node: "rack", Private: new(false)}},
		"Mesh/RemoveNode":   {owner, nobody, &api.Removal{Name: "rack"}},
		"Mesh/RemoveMember": {owner, nobody, &api.Removal{Name: "alice"}},
		"Mesh/SetProfile":   {owner, nobody, &api.Profile{Name: "odd"}},
		// Whoever has a node may stop it, which ends this test; see below.
		"Mesh/Shutdown": {"", nobody, nil},

		"Envs/Create":   {team, nobody, &api.CreateRequest{Name: "shared", Team: "core"}},
		"Envs/List":     {members, nobody, nil},
		"Envs/Resolve":  {team, nobody, nil},
		"Envs/Get":      {team, nobody, nil},
		"Envs/Select":   {team, nobody, nil},
		"Envs/Edit":     {owner, nobody, nil},
		"Envs/Delete":   {owner, nobody, nil},
		"Envs/Undelete": {team, nobody, nil},

		"Leases/Acquire":    {owner, nobody, nil},
		"Leases/Heartbeat":  {owner, nobody, nil},
		"Leases/Release":    {owner, nobody, nil},
		"Leases/EndHold":    {team, nobody, nil},
		"Leases/EndSession": {members, nobody, nil},

		"Lifecycle/Wake":      {team, team, nil},
		"Lifecycle/Stats":     {team, team, nil},
		"Lifecycle/Sleep":     {owner, owner, nil},
		"Lifecycle/Stop":      {owner, owner, nil},
		"Lifecycle/ColdReset": {owner, owner, nil},

		"Tasks/Start":   {owner, owner, nil},
		"Tasks/Input":   {owner, owner, nil},
		"Tasks/Control": {owner, owner, nil},
		"Tasks/Read":    {team, team, nil},
		"Tasks/Follow":  {team, team, nil},
		"Tasks/List":    {team, team, nil},
		"Tasks/Watch":   {team, team, nil},

		"Files/Write":    {owner, owner, nil},
		"Files/Edit":     {owner, owner, nil},
		"Files/Move":     {owner, owner, nil},
		"Files/Upload":   {owner, owner, nil},
		"Files/Read":     {team, team, nil},
		"Files/List":     {team, team, nil},
		"Files/Grep":     {team, team, nil},
		"Files/Stat":     {team, team, nil},
		"Files/Download": {team, team, nil},

		"Previews/Add":              {owner, nobody, &api.PreviewRequest{Preview: &api.Preview{Port: 80}}},
		"Previews/Remove":           {owner, nobody, &api.PreviewRequest{Preview: &api.Preview{Port: 80}}},
		"Previews/List":             {team, nobody, nil},
		"Previews/LetAgentsPublish": {owner, nobody, nil},
		"Edge/Open":                 {team, team, nil},
		"Edge/Prepare":              {team, team, nil},
		"Ports/Forward":             {owner, owner, nil},
		"Policies/Show":             {team, nobody, nil},
		"Policies/Set":              {owner, nobody, nil},
		"Policies/Open":             {owner, nobody, &api.Opening{Node: "rack"}},
		"Gateway/Refusals":          {team, team, nil},
		"Secrets/Set":               {team, nobody, &api.SecretRequest{Secret: &api.Secret{Name: "A", Team: "core", Hosts: []string{"a.test"}}, Value: []byte("a")}},
		"Secrets/Remove":            {team, nobody, &api.Secret{Name: "A", Team: "core"}},
		"Secrets/List":              {members, nobody, nil},

		"Envs/Recover":     {team, nobody, nil},
		"History/Take":     {team, team, &api.CheckpointName{Name: "-"}},
		"History/List":     {team, team, nil},
		"History/Export":   {team, team, &api.CheckpointName{Name: "absent"}},
		"History/Offer":    {team, team, nil},
		"History/Drop":     {owner, owner, nil},
		"History/Restore":  {owner, owner, nil},
		"History/Move":     {owner, owner, nil},
		"Draining/Drain":   {owner, owner, nil},
		"Copies/Fetch":     {nobody, nobody, nil},
		"Copies/Has":       {nobody, nobody, nil},
		"Copies/Read":      {nobody, nobody, nil},
		"Copies/FindImage": {nobody, nobody, nil},
		"Copies/ReadImage": {nobody, nobody, nil},

		"Mesh/SetAuthor":   {members, nobody, nil},
		"Mesh/SetTemplate": {team, nobody, &api.Team{Name: "core"}},
		"Envs/Transfer":    {owner, nobody, nil},
		"Envs/Join":        {team, nobody, nil},
		"Leases/Give":      {owner, nobody, nil},
		"Projects/Get":     {team, team, nil},
		"Projects/Pack":    {team, team, nil},
		"Projects/Set":     {owner, owner, nil},
		"Projects/Begin":   {owner, owner, nil},
		"Projects/Compare": {nobody, nobody, nil},
		"Changes/Diff":     {team, team, nil},
		"Folders/Add":      {members, nobody, nil},
		"Folders/Remove":   {members, nobody, nil},
		"Folders/List":     {members, nobody, nil},
		"Folders/Read":     {owner, nobody, &api.FolderRequest{Name: "rack/absent"}},
		"Shelf/List":       {nobody, owner, nil},
		"Shelf/Read":       {nobody, owner, nil},
		"Peer/Relay":       {nobody, nobody, nil},

		"Agents/Read":      {team, team, nil},
		"Agents/Reply":     {owner, owner, nil},
		"Agents/Cancel":    {owner, owner, nil},
		"Agents/Providers": {owner, owner, nil},
		"Agents/Submit":    {nobody, nobody, nil},
		"Agents/Admit":     {nobody, nobody, nil},
		"Agents/Watch":     {nobody, nobody, nil},
		"Queue/Start":      {owner, owner, nil},
		"Queue/List":       {nobody, members, nil},
		"Runs/List":        {members, nobody, nil},

		"Guest/Trust":     {nobody, nobody, nil},
		"Guest/Boot":      {team, team, nil},
		"Guest/Configure": {nobody, nobody, nil},
		"Guest/Fence":     {nobody, nobody, nil},
		"Guest/Halt":      {nobody, nobody, nil},

		"Images/List":   {members, members, nil},
		"Images/Pull":   {members, members, nil},
		"Images/Import": {owner, owner, nil},
		"Images/Remove": {owner, owner, &api.Image{Name: "absent"}},

		// It claims to come from the host, and only the key counts.
		"Peer/Propose":       {nobody, owner, &api.Command{Caller: "rack", Op: &api.Command_SetProfile{SetProfile: &api.Profile{Name: "odd"}}}},
		"Peer/ReadIndex":     {nobody, members, nil},
		"Peer/Follow":        {nobody, members, nil},
		"Peer/Report":        {nobody, members, nil},
		"Hosting/Provision":  {nobody, team, &api.CreateRequest{Name: "shared", Team: "core"}},
		"Hosting/Inspect":    {nobody, members, nil},
		"Auditing/Records":   {nobody, members, nil},
		"Enrolment/Enrol":    {nobody, nobody, nil},
		"Enrolment/Standing": {nobody, nobody, nil},
	}
}

func apiMethods() (names []string) {
	protoregistry.GlobalFiles.RangeFilesByPackage("meshd.v1", func(file protoreflect.FileDescriptor) bool {
		for s := range file.Services().Len() {
			service := file.Services().Get(s)
			for m := range service.Methods().Len() {
				names = append(names, string(service.Name())+"/"+string(service.Methods().Get(m).Name()))
			}
		}
		return true
	})
	return names
}

// invoke makes a call of any shape, and returns y or n.
func invoke(ctx context.Context, conn grpc.ClientConnInterface, method string, request proto.Message) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	if request == nil {
		request = &emptypb.Empty{}
	}
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/meshd.v1."+method)
	if err == nil {
		_, _ = stream.SendMsg(request), stream.CloseSend()
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	if !errors.Is(err, io.EOF) && fault.Is(err, fault.NotAllowed, fault.NotMember, fault.EnvNotFound, fault.LeaseHeld, fault.LeaseNotHeld,
		fault.Unsupported, fault.Disconnected, fault.NodeNotRunning) {
		return "n", err
	}
	return "y", err
}

// dialAs speaks to a host with a machine's key, as a node that has been tampered with could.
func dialAs(t testing.TB, m *machine, host *api.Node, protocol p2p.Protocol) *api.Conn {
	id, err := identity.Load(filepath.Join(m.dir, "node.key"))
	require.NoError(t, err)
	through, err := p2p.New(id, p2p.TCP{})
	require.NoError(t, err)
	conn := api.NewConn(func(ctx context.Context) (net.Conn, error) {
		stream, err := through.Dial(ctx, host.GetId(), host.GetAddrs(), protocol)
		if err != nil {
			return nil, fault.New(fault.Disconnected, "%v", err)
		}
		return stream, nil
	})
	t.Cleanup(func() { _, _ = conn.Close(), through.Close() })
	return conn
}

func TestEveryMethodChecksItsCaller(t *testing.T) {
	t.Parallel()
	table := accessTable()
	require.ElementsMatch(t, apiMethods(), func() (listed []string) {
		for method := range table {
			listed = append(listed, method)
		}
		return listed
	}(), "every method needs a row")

	rack := found(t, "rack", slim(), "--storage=dir")
	rack.ctl("team", "create", "core")
	alice, stranger := rack.addDevice("alices", ""), newMachine(t, "stranger")
	people := []*machine{alice, rack.addDevice("bobs", "--member bob --team core"), rack.addDevice("carols", "--member carol"), rack.addDevice("daves", "--member dave --team core"), stranger}
	stranger.failsWith("INVITE_EXPIRED", stranger.startCommand("join", rack.ctl("invite", "--ttl=1ms")))
	shared, private := data[envRow](alice, "env", "create", "shared", "--team=core").Id, data[envRow](people[1], "env", "create", "private").Id
	rack.ctl("member", "remove", "dave")
	eventually(t, 5*time.Second, "dave to hear of it", func() bool { return strings.Contains(people[3].try("status").stderr, "not a member") })
	status, err := rack.client().Mesh.Status(t.Context(), client.Empty)
	require.NoError(t, err)

	// try has each person make a call about a workspace, with headers that claim to be the holder's.
	try := func(t *testing.T, conns []*api.Conn, method, env, want string) {
		got, why := make([]string, len(conns)), make([]error, len(conns))
		// The owner goes last, since her calls take effect.
		for i := len(conns) - 1; i >= 0; i-- {
			if method == "Envs/Undelete" {
				alice.try("env", "delete", shared)
			} else if i == len(conns)-1 {
				alice.try("env", "undelete", shared)
				alice.ctl("lease", "acquire", shared)
				rack.ctl("node", "set", "rack", "--drained=false")
			}
			ctx := api.HeaderMember.Set(api.HeaderEnv.Set(t.Context(), env), "alice")
			if i == 0 || i == len(conns)-2 {
				people[1].try("status")
			}
			if leases := items[leaseRow](rack, "lease", "list"); len(leases) > 0 {
				ctx = api.HeaderToken.SetNumber(ctx, leases[0].Token)
			}
			got[i], why[i] = invoke(ctx, conns[i], method, table[method].request)
		}
		assert.Equal(t, want, strings.Join(got, ""), "%s: %v", method, why)
	}
	var local, direct []*api.Conn
	for _, m := range people {
		conn := api.NewConn(func(ctx context.Context) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "unix", statedir.Dir(m.dir).Socket())
			if err != nil {
				return nil, fault.New(fault.NodeNotRunning, "%v", err)
			}
			return conn, nil
		})
		defer conn.Close()
		local, direct = append(local, conn), append(direct, dialAs(t, m, status.GetSelf(), p2p.ProtocolAPI))
	}
	for method, row := range table {
		if row.local != "" {
			try(t, local, method, shared, row.local)
			_, _ = invoke(t.Context(), local[0], "Leases/EndSession", nil)
		}
	}
	for method, row := range table {
		// Each refusal of a key takes a second, and is the same whatever the method.
		try(t, direct[:3], method, shared, row.direct[:3])
		if m, ok := api.Lookup("/meshd.v1." + method); ok && m.GetAccess() == api.Access_ACCESS_USER {
			got, err := invoke(api.HeaderEnv.Set(t.Context(), private), direct[0], method, nil)
			assert.Equal(t, "n", got, "an admin in another member's personal workspace: %s: %v", method, err)
		}
	}
	for _, conn := range direct[3:] {
		answers := make(chan string)
		for method, row := range table {
			go func() {
				got, _ := invoke(api.HeaderEnv.Set(t.Context(), shared), conn, method, row.request)
				answers <- got + " " + method
			}()
		}
		for range table {
			assert.Regexp(t, "^n ", <-answers)
		}
	}

	t.Log("the enrolment protocol leads to nothing else, and a device sees only its member's part")
	for method := range table {
		if got, _ := invoke(t.Context(), dialAs(t, stranger, status.GetSelf(), p2p.ProtocolEnrol), method, nil); !strings.HasPrefix(method, "Enrolment/") {
			assert.Equal(t, "n", got, method)
		}
	}
	updates, err := api.NewPeerClient(direct[2]).Follow(t.Context(), &api.LogIndex{})
	require.NoError(t, err)
	update, err := updates.Recv()
	require.NoError(t, err)
	assert.NotEmpty(t, update.GetView().GetRoster().GetNodes())
	assert.Empty(t, update.GetView().GetEnvs())
	assert.Empty(t, update.GetView().GetInvites())
}
