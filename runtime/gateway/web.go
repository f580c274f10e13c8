//go:build linux

package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

const (
	headerTime = 30 * time.Second
	idleTime   = time.Minute
)

var quiet = log.New(io.Discard, "", 0)

type routeKey struct{}

// transports returns one that dials for itself, and one for plain HTTP that hands the request to the host's proxy.
func (g *Gateway) transports() (direct, proxied *http.Transport) {
	routeOf := func(ctx context.Context) route { return ctx.Value(routeKey{}).(route) }
	direct = &http.Transport{ForceAttemptHTTP2: true, DisableCompression: true, IdleConnTimeout: idleTime, TLSHandshakeTimeout: dialTime, MaxIdleConnsPerHost: 16}
	proxied = direct.Clone()
	direct.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		conn, _, err := g.dial(ctx, network, routeOf(ctx).target)
		return conn, err
	}
	proxied.Proxy = func(r *http.Request) (*url.URL, error) { return routeOf(r.Context()).proxy, nil }
	return direct, proxied
}

// serveHTTP makes a connection's requests itself. With a name in to, that is the one from the TLS hello.
func (g *Gateway) serveHTTP(ctx context.Context, f *flow, conn net.Conn, to target) {
	inbox := tunnel.NewInbox(conn.LocalAddr())
	var requests sync.WaitGroup
	server := &http.Server{
		ReadHeaderTimeout: headerTime, IdleTimeout: idleTime, ErrorLog: quiet, BaseContext: func(net.Listener) context.Context { return ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			defer requests.Done()
			g.relayRequest(w, r, f, to)
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				_ = inbox.Close()
			}
		},
	}
	if to.name != "" {
		conn = tls.Server(conn, &tls.Config{
			NextProtos:     []string{"h2", "http/1.1"},
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return g.host.authority.issue(to.name) },
		})
	}
	go inbox.Deliver(conn)
	_ = server.Serve(inbox)
	requests.Wait()
}

func (g *Gateway) relayRequest(w http.ResponseWriter, r *http.Request, f *flow, to target) {
	ctx, host, scheme := r.Context(), strings.ToLower(strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")), "https"
	switch _, err := netip.ParseAddr(host); {
	case r.Method == http.MethodConnect || r.Method == http.MethodTrace || to.name != "" && host != to.name:
		http.Error(w, "meshd: "+g.refuse(host, "it is not a plain request to the host that the connection was made to").Error(), http.StatusMisdirectedRequest)
		return
	case to.name != "":
	case err == nil || host == "":
		scheme = "http"
	default:
		to, scheme = target{name: host, port: to.port}, "http"
	}
	way, err := g.route(ctx, "tcp", to)
	var used masker
	if err == nil && scheme == "https" {
		used, err = g.inject(ctx, r.Header, to)
	}
	fail := func(w http.ResponseWriter, _ *http.Request, err error) {
		status := http.StatusBadGateway
		if errors.As(err, new(refusal)) {
			status = http.StatusForbidden
		}
		// An error may quote what the server sent.
		http.Error(w, "meshd: "+used.text(err.Error()), status)
	}
	if err != nil {
		fail(w, r, err)
		return
	}
	g.follow(ctx, f, way)
	proxy := httputil.ReverseProxy{
		Transport: g.direct, ErrorHandler: fail, ErrorLog: quiet, BufferPool: tunnel.Buffers{},
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = scheme, to.String(), p.In.URL.RawQuery
			if way.proxy != nil && scheme == "http" {
				// A proxy goes by this header, so it has to be what was checked.
				p.Out.Host = strings.TrimSuffix(to.String(), ":80")
			}
		},
	}
	if way.proxy != nil && scheme == "http" {
		proxy.Transport = g.proxied
	}
	if len(used) > 0 {
		proxy.Transport = masking{g.direct, used}
	}
	proxy.ServeHTTP(w, r.WithContext(context.WithValue(ctx, routeKey{}, way)))
}
