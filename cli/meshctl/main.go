// Command meshctl works with the mesh through this machine's node.
package main

import (
	"os"
	"runtime/debug"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/ctl"
)

func main() {
	// Most commands then end before their first collection.
	debug.SetGCPercent(400)
	os.Exit(app.Main(ctl.Root(), os.Args))
}
