package client

import (
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// PreviewRequest reads a preview as users give it. With no audience, one that exists keeps its own.
func PreviewRequest(port uint32, to, domain string) (*api.PreviewRequest, error) {
	audiences := []string{api.Audience_AUDIENCE_MEMBERS.Word(), api.Audience_AUDIENCE_TAILNET.Word(), api.Audience_AUDIENCE_PUBLIC.Word()}
	audience := api.Audience(slices.Index(audiences, to))
	switch {
	case to == "":
		audience = api.Audience_AUDIENCE_MEMBERS
	case audience < 0:
		return nil, fault.Unknown(fault.Invalid, "audience", to, audiences, "use members, tailnet or public")
	case domain != "" && audience != api.Audience_AUDIENCE_PUBLIC:
		return nil, fault.New(fault.Invalid, "a preview with a domain is public").Fix("leave out the domain, or the audience")
	}
	return &api.PreviewRequest{Preview: &api.Preview{Port: port, To: audience, Domain: domain}, KeepAudience: to == ""}, nil
}
