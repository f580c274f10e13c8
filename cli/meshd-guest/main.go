//go:build linux

// Command meshd-guest is PID 1 of every workspace. meshd mounts it in; nobody runs it by hand.
package main

import (
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/guest"
	"github.com/meshd-project/meshd/runtime/guest/proc"
)

func main() {
	program := &cli.App{
		Name: "meshd-guest", Usage: "PID 1 of a meshd workspace", Version: api.Version,
		Commands: []*cli.Command{
			{
				Name: "serve", Usage: "serve the workspace to its host",
				Flags:  []cli.Flag{&cli.StringFlag{Name: "user", Usage: "the image's user"}, &cli.StringFlag{Name: "dir", Usage: "the image's working directory"}},
				Action: func(c *cli.Context) error { return guest.Serve(c.String("user"), c.String("dir")) },
			},
			{Name: api.SFTPCommand, Hidden: true, Action: func(*cli.Context) error { return guest.ServeSFTP() }},
			{Name: proc.EnvironCommand, Hidden: true, Action: func(*cli.Context) error { return guest.PrintEnviron() }},
		},
	}
	if err := program.Run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, "meshd-guest:", err)
		os.Exit(1)
	}
}
