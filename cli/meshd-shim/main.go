//go:build linux

// Command meshd-shim is containerd's shim for runc. It is the parent of a
// node's workspaces, which is what keeps them running while meshd restarts.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	_ "github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task/plugin"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/urfave/cli/v2"
)

func main() {
	program := &cli.App{
		Name: "meshd-shim", Usage: "containerd's shim for meshd's workspaces; meshd starts it",
		// The arguments are containerd's, and the shim reads them itself.
		SkipFlagParsing: true, HideHelp: true,
		Action: func(c *cli.Context) error {
			if c.NArg() == 0 {
				return cli.ShowAppHelp(c)
			}
			shim.RunShim(context.Background(), manager.NewShimManager("io.containerd.runc.v2"))
			return nil
		},
	}
	if err := program.Run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, "meshd-shim:", err)
		os.Exit(1)
	}
}
