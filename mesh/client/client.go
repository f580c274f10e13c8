// Package client is the Go client of a local meshd. It holds the retries, the
// reattachment and the transfers, of which meshctl and the MCP tools are presentations.
//
// Errors are *fault.Error, or can be read as one with fault.From.
package client

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/socket"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// Empty is the request of a method that takes none.
var Empty = &emptypb.Empty{}

// Client is one connection to the node, made at the first call and again after
// it breaks. The leases that its calls take last as long as it does.
type Client struct {
	Mesh    api.MeshClient
	Secrets api.SecretsClient
	Folders api.FoldersClient
	conn    *api.Conn
	// mayHold is true once a call may have taken a lease.
	mayHold atomic.Bool
}

// New returns a client of the node with a state directory. The empty one is the default.
func New(stateDir string) (*Client, error) {
	sockets, err := statedir.Sockets(stateDir)
	if err != nil {
		return nil, err
	}
	return At(sockets...), nil
}

// At returns a client of the first of some sockets that answers.
func At(sockets ...string) *Client {
	return Over(func(ctx context.Context) (net.Conn, error) { return Dial(ctx, sockets) })
}

// Over returns a client that reaches its node by dial.
func Over(dial func(context.Context) (net.Conn, error)) *Client {
	c := &Client{conn: api.NewConn(dial)}
	c.Mesh, c.Secrets, c.Folders = api.NewMeshClient(c.conn), api.NewSecretsClient(c.conn), api.NewFoldersClient(c.conn)
	return c
}

// Dial connects to the first of some sockets that answers.
func Dial(ctx context.Context, sockets []string) (net.Conn, error) {
	failure := fault.New(fault.NodeNotRunning, "meshd is not running on this machine").
		Fix("start it with `sudo meshd up -d` or `meshd join INVITE -d`, or give its --state-dir")
	for _, path := range sockets {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err == nil {
			return socket.Tune(conn), nil
		}
		if errors.Is(err, fs.ErrPermission) {
			failure = fault.New(fault.NotAllowed, "meshd admits only root and the user who started it").
				Fix("use sudo, or join the mesh as yourself with `meshd join`")
		}
	}
	return nil, failure
}

// Release gives up the leases that the client's calls have taken, so that the next member gets in at once.
func (c *Client) Release() {
	if c.mayHold.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		// Closing the connection does the same, a moment later.
		_, _ = api.NewLeasesClient(c.conn).EndSession(ctx, Empty)
	}
}

// Close releases and disconnects.
func (c *Client) Close() error {
	c.Release()
	return c.conn.Close()
}

// List returns the workspaces that the member may use.
func (c *Client) List(ctx context.Context, deleted bool) (*api.EnvList, error) {
	return api.NewEnvsClient(c.conn).List(ctx, &api.ListRequest{Deleted: deleted})
}

// Create makes a workspace, and returns once it runs. Each event on the way goes to report.
func (c *Client) Create(ctx context.Context, r *api.CreateRequest, report func(*api.CreateEvent)) (status *api.EnvStatus, err error) {
	if r.GetLogin() == nil {
		r.Login = storedLogin(r.GetImage())
	}
	events, err := api.NewEnvsClient(c.conn).Create(ctx, r)
	if err != nil {
		return nil, err
	}
	err = api.Each(events, func(event *api.CreateEvent) error {
		status = event.GetStatus()
		report(event)
		return nil
	})
	return status, err
}
