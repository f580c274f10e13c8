// Package ctl is meshctl's commands. Each is a thin presentation of the Go client.
package ctl

import (
	"context"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	command = app.Command
	result  = app.Result
	flags   = []cli.Flag
)

// Root returns the command tree.
func Root() *command {
	root := &command{
		Name: "meshctl", Usage: "work with the workspaces of a meshd mesh", Values: completions,
		Example: "meshctl env create api\nmeshctl exec 'python3 --version'",
	}
	root.Sub = slices.Concat(
		envCommands(), execCommands(), terminalCommands(), fileCommands(), leaseCommands(), imageCommands(),
		projectCommands(), previewCommands(), sshCommands(), []*command{egressCommand(), secretCommand(), agentCommand(), browserCommand()}, meshCommands(), peopleCommands(),
		[]*command{contextCommand(), mcpCommand(), configCommand(), uiCommand(), doctorCommand(), updateCommand()}, app.SelfCommands(root),
	)
	return root
}

// call is a command's run, with a client of the local node.
type call struct {
	*app.Call
	client *client.Client
}

func online(run func(*call) (result, error)) func(*app.Call) (result, error) {
	return func(c *app.Call) (result, error) {
		node, err := openClient(c.StateDir())
		if err != nil {
			return result{}, err
		}
		// The connection ends with the process.
		defer node.Release()
		return run(&call{c, node})
	}
}

func text(name, usage string, aliases ...string) cli.Flag {
	return &cli.StringFlag{Name: name, Usage: usage, Aliases: aliases}
}

var toggle = app.Toggle

func duration(name, usage, otherwise string) cli.Flag {
	return &cli.DurationFlag{Name: name, Usage: usage, DefaultText: otherwise}
}

func count(name, usage, otherwise string) cli.Flag {
	return &cli.UintFlag{Name: name, Usage: usage, DefaultText: otherwise}
}

func envFlag() cli.Flag {
	return &cli.StringFlag{Name: "env", Aliases: []string{"e"}, EnvVars: []string{"MESHCTL_ENV"}, Usage: "work in `ENV` instead of the selected workspace"}
}

// inside is the workspace of a command that acts inside one.
func (c *call) inside() *client.Workspace {
	if ref := c.String("env"); ref != "" {
		return c.client.Workspace(ref)
	}
	return c.client.Workspace(client.Bound(".").Id)
}

// ofRun is the workspace of an agent's run, if one is named.
func (c *call) ofRun(id string) *client.Workspace {
	if id == "" {
		return c.inside()
	}
	return c.client.OfRun(id)
}

// named is the workspace of a command whose first argument names one.
func (c *call) named() *client.Workspace {
	if c.Arg(0) != "" {
		return c.client.Workspace(c.Arg(0))
	}
	return c.inside()
}

// span is a duration flag as the API takes it: nil if it was not given.
func (c *call) span(name string) *durationpb.Duration {
	if !c.IsSet(name) {
		return nil
	}
	return durationpb.New(c.Duration(name))
}

// interruptible returns a context that ends at Ctrl-C, for a command that has something to undo.
func (c *call) interruptible() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(c.Ctx(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}

func (c *call) warnIfStale(stale bool) {
	if stale {
		c.Warn("no leader answered, so this is the local copy and may be stale")
	}
}

func views[From, To any](items []From, view func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = view(item)
	}
	return converted
}

func moment(t *timestamppb.Timestamp) *time.Time {
	if t == nil {
		return nil
	}
	return new(t.AsTime())
}

func ago(t *time.Time) string {
	if t == nil {
		return ""
	}
	return humanize.Time(*t)
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func when(condition bool, word string) string {
	if condition {
		return word
	}
	return ""
}

// none is the Data of a command that has nothing to report.
type none struct{}
