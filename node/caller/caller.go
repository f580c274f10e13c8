// Package caller carries who is calling from the router to the services.
package caller

import (
	"context"

	"github.com/meshd-project/meshd/mesh/api"
)

// Caller is the node whose key a call came under. Nothing in a request changes it.
type Caller struct {
	ID string
	// Node is nil for a voter that was removed and has yet to hand over.
	Node *api.Node
	// Env is the workspace that a routed call was admitted to.
	Env *api.Env
}

// Member is the name of the calling member.
func (c Caller) Member() string { return c.Node.GetMember() }

type key struct{}

// With attaches the caller.
func With(ctx context.Context, c Caller) context.Context { return context.WithValue(ctx, key{}, c) }

// From returns the caller of a call that the router has admitted.
func From(ctx context.Context) Caller {
	c, _ := ctx.Value(key{}).(Caller)
	return c
}
