// Command meshctl works with the mesh through this machine's node.
package main

import (
	"os"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/ctl"
)

func main() { os.Exit(app.Main(ctl.Root(), os.Args)) }
