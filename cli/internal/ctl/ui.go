package ctl

import (
	"cmp"
	"io"
	"os"

	"github.com/pkg/browser"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/dashboard"
	"github.com/meshd-project/meshd/cli/internal/loopback"
	"github.com/meshd-project/meshd/mesh/client"
)

func uiCommand() *command {
	return &command{
		Name: "ui", Usage: "open a live dashboard of the mesh in the browser, until Ctrl-C", Example: "meshctl ui", Run: online(serveUI),
		Flags: flags{text("listen", "serve it at `ADDR`, on loopback (default: any free port)"), toggle("no-open", "only print the URL")},
	}
}

func serveUI(c *call) (result, error) {
	if _, err := c.client.Mesh.Status(c.Ctx(), client.Empty); err != nil {
		return result{}, err
	}
	l, err := loopback.Listen(cmp.Or(c.String("listen"), "0"))
	if err != nil {
		return result{}, err
	}
	defer l.Close()
	ctx, stop := c.interruptible()
	defer stop()
	board, origin := dashboard.New(c.client), "http://"+l.Addr().String()
	if err := c.Started(app.Say(endpointView{URL: origin + board.Link()}, "%s", origin+board.Link())); err != nil {
		return result{}, err
	}
	if !c.Bool("no-open") && app.IsTerminal(os.Stdout) {
		// With no browser, the URL is there to be copied.
		browser.Stdout, browser.Stderr = io.Discard, io.Discard
		go func() { _ = browser.OpenURL(origin + board.OneTimeLink()) }()
	}
	return result{Data: none{}}, loopback.Serve(ctx, l, board)
}
