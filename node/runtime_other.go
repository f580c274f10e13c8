//go:build !linux

package node

import (
	"context"
	"os"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/previews"
	"github.com/meshd-project/meshd/node/secrets"
)

// Only Linux has workspaces, so every node elsewhere is a device.
type hostRuntime struct{}

func (*node) checkRuntime() error                           { return nil }
func (*node) openRuntime(context.Context) error             { return nil }
func (*node) attachRuntime(*secrets.Keeper, *previews.Edge) {}

// StopWorkspaces has only the socket's directory to remove.
func StopWorkspaces(dir statedir.Dir) error { return os.RemoveAll(dir.RunDir()) }

func (*node) hosted() []*api.EnvStatus { return nil }

func checkHost(statedir.Dir) []fault.Finding { return nil }
