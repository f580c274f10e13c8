package daemon

import (
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"
	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
	containerd "github.com/meshd-project/meshd/runtime/engine/daemon"
	"github.com/meshd-project/meshd/runtime/images/debian"
)

func hostCommands() []*app.Command {
	return []*app.Command{
		{
			Name: "build-image", Args: "FILE", Usage: "build the base image as a tarball, for --base-image", Example: "sudo meshd build-image base.tar --with golang", Run: buildImage,
			Flags: []cli.Flag{
				&cli.StringSliceFlag{Name: "with", Usage: "add the Debian `PACKAGE`; may be repeated"},
				toggle("bare", "leave out the base image's own packages"), toggle("browser", "add the browser image's"),
			},
		},
		{Name: containerd.Command, Args: "ROOT RUN-DIR", Hidden: true, Run: func(c *app.Call) (app.Result, error) {
			ctx, stop := signal.NotifyContext(c.Ctx(), syscall.SIGTERM)
			defer stop()
			// Shims outlive containerd, and must not hold the pipe open.
			const ready = 3
			syscall.CloseOnExec(ready)
			return app.Result{}, containerd.Serve(ctx, c.Arg(0), c.Arg(1), os.NewFile(ready, "ready"))
		}},
	}
}

func buildImage(c *app.Call) (app.Result, error) {
	if !statedir.Privileged() {
		return app.Result{}, fault.New(fault.NotAllowed, "building an image needs root").Fix("run it with sudo")
	}
	prepareProcess()
	packages := c.StringSlice("with")
	if !c.Bool("bare") {
		packages = slices.Concat(debian.BasePackages, packages)
	}
	if c.Bool("browser") {
		packages = append(packages, debian.BrowserPackages...)
	}
	file, err := renameio.NewPendingFile(c.Arg(0), renameio.WithPermissions(0o644), renameio.WithTempDir(filepath.Dir(c.Arg(0))))
	if err != nil {
		return app.Result{}, err
	}
	defer func() { _ = file.Cleanup() }()
	scratch, err := os.MkdirTemp("/var/tmp", "meshd-image-")
	if err != nil {
		return app.Result{}, err
	}
	defer os.RemoveAll(scratch)
	ctx, stop := signal.NotifyContext(c.Ctx(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := debian.Build(ctx, packages, scratch, file, c.Progress); err != nil {
		return app.Result{}, err
	}
	return app.Say(struct{ Path string }{c.Arg(0)}, "wrote %s", c.Arg(0)), file.CloseAtomicallyReplace()
}
