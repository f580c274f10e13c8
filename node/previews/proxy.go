package previews

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

func hostname(r *http.Request) string { return strings.ToLower((&url.URL{Host: r.Host}).Hostname()) }

// withPort writes an origin as browsers do.
func withPort(base string, port uint32) string {
	if port == 443 && strings.HasPrefix(base, "https:") || port == 80 && strings.HasPrefix(base, "http:") {
		return base
	}
	return fmt.Sprint(base, ":", port)
}

// inside is a preview's origin as its own server has it.
func inside(p *api.Preview) string { return withPort("http://localhost", p.GetPort()) }

// splitOrigin cuts a URL after its origin.
func splitOrigin(address string) (origin, rest string) {
	_, after, _ := strings.Cut(address, "://")
	if i := strings.IndexAny(after, "/?#"); i >= 0 {
		return address[:len(address)-len(after)+i], after[i:]
	}
	return address, ""
}

func (e *Edge) handle(w http.ResponseWriter, r *http.Request, find finder) {
	v, err := e.visitOf(r, find)
	if err != nil {
		explain(w, err)
		return
	}
	if !v.guard(w, r) {
		return
	}
	// A WebSocket or an event stream ends with its viewer's right to it.
	ctx, leave := e.Directory.While(r.Context(), func() error {
		now, err := e.visitOf(r, find)
		if err == nil && now.env.GetId() != v.env.GetId() {
			return errNoPreview
		}
		return err
	})
	defer leave()
	proxy := httputil.ReverseProxy{
		Transport: e.transport, BufferPool: tunnel.Buffers{}, ErrorLog: quiet, Rewrite: v.rewrite,
		ModifyResponse: func(response *http.Response) error {
			v.rewriteResponse(response.Header)
			v.protect(r, response.Header)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			explain(w, v.unavailable(cmp.Or(context.Cause(ctx), err)))
		},
	}
	proxy.ServeHTTP(w, r.WithContext(ctx))
}

// rewrite makes the request look like one to localhost, which is all that
// development servers accept, with every header that names the host agreeing.
func (v *visit) rewrite(p *httputil.ProxyRequest) {
	out := p.Out
	out.URL.Scheme, out.URL.Host, out.URL.RawQuery = "http", v.target, p.In.URL.RawQuery
	out.URL.Path = strings.TrimPrefix(out.URL.Path, v.prefix)
	if !v.preview.GetPreserveHost() {
		for _, name := range []string{"Origin", "Referer"} {
			if origin, rest := splitOrigin(out.Header.Get(name)); v.own[origin] != nil {
				out.Header.Set(name, inside(v.own[origin])+rest)
			}
		}
	}
	p.SetXForwarded()
	scheme, host, _ := strings.Cut(v.seen, "://")
	out.Host = host
	out.Header.Set("X-Forwarded-Host", host)
	out.Header.Set("X-Forwarded-Proto", scheme)
	if v.sharedJar {
		takeCookies(out.Header, v.env.GetId())
	}
}

// rewriteResponse turns localhost back into what the viewer knows.
func (v *visit) rewriteResponse(header http.Header) {
	for _, name := range []string{"Location", "Content-Location", "Access-Control-Allow-Origin"} {
		origin, rest := splitOrigin(header.Get(name))
		if origin == "" {
			continue
		}
		for _, loopback := range []string{"//127.0.0.1", "//[::1]", "//0.0.0.0"} {
			origin = strings.Replace(origin, loopback, "//localhost", 1)
		}
		for _, p := range v.env.GetPreviews() {
			if outside := v.origin(v.env, p); origin == inside(p) && outside != "" {
				header.Set(name, outside+rest)
			}
		}
	}
	giveCookies(header, v.env.GetId(), v.sharedJar)
	if v.sharedJar {
		// These would act on every workspace that has the name.
		header.Del("Clear-Site-Data")
		header.Del("Strict-Transport-Security")
	}
}
