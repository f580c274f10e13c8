package ctl

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/loopback"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mcp"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func mcpCommand() *command {
	return &command{
		Name: "mcp", Usage: "serve the MCP tools to an agent, on stdin and stdout or over HTTP", Run: online(serveMCP),
		Example: "claude mcp add meshd -- meshctl mcp\nmeshctl mcp --http 127.0.0.1:7400\nmeshctl mcp --http tailnet:7400",
		Flags: flags{
			envFlag(), text("http", "serve Streamable HTTP at `ADDR`: on loopback with a token, or at tailnet:PORT to your own machines"),
			toggle("rotate-token", "replace that token, in running servers too"),
		},
	}
}

func serveMCP(c *call) (result, error) {
	if c.Bool("rotate-token") {
		file, err := tokenFile(true)
		if err != nil || !c.IsSet("http") {
			return app.Say(struct{ TokenFile string }{file}, "the new token is in %s", file), err
		}
	}
	ctx, stop := c.interruptible()
	defer stop()
	go c.client.Introduce(ctx)
	var err error
	switch port, onTailnet := strings.CutPrefix(c.String("http"), "tailnet:"); {
	case onTailnet:
		err = c.serveOnTailnet(ctx, port)
	case c.IsSet("http"):
		err = c.serveOnLoopback(ctx)
	case c.Format() != app.Text:
		err = fault.New(fault.Usage, "mcp speaks its own protocol on stdout").Fix("leave out -o and --jq")
	default:
		err = mcp.ServeStdio(ctx, c.client, mcp.Options{Binding: client.Bound("."), Env: c.String("env"), LocalRoot: os.Getenv(mcp.LocalRootVar)})
	}
	if errors.Is(err, context.Canceled) || ctx.Err() != nil {
		err = nil
	}
	return result{}, err
}

// tokenFile returns the path of the bearer token, which it makes if need be.
func tokenFile(anew bool) (string, error) {
	dir, err := os.UserConfigDir()
	file := filepath.Join(dir, "meshctl", "mcp-token")
	if err == nil && (anew || readToken(file) == "") {
		err = userfile.Write(file, []byte(rand.Text()+"\n"))
	}
	return file, err
}

func readToken(file string) string {
	text, _ := os.ReadFile(file)
	return strings.TrimSpace(string(text))
}

type endpointView struct {
	URL       string `json:"Url"`
	TokenFile string `json:",omitempty"`
}

func (c *call) serveHTTP(ctx context.Context, l net.Listener, token func() string) error {
	return loopback.Serve(ctx, l, loopback.Guard(token, mcp.NewHandler(c.client, mcp.Options{Env: c.String("env")})))
}

func (c *call) serveOnLoopback(ctx context.Context) error {
	l, err := loopback.Listen(c.String("http"))
	if err != nil {
		return err
	}
	defer l.Close()
	v := endpointView{URL: "http://" + l.Addr().String() + "/mcp"}
	if v.TokenFile, err = tokenFile(false); err != nil {
		return err
	}
	if err := c.Started(app.Say(v, "serving %s to clients that send `Authorization: Bearer` with the token in %s", v.URL, v.TokenFile)); err != nil {
		return err
	}
	return c.serveHTTP(ctx, l, func() string { return readToken(v.TokenFile) })
}

// serveOnTailnet has the node, which owns the tailnet identity, check who is calling and pass requests on.
func (c *call) serveOnTailnet(ctx context.Context, portText string) error {
	port, badPort := parsePort(portText)
	l, err := loopback.Listen("0")
	if err := cmp.Or(badPort, err); err != nil {
		return err
	}
	request := &api.ShareRequest{TailnetPort: port, LocalPort: uint32(l.Addr().(*net.TCPAddr).Port), Token: rand.Text()}
	go func() { _ = c.serveHTTP(ctx, l, request.GetToken) }()
	for started := false; ; time.Sleep(time.Second) {
		replies, err := c.client.Mesh.Share(ctx, request)
		if err == nil {
			err = api.Each(replies, func(r *api.ShareReply) error {
				started = true
				return c.Started(app.Say(endpointView{URL: r.GetOrigin() + "/mcp"}, "serving %s/mcp to your own machines on the tailnet", r.GetOrigin()))
			})
		}
		if !started || !fault.Is(err, fault.Disconnected, fault.NodeNotRunning) {
			return err
		}
	}
}
