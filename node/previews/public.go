package previews

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/mholt/acmez/v3"
	"go.uber.org/zap"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// publicPause is how often the public listeners are brought in line with the directory, besides by Prepare.
const publicPause = 2 * time.Second

// Run keeps a host listening to the internet for just as long as it has public previews, until ctx ends.
func (e *Edge) Run(ctx context.Context) {
	for failure := ""; e.DialHere != nil; {
		if err := e.fitListeners(); err == nil {
			failure = ""
		} else if err.Error() != failure {
			failure = err.Error()
			slog.Warn("cannot serve a public preview", "error", err)
		}
		select {
		case <-beat.Next(publicPause):
		case <-ctx.Done():
			return
		}
	}
}

func (e *Edge) fitListeners() (err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	public := e.Directory.Public(e.Directory.Self().GetId())
	for port, server := range e.funnels {
		if !slices.ContainsFunc(public, func(p *api.Preview) bool { return p.GetFunnelPort() == port }) {
			_ = server.Close()
			delete(e.funnels, port)
		}
	}
	if !slices.ContainsFunc(public, func(p *api.Preview) bool { return p.GetDomain() != "" }) {
		e.domains.stop()
		e.domains = nil
	}
	for _, p := range public {
		err = cmp.Or(err, e.listenFor(p))
	}
	return err
}

// listenFor needs the mutex.
func (e *Edge) listenFor(p *api.Preview) (err error) {
	switch port := p.GetFunnelPort(); {
	case e.ctx.Err() != nil:
	case p.GetDomain() != "" && e.domains == nil:
		e.domains, err = e.listenForDomains()
	case port != 0 && e.funnels[port] == nil && e.Tailnet != nil:
		l, err := e.Tailnet.Funnel(port, e.tailnetTLS())
		if err != nil {
			return fault.New(fault.NotAllowed, "the tailnet does not let %s use Funnel on port %d: %v", e.Directory.Self().GetName(), port, err).
				Fix("give it the funnel attribute in the tailnet's policy, or give the preview a domain")
		}
		var at atomic.Uint32
		e.funnels[port] = e.serve(l, func(r *http.Request) (*visit, error) { return e.findOnFunnel(r, port, &at) })
	}
	return err
}

// findOnFunnel remembers in at the tailnet port of the preview that it last found, which spares each request a search.
func (e *Edge) findOnFunnel(r *http.Request, port uint32, at *atomic.Uint32) (*visit, error) {
	if env, p := e.Directory.AtPort(at.Load()); p.GetFunnelPort() != port || !e.hosts(env) {
		for _, p := range e.Directory.Public(e.Directory.Links.Self) {
			if p.GetFunnelPort() == port {
				at.Store(p.GetTailnetPort())
			}
		}
	}
	env, p := e.Directory.AtPort(at.Load())
	if p.GetFunnelPort() != port || !e.hosts(env) || hostname(r) != e.tailnetName() {
		return nil, errNoPreview
	}
	return &visit{env: env, preview: p, origin: e.publicOrigin, public: true, sharedJar: true}, nil
}

func (e *Edge) hosts(env *api.Env) bool {
	return env != nil && env.GetNode() == e.Directory.Self().GetId()
}

// publicOrigin is empty for a preview that is not public.
func (e *Edge) publicOrigin(env *api.Env, p *api.Preview) string {
	switch {
	case p.GetDomain() != "":
		return "https://" + p.GetDomain()
	case p.GetFunnelPort() != 0:
		return withPort(e.Directory.Roster().Node(env.GetNode()).GetPreviewOrigin(), p.GetFunnelPort())
	}
	return ""
}

// domains is the listener for previews with a domain, and their certificates.
type domains struct {
	server *http.Server
	cache  *certmagic.Cache
	magic  *certmagic.Config
}

func (d *domains) stop() {
	if d != nil {
		_ = d.server.Close()
		d.cache.Stop()
	}
}

func (e *Edge) listenForDomains() (*domains, error) {
	addr := cmp.Or(e.Config.DomainListen, ":443")
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fault.New(fault.Setup, "%s cannot serve domains: %v", e.Directory.Self().GetName(), err).Fix("free the port, or start its meshd with another --domain-listen")
	}
	host, port, _ := net.SplitHostPort(addr)
	number, _ := strconv.Atoi(port)
	d := &domains{}
	d.cache = certmagic.NewCache(certmagic.CacheOptions{Logger: zap.NewNop(), GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return d.magic, nil }})
	d.magic = certmagic.New(d.cache, certmagic.Config{
		Logger: zap.NewNop(), Storage: &certmagic.FileStorage{Path: e.Directory.Dir.Join("acme")}, OCSP: certmagic.OCSPConfig{DisableStapling: true},
		OnDemand: &certmagic.OnDemandConfig{DecisionFunc: func(_ context.Context, name string) error {
			if env, _ := e.Directory.AtDomain(name); !e.hosts(env) {
				return errNoPreview
			}
			return nil
		}},
	})
	// The challenge is answered on the same port, so port 80 stays closed.
	ca := cmp.Or(e.Config.ACMEServer, certmagic.LetsEncryptProductionCA)
	d.magic.Issuers = []certmagic.Issuer{certmagic.NewACMEIssuer(d.magic, certmagic.ACMEIssuer{
		Logger: zap.NewNop(), CA: ca, TestCA: ca, Agreed: true, DisableHTTPChallenge: true, ListenHost: host, AltTLSALPNPort: number,
	})}
	settings := &tls.Config{NextProtos: []string{"h2", "http/1.1", acmez.ACMETLS1Protocol}, GetCertificate: d.magic.GetCertificate}
	d.server = e.serve(tls.NewListener(l, settings), func(r *http.Request) (*visit, error) {
		env, p := e.Directory.AtDomain(hostname(r))
		if !e.hosts(env) {
			return nil, errNoPreview
		}
		return &visit{env: env, preview: p, origin: e.publicOrigin, public: true}, nil
	})
	return d, nil
}

// prepare returns once a preview's first viewer would have nothing to wait for.
func (e *Edge) prepare(ctx context.Context, p *api.Preview) error {
	e.mu.Lock()
	err := e.listenFor(p)
	d := e.domains
	e.mu.Unlock()
	if err != nil {
		return err
	}
	if e.Tailnet != nil && e.secure() {
		if _, err := e.Tailnet.Certificate(ctx, e.tailnetName()); err != nil {
			return fault.New(fault.Setup, "the tailnet has not issued a certificate for %s: %v", e.tailnetName(), err).Fix("try again later")
		}
	}
	if p.GetDomain() != "" && d != nil {
		if err := d.magic.ObtainCertSync(ctx, p.GetDomain()); err != nil {
			return fault.New(fault.Setup, "no certificate was issued for %s: %v", p.GetDomain(), err).
				Fix("point the domain at %s, and let the internet reach its port 443", e.Directory.Self().GetName())
		}
	}
	return nil
}
