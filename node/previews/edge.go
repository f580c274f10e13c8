// Package previews serves workspaces' ports to browsers. There are four ways
// in, each of which knows its viewer differently: this machine's loopback, the
// tailnet, Funnel, and a domain. All end in the one proxy of proxy.go.
package previews

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/tailnet"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/idle"
)

const (
	headerTime = 30 * time.Second
	idleTime   = 2 * time.Minute
	// reuseTime is how long a connection into a workspace is kept for the next request. It keeps the workspace awake.
	reuseTime = 30 * time.Second
)

var quiet = log.New(io.Discard, "", 0)

// Options are what an edge needs of its node.
type Options struct {
	Directory *directory.Directory
	// Key is a secret of the node's, from which its local names are derived.
	Key    []byte
	Config config.Config
	// Tailnet is nil on plain TCP.
	Tailnet *tailnet.Network
	Clients *idle.Timer
}

// Edge is one node's ways in.
type Edge struct {
	Options
	// DialHere connects to a port of one of this host's workspaces. It is nil on a device.
	DialHere func(ctx context.Context, env string, port uint16) (net.Conn, error)

	localPort int
	transport *http.Transport
	// ctx ends at Close.
	ctx   context.Context
	close context.CancelFunc

	// mu is held while the public listeners change.
	mu      sync.Mutex
	funnels map[uint32]io.Closer
	domains *domains
}

// New returns an edge that is not yet listening, and registers its services.
func New(o Options, services grpc.ServiceRegistrar) *Edge {
	e := &Edge{Options: o, funnels: map[uint32]io.Closer{}}
	e.ctx, e.close = context.WithCancel(context.Background())
	e.transport = &http.Transport{DialContext: e.dial, DisableCompression: true, IdleConnTimeout: reuseTime, MaxIdleConnsPerHost: 64, ReadBufferSize: 32 << 10}
	api.RegisterPreviewsServer(services, previewService{e: e})
	api.RegisterEdgeServer(services, edgeService{e: e})
	return e
}

// Listen opens the ways in that need no preview to exist.
func (e *Edge) Listen() error {
	if e.Tailnet != nil && e.DialHere != nil {
		e.listenOnTailnet()
	}
	return e.listenLocally()
}

// Close ends every listener and connection.
func (e *Edge) Close() error {
	e.close()
	e.transport.CloseIdleConnections()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.domains.stop()
	return nil
}

// serve runs a server for one way in.
func (e *Edge) serve(l net.Listener, find finder) *http.Server {
	server := &http.Server{
		ReadHeaderTimeout: headerTime, IdleTimeout: idleTime, ErrorLog: quiet, BaseContext: func(net.Listener) context.Context { return e.ctx },
		ConnContext: withLastVisit, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { e.handle(w, r, find) }),
	}
	go func() {
		defer context.AfterFunc(e.ctx, func() { _ = server.Close() })()
		_ = server.Serve(e.Clients.Watch(l))
	}()
	return server
}

// dial takes ID:PORT for a workspace's port, wherever that is.
func (e *Edge) dial(ctx context.Context, _, address string) (conn net.Conn, err error) {
	id, port, _ := net.SplitHostPort(address)
	for range 3 {
		if conn, err = e.dialOn(ctx, e.Directory.Env(id).GetNode(), id, port); !fault.Is(err, fault.Moved) {
			break
		}
		e.Directory.Sync(ctx)
	}
	return conn, err
}

func (e *Edge) dialOn(ctx context.Context, host, id, port string) (net.Conn, error) {
	if host == e.Directory.Links.Self {
		return e.open(ctx, id, port)
	}
	conn, err := tunnel.Dial(api.HeaderEnv.Set(e.Directory.Stamp(ctx), id), api.NewEdgeClient(e.Directory.Links.To(host)).Open, port)
	if err != nil {
		return nil, err
	}
	return conn, nil
}

func (e *Edge) open(ctx context.Context, id, port string) (net.Conn, error) {
	number, _ := strconv.ParseUint(port, 10, 16)
	if e.Directory.Env(id).Preview(uint32(number)) == nil {
		return nil, errNoPreview
	}
	return e.DialHere(ctx, id, uint16(number))
}

var errNoPreview = fault.New(fault.NotFound, "there is no preview at this address").Fix("`meshctl preview list` shows those of a workspace")
