// Package links keeps a node connected to the mesh's hosts, and says which
// keys it will talk to.
package links

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/p2p"
)

// newcomerTime is how long a stream from an unknown key waits for its enrolment to be applied here.
const newcomerTime = time.Second

// Links is a node's connections.
type Links struct {
	Self  string
	Host  *p2p.Host
	State *state.State
	// OnTailnet is false on plain TCP.
	OnTailnet bool
	// Loop is the node's connection to itself.
	Loop *api.Conn
	// Extra are addresses to try for any host that cannot be reached.
	Extra []string
	// Expelled is called when a host that is not behind says that this node is not a member.
	Expelled func()

	// Addrs is where this node listens now.
	Addrs atomic.Pointer[[]string]
	// InRaft, on a host, reports whether a node is in Raft's configuration.
	InRaft atomic.Pointer[func(id string) bool]
	shut   atomic.Bool
	// heardOf has when Keep began to dial each host.
	heardOf sync.Map

	mu    sync.Mutex
	conns map[string]*api.Conn
	// rumours are addresses that hosts have given, which the directory may not have yet.
	rumours map[string][]string
}

// Known reports whether a key may open streams to this node.
func (l *Links) Known(id string) bool {
	return !l.shut.Load() && (l.State.Roster().Node(id) != nil || l.inRaft(id))
}

func (l *Links) inRaft(id string) bool {
	in := l.InRaft.Load()
	return in != nil && (*in)(id)
}

// Shut cuts every connection, and refuses everyone from now on.
func (l *Links) Shut() {
	l.shut.Store(true)
	for _, id := range l.Host.Connected() {
		l.Host.Disconnect(id)
	}
}

// IsShut reports whether Shut was called.
func (l *Links) IsShut() bool { return l.shut.Load() }

// Listen accepts the API streams of members.
func (l *Links) Listen() net.Listener {
	return l.Host.Listen(p2p.ProtocolAPI, func(id string) bool {
		ctx, cancel := context.WithTimeout(context.Background(), newcomerTime)
		defer cancel()
		return l.State.Until(ctx, func() bool { return l.Known(id) })
	})
}

// Online reports whether this node is, or has a connection with, the given one.
func (l *Links) Online(id string) bool {
	return id == l.Self || l.Host.IsConnected(id, p2p.ProtocolAPI)
}

// To returns the connection to a node, which dials when it is used.
func (l *Links) To(id string) grpc.ClientConnInterface {
	if id == l.Self {
		return l.Loop
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns == nil {
		l.conns = map[string]*api.Conn{}
	}
	if l.conns[id] == nil {
		l.conns[id] = api.NewConn(func(ctx context.Context) (net.Conn, error) { return l.dialAPI(ctx, id) })
	}
	return l.conns[id]
}

// dialAPI first asks whether the host still takes this node for a member. A
// stream that is refused comes with no reason, and looks like any broken one.
func (l *Links) dialAPI(ctx context.Context, id string) (net.Conn, error) {
	if l.State.Roster().Node(id).GetRole() == api.Role_ROLE_DEVICE {
		return l.dialDevice(ctx, id)
	}
	conn := api.NewConn(func(ctx context.Context) (net.Conn, error) { return l.dial(ctx, id, p2p.ProtocolEnrol) })
	defer conn.Close()
	ask := func() error {
		asking, cancel := context.WithTimeout(ctx, greetTime)
		defer cancel()
		_, err := api.NewEnrolmentClient(conn).Standing(asking, &api.LogIndex{Index: l.State.Index()})
		return err
	}
	err := ask()
	for fault.Is(err, fault.NodeOffline, fault.Timeout) && l.isNew(id) {
		// At once, it would only share the failure of the dial that is just ending.
		time.Sleep(soonestRedial)
		err = ask()
	}
	if fault.Is(err, fault.NotMember) {
		l.Expelled()
	} else if fault.Is(err, fault.NodeOffline, fault.Timeout) {
		return nil, l.offline(id)
	}
	return l.dial(ctx, id, p2p.ProtocolAPI)
}

// isNew reports whether a host on a tailnet has only just been heard of. That drops the first handshake between two
// machines if it comes before the news of one of them, and repeats it after 5 s, which is just past a dial's time.
func (l *Links) isNew(id string) bool {
	heard, ok := l.heardOf.Load(id)
	return l.OnTailnet && ok && time.Since(heard.(time.Time)) < 3*greetTime
}

func (l *Links) offline(id string) error {
	node, kind := l.State.Roster().Node(id), "host"
	if node.GetRole() == api.Role_ROLE_DEVICE {
		kind = "device"
	}
	return fault.New(fault.NodeOffline, "%s %s cannot be reached", kind, node.GetName()).
		Fix("check that it is on and that meshd runs there")
}

func (l *Links) dial(ctx context.Context, id string, p p2p.Protocol) (net.Conn, error) {
	if l.shut.Load() {
		return nil, state.NotMember()
	}
	conn, err := l.Host.Dial(ctx, id, l.addrsOf(id), p)
	if err != nil {
		return nil, l.offline(id)
	}
	return conn, nil
}

func (l *Links) addrsOf(id string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Concat(l.State.Roster().Node(id).GetAddrs(), l.rumours[id], l.Extra)
}

// Hear notes where a host is said to listen. It is only one more address to try, and the key still has to match.
func (l *Links) Hear(w *api.Whereabouts) {
	if len(w.GetAddrs()) == 0 || len(w.GetAddrs()) > p2p.MaxAddrs || !l.State.Roster().Node(w.GetId()).IsHost() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rumours == nil {
		l.rumours = map[string][]string{}
	}
	l.rumours[w.GetId()] = w.GetAddrs()
}

// Whereabouts lists where this host listens, and where those that it is connected to said that they do.
func (l *Links) Whereabouts() []*api.Whereabouts {
	all := []*api.Whereabouts{l.own()}
	l.mu.Lock()
	defer l.mu.Unlock()
	for id, addrs := range l.rumours {
		if id != l.Self && l.Online(id) {
			all = append(all, &api.Whereabouts{Id: id, Addrs: addrs})
		}
	}
	return all
}

func (l *Links) own() *api.Whereabouts {
	w := &api.Whereabouts{Id: l.Self}
	if addrs := l.Addrs.Load(); addrs != nil {
		w.Addrs = *addrs
	}
	return w
}

// Report trades whereabouts with a host, and returns its report.
func (l *Links) Report(ctx context.Context, id string) (*api.PeerReport, error) {
	report, err := api.NewPeerClient(l.To(id)).Report(ctx, l.own())
	for _, w := range report.GetHosts() {
		l.Hear(w)
	}
	return report, err
}

// RaftLayer carries Raft between hosts.
func (l *Links) RaftLayer() raft.StreamLayer {
	isHost := func(id string) bool {
		return !l.shut.Load() && (l.State.Roster().Node(id).IsHost() || l.inRaft(id))
	}
	return raftLayer{l.Host.Listen(p2p.ProtocolRaft, isHost), l, isHost}
}

type raftLayer struct {
	net.Listener
	links  *Links
	isHost func(string) bool
}

// Dial uses a connection only if it is there. Keep makes them, at its own pace.
func (r raftLayer) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	id := string(address)
	if !r.isHost(id) || !r.links.Host.IsConnected(id, p2p.ProtocolRaft) {
		return nil, fault.New(fault.NodeOffline, "not connected")
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return r.links.dial(ctx, id, p2p.ProtocolRaft)
}
