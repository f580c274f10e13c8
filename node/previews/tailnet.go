package previews

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/tailnet"
)

// viewer is the local address of a connection from the tailnet, which also says who has made it.
type viewer struct {
	net.Addr
	tailnet.Person
	port uint32
}

type viewerConn struct {
	net.Conn
	viewer viewer
}

func (c viewerConn) LocalAddr() net.Addr { return c.viewer }

// listenOnTailnet has no listener for each preview, so a URL works as soon as the directory has it.
func (e *Edge) listenOnTailnet() {
	inbox := tunnel.NewInbox(&net.TCPAddr{})
	e.serve(inbox, e.findOnTailnet)
	stop := e.Tailnet.Catch(func(port uint16) func(net.Conn) {
		if env, _ := e.Directory.AtPort(uint32(port)); !e.serves(env) {
			return nil
		}
		return func(conn net.Conn) {
			from, _ := netip.ParseAddrPort(conn.RemoteAddr().String())
			person, err := e.Tailnet.WhoIs(e.ctx, from.String())
			if err != nil {
				_ = conn.Close()
				return
			}
			if conn = (viewerConn{conn, viewer{conn.LocalAddr(), person, uint32(port)}}); e.secure() {
				conn = tls.Server(conn, e.tailnetTLS())
			}
			inbox.Deliver(conn)
		}
	})
	context.AfterFunc(e.ctx, stop)
}

// serves reports whether this host answers for a workspace's tailnet ports, as it goes on doing after that has moved.
func (e *Edge) serves(env *api.Env) bool {
	return (env.GetNode() == e.Directory.Links.Self || env.Left(e.Directory.Links.Self) != nil) && e.Directory.Self() != nil
}

func (e *Edge) secure() bool {
	return strings.HasPrefix(e.Directory.Self().GetPreviewOrigin(), "https:")
}

func (e *Edge) tailnetName() string {
	_, name, _ := strings.Cut(e.Directory.Self().GetPreviewOrigin(), "://")
	return name
}

func (e *Edge) tailnetTLS() *tls.Config {
	return &tls.Config{NextProtos: []string{"h2", "http/1.1"}, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		return e.Tailnet.Certificate(hello.Context(), e.tailnetName())
	}}
}

// tailnetOrigin is empty on plain TCP.
func tailnetOrigin(host *api.Node, p *api.Preview) string {
	if host.GetPreviewOrigin() == "" {
		return ""
	}
	return withPort(host.GetPreviewOrigin(), p.GetTailnetPort())
}

func (e *Edge) findOnTailnet(r *http.Request) (*visit, error) {
	who := r.Context().Value(http.LocalAddrContextKey).(viewer)
	env, p := e.Directory.AtPort(who.port)
	// Another name here is one that some site has pointed at this host.
	if !e.serves(env) || hostname(r) != e.tailnetName() {
		return nil, errNoPreview
	}
	roster := e.Directory.Roster()
	if p.GetTo() == api.Audience_AUDIENCE_MEMBERS && !slices.ContainsFunc(roster.GetMembers(), func(m *api.Member) bool {
		return who.Login != "" && strings.EqualFold(m.GetLogin(), who.Login) && roster.MayUse(m.GetName(), env)
	}) {
		return nil, fault.New(fault.NotAllowed, "this preview is for those who may use its workspace, and the tailnet says that you are %s", cmp.Or(who.Login, "a tagged machine")).
			Fix("ask its owner to let you in or, if you are one of them, open the local URL from `meshctl preview list`")
	}
	origin := func(_ *api.Env, p *api.Preview) string { return tailnetOrigin(e.Directory.Self(), p) }
	return &visit{env: env, preview: p, origin: origin, sharedJar: true, marked: r.TLS != nil}, nil
}
