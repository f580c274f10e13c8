// Command meshd runs a node of the mesh.
package main

import (
	"os"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/daemon"
)

func main() { os.Exit(app.Main(daemon.Root(), os.Args)) }
