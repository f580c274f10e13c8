package mcp

import (
	"net/http"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/meshd-project/meshd/mesh/client"
)

// NewHandler serves Streamable HTTP to whoever reaches it, so the caller has to guard it.
// The protocol's newest version has no sessions, so all clients share one bridge.
func NewHandler(c *client.Client, o Options) http.Handler {
	o.shared = true
	server := NewServer(c, o)
	return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true, MaxRequestBodyBytes: maxMessage})
}
