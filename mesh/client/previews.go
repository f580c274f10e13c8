package client

import (
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// PreviewRequest reads a preview as users give it. With no audience, one that exists keeps its own.
func PreviewRequest(port uint32, to, domain string) (*api.PreviewRequest, error) {
	audience, err := parseWord("audience", to, api.Audience_name, api.Audience.Word)
	switch {
	case err != nil:
		return nil, err
	case audience == nil:
		audience = new(api.Audience_AUDIENCE_MEMBERS)
	case domain != "" && *audience != api.Audience_AUDIENCE_PUBLIC:
		return nil, fault.New(fault.Invalid, "a preview with a domain is public").Fix("leave out the domain, or the audience")
	}
	return &api.PreviewRequest{Preview: &api.Preview{Port: port, To: *audience, Domain: domain}, KeepAudience: to == ""}, nil
}
