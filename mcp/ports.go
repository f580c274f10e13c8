package mcp

import (
	"context"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	exposeArgs struct {
		where
		Port   number `json:"port" required:"true" help:"The port that the server listens on in the workspace. localhost is fine."`
		Domain text   `json:"domain" help:"Serve it to the internet under this domain, which has to point at the host. Needs an admin's permission."`
		To     text   `json:"to" help:"Who can open it: members (the default: those who may use the workspace), tailnet, or public, which needs an admin's permission."`
	}
	unexposeArgs struct {
		where
		Port   number `json:"port" required:"true" help:"The port."`
		Domain text   `json:"domain" help:"Take away only this domain, and keep the preview for members."`
	}
)

func (b *bridge) addPortTools() {
	addIn(b, "port_expose", adds, "Get a URL at which the user can open a web server that runs in the workspace.", exposePort)
	addIn(b, "port_unexpose", destroys, "Take a port's URL away.", unexposePort)
	addIn(b, "port_list", reads, "List the workspace's exposed ports and their URLs.", listPorts)
}

func exposePort(ctx context.Context, w *client.Workspace, a *exposeArgs) (*reply, error) {
	request, err := client.PreviewRequest(a.Port.small(), string(a.To), string(a.Domain))
	if err != nil {
		return nil, err
	}
	request.ByAgent = true
	s, err := w.Previews.Add(ctx, request)
	r := say("port %d exposed: %s", a.Port, s.GetUrl())
	if domain := s.GetPreview().GetDomain(); domain != "" {
		r.text = append(r.text, " (domain: "+domain+")"...)
	}
	if r.line("opens for: %s", s.GetAudience()); s.GetLocalUrl() != s.GetUrl() {
		r.line("on the user's machine: %s", s.GetLocalUrl())
	}
	return r, err
}

func unexposePort(ctx context.Context, w *client.Workspace, a *unexposeArgs) (*reply, error) {
	_, err := w.Previews.Remove(ctx, &api.PreviewRequest{Preview: &api.Preview{Port: a.Port.small(), Domain: string(a.Domain)}})
	if a.Domain != "" {
		return say("port %d unexposed", a.Port).line("note: only the domain; it is still open to members"), err
	}
	return say("port %d unexposed", a.Port), err
}

func listPorts(ctx context.Context, w *client.Workspace, _ *where) (*reply, error) {
	list, err := w.Previews.List(ctx, client.Empty)
	r := &reply{}
	for _, s := range list.GetItems() {
		r.line("port %d: %s", s.GetPreview().GetPort(), s.GetUrl())
	}
	if len(r.text) == 0 {
		r.line("no ports exposed")
	}
	return r, err
}
