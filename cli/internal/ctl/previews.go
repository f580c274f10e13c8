package ctl

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/client"
)

func previewCommands() []*command {
	return []*command{
		{Name: "preview", Usage: "open a workspace's web servers in a browser", Sub: []*command{
			{
				Name: "add", Args: "PORT", Usage: "give a port a URL, or change who can open it", Example: "meshctl preview add 5173 --to tailnet", Run: online(addPreview),
				Flags: flags{
					envFlag(), text("to", "let `WHO` open it: members, tailnet or public"), text("domain", "serve it to the internet as `NAME`, which points at its host"),
					toggle("preserve-host", "show the server the viewer's Host and Origin instead of localhost"),
				},
			},
			{Name: "list", Usage: "list a workspace's previews", Example: "meshctl preview list", Flags: flags{envFlag()}, Run: online(listPreviews)},
			{
				Name: "remove", Args: "PORT", Usage: "take a port's URLs away", Example: "meshctl preview remove 5173", Run: online(removePreview),
				Flags: flags{envFlag(), text("domain", "take away only the domain `NAME`")},
			},
			{Name: "agents", Args: "allow|deny", Usage: "say, as an admin, whether agents may make previews public", Example: "meshctl preview agents allow", Run: online(letAgentsPublish)},
		}},
		{
			Name: "forward", Args: "PORT...", Usage: "carry TCP ports of a workspace to this machine's loopback until Ctrl-C; LOCAL:PORT chooses the local one, and 0 is any",
			Example: "meshctl forward 5432 8080:80", Flags: flags{envFlag()}, Run: online(forward),
		},
	}
}

func parsePort(text string) (uint32, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0, fault.New(fault.Usage, "%.32q is not a port", text).Fix("give a number up to 65535")
	}
	return uint32(port), nil
}

type previewView struct {
	Port                 uint32
	URL                  string `json:"Url"`
	LocalURL             string `json:"LocalUrl"`
	To, Domain, Audience string
}

func viewPreview(s *api.PreviewStatus) previewView {
	p := s.GetPreview()
	return previewView{p.GetPort(), s.GetUrl(), s.GetLocalUrl(), p.GetTo().Word(), p.GetDomain(), s.GetAudience()}
}

func addPreview(c *call) (result, error) {
	port, err := parsePort(c.Arg(0))
	if err != nil {
		return result{}, err
	}
	request, err := client.PreviewRequest(port, c.String("to"), c.String("domain"))
	if err != nil {
		return result{}, err
	}
	request.Preview.PreserveHost = c.Bool("preserve-host")
	s, err := c.inside().Previews.Add(c.Ctx(), request)
	v := viewPreview(s)
	return result{Data: v, Text: app.Say(v, "%s", v.URL).Text + app.Say(v, "opens for %s", v.Audience).Text +
		when(v.LocalURL != v.URL, app.Say(v, "on this machine: %s", v.LocalURL).Text)}, err
}

func listPreviews(c *call) (result, error) {
	list, err := c.inside().Previews.List(c.Ctx(), client.Empty)
	return app.Table(views(list.GetItems(), viewPreview), "no previews; `meshctl preview add PORT` makes one", "PORT TO URL LOCAL", func(v previewView) []string {
		return []string{fmt.Sprint(v.Port), v.To, v.URL, when(v.LocalURL != v.URL, v.LocalURL)}
	}), err
}

func removePreview(c *call) (result, error) {
	port, err := parsePort(c.Arg(0))
	if err == nil {
		_, err = c.inside().Previews.Remove(c.Ctx(), &api.PreviewRequest{Preview: &api.Preview{Port: port, Domain: c.String("domain")}})
	}
	return app.Say(struct{ Port uint32 }{port}, "removed the %s of port %d", when(c.IsSet("domain"), "domain")+when(!c.IsSet("domain"), "preview"), port), err
}

func letAgentsPublish(c *call) (result, error) {
	allowed := c.Arg(0) == "allow"
	if !allowed && c.Arg(0) != "deny" {
		return result{}, fault.New(fault.Usage, "%.32q is neither allow nor deny", c.Arg(0))
	}
	_, err := c.client.Workspace("").Previews.LetAgentsPublish(c.Ctx(), &api.Permission{Allowed: allowed})
	return app.Say(struct{ Allowed bool }{allowed}, "agents may %smake previews public", when(!allowed, "not ")), err
}

type forwardView struct {
	Local string
	Port  uint32
}

func forward(c *call) (result, error) {
	ctx, stop := c.interruptible()
	defer stop()
	w := c.inside()
	if _, err := w.Lifecycle.Wake(ctx, client.Empty); err != nil {
		return result{}, err
	}
	c.StreamJSON()
	for _, pair := range c.Args().Slice() {
		local, remote, distinct := strings.Cut(pair, ":")
		if !distinct {
			remote = local
		}
		_, badLocal := parsePort(local)
		port, err := parsePort(remote)
		if err := cmp.Or(badLocal, err); err != nil {
			return result{}, err
		}
		l, err := net.Listen("tcp", "127.0.0.1:"+local)
		if err != nil {
			return result{}, fault.New(fault.Conflict, "%v", err).Fix("choose another local port, as in `meshctl forward 0:%d`", port)
		}
		defer l.Close()
		v := forwardView{l.Addr().String(), port}
		if err := c.Started(app.Say(v, "%s leads to port %d", v.Local, port)); err != nil {
			return result{}, err
		}
		go c.carry(ctx, w, l, port)
	}
	<-ctx.Done()
	return result{Data: none{}}, nil
}

func (c *call) carry(ctx context.Context, w *client.Workspace, l net.Listener, port uint32) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			remote, err := w.Dial(ctx, fmt.Sprint("localhost:", port))
			if err != nil {
				c.Progress(fault.From(err).Error())
				_ = conn.Close()
				return
			}
			tunnel.Join(conn, remote)
		}()
	}
}
