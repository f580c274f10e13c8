package front

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

func (m *mesh) Share(r *api.ShareRequest, stream grpc.ServerStreamingServer[api.ShareReply]) error {
	ctx, network := stream.Context(), m.self.Tailnet
	if network == nil || m.login() == "" {
		return fault.New(fault.Conflict, "this node is not on a tailnet by itself, or its member has no login there").Fix("serve on loopback instead")
	}
	l, err := network.Listen(fmt.Sprint(":", r.GetTailnetPort()))
	if err != nil {
		return fault.New(fault.Conflict, "%v", err).Fix("choose another port")
	}
	proxy := &httputil.ReverseProxy{FlushInterval: -1, Rewrite: func(p *httputil.ProxyRequest) {
		p.SetURL(&url.URL{Scheme: "http", Host: fmt.Sprint("127.0.0.1:", r.GetLocalPort())})
		p.Out.Header.Set("Authorization", "Bearer "+r.GetToken())
	}}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		// Any page could otherwise act with the identity of whoever views it.
		if request.Header.Get("Origin") != "" || !m.isOwnMachine(request.Context(), request.RemoteAddr) {
			http.Error(w, "this is for programs on the machines of one member, other than hosts", http.StatusForbidden)
			return
		}
		proxy.ServeHTTP(w, request)
	})}
	defer server.Close()
	go func() { _ = server.Serve(l) }()
	// The tailnet encrypts, and a certificate would put the machine's name in public logs.
	_, name, _ := strings.Cut(network.Origin(), "://")
	if err := stream.Send(&api.ShareReply{Origin: fmt.Sprint("http://", name, ":", r.GetTailnetPort())}); err != nil {
		return err
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

func (m *mesh) login() string {
	member, _ := m.dir.Roster().Member(m.dir.Self().GetMember())
	return member.GetLogin()
}

// isOwnMachine leaves hosts out, since their workspaces reach the tailnet under their identity.
func (m *mesh) isOwnMachine(ctx context.Context, addr string) bool {
	person, err := m.self.Tailnet.WhoIs(ctx, addr)
	ip, _, _ := net.SplitHostPort(addr)
	return err == nil && person.Login != "" && strings.EqualFold(person.Login, m.login()) && !slices.ContainsFunc(m.dir.Roster().Hosts(), func(host *api.Node) bool {
		return slices.ContainsFunc(host.GetAddrs(), func(own string) bool { return strings.HasPrefix(own, ip+":") })
	})
}
