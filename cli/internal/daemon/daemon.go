// Package daemon is meshd's commands.
package daemon

import (
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node"
	"github.com/meshd-project/meshd/node/config"
)

const (
	inviteVar  = "MESHD_INVITE"
	authKeyVar = "TS_AUTHKEY"
)

var toggle = app.Toggle

func startFlags() []cli.Flag {
	text := func(name, variable, usage string) cli.Flag {
		return &cli.StringFlag{Name: name, EnvVars: []string{variable}, Usage: usage}
	}
	return []cli.Flag{
		toggle("detach", "go to the background, returning once the node serves", "d"),
		text("name", "MESHD_NAME", "call this node `NODE` (default: the machine's name)"),
		text("listen", "MESHD_LISTEN", "as a host, listen on `HOST:PORT` (default: :"+config.DefaultPort+")"),
		&cli.BoolFlag{Name: "tailnet", EnvVars: []string{"MESHD_TAILNET"}, DisableDefaultText: true, Usage: "run the mesh inside a tailnet, with the key in " + authKeyVar + " or a login in a browser"},
		text("login-server", "MESHD_LOGIN_SERVER", "the tailnet's control server is at `URL`, as with Headscale"),
		toggle("device", "only route calls, even with an invite for a host"),
		toggle("server", "this host is always on: it may vote, and takes anyone's workspaces"),
		toggle("private", "this host runs only your personal workspaces"),
		text("storage", "MESHD_STORAGE", "keep disks on `KIND`: auto, btrfs or dir"),
		text("base-image", "MESHD_BASE_IMAGE", "take the base image from `FILE|REF` instead of building it"),
		&cli.IntFlag{Name: "preview-port", EnvVars: []string{"MESHD_PREVIEW_PORT"}, DefaultText: "7421, or the next free one", Usage: "serve previews to this machine on port `N`"},
		text("domain-listen", "MESHD_DOMAIN_LISTEN", "while a preview here has a domain, listen on `HOST:PORT` (default: :443)"),
		text("acme-server", "MESHD_ACME_SERVER", "get those domains' certificates from the ACME directory at `URL` (default: Let's Encrypt)"),
		&cli.DurationFlag{Name: "checkpoint-every", DefaultText: "10m", Usage: "checkpoint and replicate running workspaces each `DURATION`"},
		&cli.IntFlag{Name: "max-runs", DefaultText: "8", Usage: "let `N` coding agents work on this host at once"},
		&cli.DurationFlag{Name: "hold-ttl", DefaultText: "20s", Usage: "a lease that a client took outlasts this node by `DURATION`"},
		&cli.DurationFlag{Name: "hold-idle", DefaultText: "5m", Usage: "a client gives a lease up after `DURATION` without a call"},
		text("metrics", "MESHD_METRICS", "serve Prometheus metrics, to anyone who can reach `HOST:PORT` (default: off)"),
		&cli.DurationFlag{Name: "leave-idle", DefaultText: "never", Usage: "as a device, stop after `DURATION` with no client"},
		&cli.StringSliceFlag{Name: "peer", Usage: "look for a host at `HOST:PORT` too, after addresses have changed"},
	}
}

// Root returns the command tree.
func Root() *app.Command {
	root := &app.Command{
		Name: "meshd", Usage: "run this machine's node of a mesh of workspaces", Example: "sudo meshd up -d",
		Sub: slices.Concat([]*app.Command{
			{
				Name: "up", Usage: "found a mesh, or resume from stored state", Example: "sudo meshd up -d", Run: start,
				Flags: append(startFlags(), &cli.StringFlag{Name: "member", Usage: "the founder is called `NAME` (default: your login name)"}),
			},
			{
				Name: "join", Args: "[INVITE]", Flags: startFlags(), Run: start,
				Usage:   "enrol with an invite (- reads stdin, none " + inviteVar + "), or with --tailnet a host's name; then as up",
				Example: "meshd join -d - <invite.txt\nmeshd join -d rack1 --tailnet",
			},
			{
				Name: "down", Usage: "stop the node, leaving workspaces running", Example: "sudo meshd down --all", Run: down,
				Flags: []cli.Flag{toggle("all", "stop the workspaces too, and leave no mount, loop device or process")},
			},
			{
				Name: "leave", Usage: "leave the mesh and stop; workspaces' disks are kept", Example: "sudo meshd leave", Run: leave,
				Flags: []cli.Flag{toggle("force", "go on although workspaces are here, or the mesh cannot be told")},
			},
			{
				Name: "recover", Usage: "make this stopped host the only voter, when the quorum is gone for good", Example: "sudo meshd recover --yes", Run: recoverQuorum,
				Flags: []cli.Flag{toggle("yes", "remove the other voters"), &cli.StringSliceFlag{Name: "keep", Usage: "the voter `NODE` has survived too, and stays"}},
			},
			{
				Name: "check", Usage: "print meshctl doctor's findings about this machine", Hidden: true,
				Run: func(c *app.Call) (app.Result, error) {
					dir, err := statedir.ForNode(c.StateDir())
					return app.Result{Data: app.List[fault.Finding]{Items: node.Check(dir)}}, err
				},
			},
			serviceCommand(),
		}, hostCommands()),
	}
	root.Sub = append(root.Sub, app.SelfCommands(root)...)
	return root
}
