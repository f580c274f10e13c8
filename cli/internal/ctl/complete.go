package ctl

import (
	"context"
	"slices"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// completionTime is how long a press of Tab waits for the node.
const completionTime = 3 * time.Second

// completions starts no node, and has nothing to offer after an error.
func completions(stateDir, placeholder string) []string {
	node, err := client.New(stateDir)
	if err != nil {
		return nil
	}
	defer node.Close()
	ctx, cancel := context.WithTimeout(context.Background(), completionTime)
	defer cancel()
	mesh := func() *api.MeshStatus {
		s, _ := node.Mesh.Status(ctx, client.Empty)
		return s
	}
	switch placeholder {
	case "ENV":
		list, _ := node.List(ctx, false)
		return slices.Compact(slices.Sorted(slices.Values(views(list.GetItems(), func(s *api.EnvStatus) string { return s.GetEnv().GetName() }))))
	case "NODE":
		return views(mesh().GetNodes(), func(n *api.NodeStatus) string { return n.GetNode().GetName() })
	case "TEAM":
		return views(mesh().GetTeams(), (*api.Team).GetName)
	case "MEMBER":
		return views(mesh().GetMembers(), (*api.Member).GetName)
	case "PROFILE":
		list, _ := node.Mesh.ListProfiles(ctx, client.Empty)
		return views(list.GetItems(), func(p *api.ProfileList_Item) string { return p.GetProfile().GetName() })
	case "CONTEXT":
		contexts, _ := statedir.OpenContexts()
		return contexts.Names()
	case "CLIENT":
		return clientNames()
	case "CODE":
		return errorCodes()
	}
	return nil
}
