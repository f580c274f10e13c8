// Package node is the daemon: it wires the mesh, the log, the workspaces and
// the API together, and takes them apart in the opposite order.
package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/meshd-project/meshd/leases/replica"
	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/identity"
	"github.com/meshd-project/meshd/mesh/p2p"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/mesh/tailnet"
	"github.com/meshd-project/meshd/node/audit"
	"github.com/meshd-project/meshd/node/caller"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/enrol"
	"github.com/meshd-project/meshd/node/folders"
	"github.com/meshd-project/meshd/node/front"
	"github.com/meshd-project/meshd/node/holds"
	"github.com/meshd-project/meshd/node/idle"
	"github.com/meshd-project/meshd/node/links"
	"github.com/meshd-project/meshd/node/metrics"
	"github.com/meshd-project/meshd/node/previews"
	"github.com/meshd-project/meshd/node/router"
	"github.com/meshd-project/meshd/node/secrets"
)

// What is in a state directory besides the settings and the view.
const (
	keyFile    = "node.key"
	tailnetDir = "tailnet"
	auditDir   = "audit"
)

// Options are one start of a node.
type Options struct {
	Dir    statedir.Dir
	Config config.Config
	// Settings is Config as `meshctl status` shows it.
	Settings []*api.Setting
	// LeaveIdle, unless zero, stops a device once it has had no client for that long.
	LeaveIdle time.Duration
	// Invite, or on a tailnet HostName, makes the node join. With neither it resumes, or founds a mesh.
	Invite   *api.InviteToken
	HostName string
	// Member is the founder's name.
	Member string
	Device bool
	// Server and Private, when set, go to the directory, which is what remembers them.
	Server, Private *bool
	// Peers are addresses at which a host may be found that has moved.
	Peers   []string
	AuthKey string
	// Now is the wall clock.
	Now func() time.Time
	// Tell shows a line to whoever starts the node, and Ready says that it serves.
	Tell  func(string)
	Ready func(self *api.Node)
}

type node struct {
	Options
	id      *identity.Identity
	state   *state.State
	isHost  bool
	founds  bool
	network p2p.Network
	// tailnet is the network too, or nil.
	tailnet  *tailnet.Network
	listener net.Listener
	links    *links.Links
	dir      *directory.Directory
	router   *router.Router
	loop     net.Listener
	runtime  hostRuntime
	// stopping is called first of all.
	stopping func()
	closers  []func() error
	// shutdown ends Run.
	shutdown context.CancelCauseFunc
}

// Run runs a node until ctx ends or a client stops it. The caller holds the state directory's lock.
func Run(ctx context.Context, o Options) (err error) {
	ctx, shutdown := context.WithCancelCause(ctx)
	defer shutdown(nil)
	n := &node{Options: o, state: state.New(), stopping: func() {}, shutdown: shutdown}
	defer func() {
		if cause := context.Cause(ctx); fault.Is(cause, fault.Unsupported) {
			err = cause
		}
		n.stopping()
		for _, closer := range slices.Backward(n.closers) {
			err = errors.Join(err, closer())
		}
	}()
	for _, step := range []func(context.Context) error{n.decideRole, n.openSocketDir, n.connect, n.openRuntime, n.join, n.openLog, n.serve} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	slog.Info("serving", "node", n.dir.Self().GetName(), "version", api.Version)
	n.Ready(n.dir.Self())
	<-ctx.Done()
	slog.Info("stopping")
	return nil
}

func (n *node) onClose(closer func() error) { n.closers = append(n.closers, closer) }

// background runs loops until the node closes.
func (n *node) background(loops ...func(context.Context)) {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for _, loop := range loops {
		running.Go(func() { loop(ctx) })
	}
	n.onClose(func() error {
		stop()
		running.Wait()
		return nil
	})
}

func (n *node) serveOn(server *grpc.Server, l net.Listener) {
	go func() { _ = server.Serve(l) }()
	n.onClose(func() error {
		server.Stop()
		return nil
	})
}

// openLog starts Raft on a host, and the links and the directory on any node.
func (n *node) openLog(context.Context) error {
	loop := bufconn.Listen(1 << 20)
	n.links.Loop = api.NewConn(loop.DialContext)
	n.onClose(n.links.Loop.Close)
	n.router = &router.Router{Directory: n.dir, Holds: &holds.Keeper{
		Directory: n.dir,
		TTL:       cmp.Or(time.Duration(n.Config.HoldTTL), holds.DefaultTTL),
		Idle:      cmp.Or(time.Duration(n.Config.HoldIdle), holds.DefaultIdle),
	}}
	n.loop = loop
	if !n.isHost {
		n.background(func(ctx context.Context) { n.links.Keep(ctx, p2p.ProtocolAPI) }, n.dir.Follow)
		return nil
	}
	records := audit.Open(n.Dir.Join(auditDir), n.state)
	n.onClose(records.Close)
	n.router.Audit = records.Record
	api.RegisterAuditingServer(n.router, records)
	api.RegisterPeerServer(n.router, directory.PeerService{Directory: n.dir, Now: n.Now})

	// Raft hands over the lead as it closes, for which it needs the links.
	n.background(func(ctx context.Context) { n.links.Keep(ctx, p2p.ProtocolAPI, p2p.ProtocolRaft) })
	log, err := replica.Open(replica.Options{
		Dir: n.Dir.Join(statedir.RaftDir), ID: n.id.ID, State: n.state, Layer: n.links.RaftLayer(), Found: n.founds,
		Report: n.links.Report, Record: records.Record, Now: n.Now, Outdated: n.shutdown,
	})
	if err != nil {
		return err
	}
	n.onClose(log.Close)
	n.dir.Replica = log
	n.links.InRaft.Store(new(log.Has))
	n.background(n.dir.Follow)
	return nil
}

func (n *node) serve(ctx context.Context) error {
	if err := n.found(ctx); err != nil {
		return err
	}
	stop := func() { n.shutdown(nil) }
	var clients *idle.Timer
	if n.LeaveIdle > 0 && !n.isHost {
		clients = idle.New(n.LeaveIdle, stop)
	}
	front.Register(n.router, n.router.Holds, front.Self{Config: n.Config, Settings: n.Settings, Tailnet: n.tailnet, Shutdown: stop})
	keeper := secrets.New(n.dir, n.id.Seal, n.router)
	edge := previews.New(previews.Options{Directory: n.dir, Key: n.id.Seal.Bytes(), Config: n.Config, Tailnet: n.tailnet, Clients: clients}, n.router)
	n.onClose(edge.Close)
	folders.Register(n.router, n.dir)
	n.attachRuntime(keeper, edge)
	if err := errors.Join(edge.Listen(), n.serveMetrics()); err != nil {
		return err
	}
	n.background(n.dir.Revoke, n.announce, keeper.Run, edge.Run)
	n.serveOn(n.router.ForSelf(), n.loop)
	if n.isHost {
		n.serveOn(n.router.ForPeers(), n.links.Listen())
		n.serveOn(enrol.NewServer(n.dir, n.tailnet), n.links.Host.Listen(p2p.ProtocolEnrol, func(string) bool { return true }))
		n.links.Host.Serve(n.listener)
	} else {
		n.serveOn(n.router.ForPeers(), n.links.ListenRelayed())
	}
	if err := n.settle(ctx); err != nil {
		return err
	}
	socket, err := n.listenLocally()
	if err == nil {
		n.serveOn(n.router.ForClients(), clients.Watch(caller.Identify(socket)))
	}
	return err
}

func (n *node) serveMetrics() error {
	if n.Config.Metrics == "" {
		return nil
	}
	server, err := metrics.Serve(n.Config.Metrics, n.dir, n.hosted)
	if err == nil {
		n.router.Observe = server.Observe
		n.onClose(server.Close)
	}
	return err
}

// expel records that the mesh has gone on without this node, which then serves nobody.
func (n *node) expel() {
	if !n.links.IsShut() {
		slog.Warn("this node has been removed from the mesh")
		n.links.Shut()
		if err := os.WriteFile(n.Dir.Join(statedir.RemovedFile), nil, 0o600); err != nil {
			slog.Warn("cannot record the removal", "error", err)
		}
	}
}
