//go:build !linux

package daemon

import "github.com/meshd-project/meshd/cli/internal/app"

func hostCommands() []*app.Command { return nil }
