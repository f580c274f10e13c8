//go:build linux

package journeys

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"
	"tailscale.com/net/netns"
	"tailscale.com/tsnet"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/logger"

	"github.com/meshd-project/meshd/mesh/api/tunnel"
)

type dialer func(ctx context.Context, network, address string) (net.Conn, error)

// dialLocalhost takes every name for loopback, as browsers do those under localhost.
func dialLocalhost(ctx context.Context, network, address string) (net.Conn, error) {
	_, port, _ := net.SplitHostPort(address)
	return new(net.Dialer).DialContext(ctx, network, "127.0.0.1:"+port)
}

// joinTailnet adds a machine that has nothing of meshd. It belongs to the same person as the machine called like, if one is named.
func joinTailnet(t testing.TB, control *testcontrol.Server, name string, like ...string) *tsnet.Server {
	netns.SetEnabled(false)
	server := &tsnet.Server{Dir: t.TempDir(), Hostname: name, ControlURL: control.HTTPTestServer.URL, AuthKey: tailnetKey, UserLogf: logger.Discard}
	t.Cleanup(func() { _ = server.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	status, err := server.Up(ctx)
	require.NoError(t, err)
	for _, other := range control.AllNodes() {
		if len(like) > 0 && other.Hostinfo.Hostname() == like[0] {
			self := control.Node(status.Self.PublicKey)
			self.User = other.User
			control.UpdateNode(self)
		}
	}
	return server
}

// giveCertificate puts one where a tailnet node keeps those that it has been issued.
func giveCertificate(m *machine, ca *authority) {
	name, dir := m.name+".test.ts.net", filepath.Join(m.dir, "tailnet", "certs")
	certificate, key := ca.issuePEM(name)
	require.NoError(m.t, os.MkdirAll(dir, 0o700))
	require.NoError(m.t, os.WriteFile(filepath.Join(dir, name+".crt"), certificate, 0o600))
	require.NoError(m.t, os.WriteFile(filepath.Join(dir, name+".key"), key, 0o600))
}

// visitor is an HTTP client that is no browser.
type visitor struct {
	t testing.TB
	http.Client
}

func newVisitor(t testing.TB, dial dialer, trust *tls.Config) *visitor {
	transport := &http.Transport{DialContext: dial, TLSClientConfig: trust, MaxIdleConnsPerHost: 64}
	t.Cleanup(transport.CloseIdleConnections)
	return &visitor{t, http.Client{Transport: transport, Timeout: time.Minute}}
}

// do takes headers as "Name: value", and returns status zero if there was no response.
func (v *visitor) do(method, url string, headers ...string) (status int, text string) {
	request, err := http.NewRequest(method, url, nil)
	require.NoError(v.t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	response, err := v.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	all, err := io.ReadAll(response.Body)
	require.NoError(v.t, err)
	return response.StatusCode, string(all)
}

func (v *visitor) status(url string, headers ...string) int {
	status, _ := v.do(http.MethodGet, url, headers...)
	return status
}

func (v *visitor) await(status int, url string) {
	v.t.Helper()
	for deadline := time.Now().Add(40 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		got, text := v.do(http.MethodGet, url)
		if got == status {
			return
		}
		require.True(v.t, time.Now().Before(deadline), "waiting for %d from %s, not %d: %s", status, url, got, text)
	}
}

// browser is a tab of headless Chromium.
type browser struct {
	t   testing.TB
	ctx context.Context
}

// newBrowser starts one on this machine or, given a dial, on that network.
func newBrowser(t testing.TB, dial dialer) *browser {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.NoSandbox, chromedp.IgnoreCertErrors, chromedp.WSURLReadTimeout(time.Minute),
		// By default it dies with the thread that starts it, and inNamespace ends threads.
		chromedp.ModifyCmdFunc(func(*exec.Cmd) {}), chromedp.Env("HOME="+t.TempDir()))
	if dial != nil {
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasSuffix(r.URL.Hostname(), ".test.ts.net") {
				w.WriteHeader(http.StatusBadGateway)
			} else if r.Method != http.MethodConnect {
				(&httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}).ServeHTTP(w, r)
			} else if server, err := dial(r.Context(), "tcp", r.Host); err == nil {
				conn, _, _ := http.NewResponseController(w).Hijack()
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
				tunnel.Join(conn, server)
			}
		}))
		t.Cleanup(proxy.Close)
		options = append(options, chromedp.ProxyServer(proxy.URL))
	}
	ctx, stopProgram := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx, chromedp.WithErrorf(logger.Discard))
	t.Cleanup(func() {
		_ = chromedp.Cancel(ctx)
		closeTab()
		stopProgram()
	})
	require.NoError(t, chromedp.Run(ctx))
	return &browser{t, ctx}
}

func (b *browser) run(actions ...chromedp.Action) error {
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	return chromedp.Run(ctx, actions...)
}

func (b *browser) open(url string) {
	b.t.Helper()
	require.NoError(b.t, b.run(chromedp.Navigate(url)))
}

func (b *browser) tryEval(script string) (text string, err error) {
	err = b.run(chromedp.Evaluate("(async () => String(await ("+script+")))()", &text, func(p *runtime.EvaluateParams) *runtime.EvaluateParams { return p.WithAwaitPromise(true) }))
	return text, err
}

func (b *browser) eval(script string) string {
	b.t.Helper()
	text, err := b.tryEval(script)
	require.NoError(b.t, err, script)
	return text
}

func (b *browser) awaitText(want string) {
	b.t.Helper()
	for deadline := time.Now().Add(40 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		text, _ := b.tryEval("document.body.innerText")
		if strings.Contains(text, want) {
			return
		}
		require.True(b.t, time.Now().Before(deadline), "waiting for %q in:\n%s", want, text)
	}
}
