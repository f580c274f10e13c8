//go:build linux

package journeys

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// authority is a private CA.
type authority struct {
	t    testing.TB
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
	// file is its certificate, for SSL_CERT_FILE.
	file string
}

func newAuthority(t testing.TB) *authority {
	a := &authority{t: t, file: filepath.Join(t.TempDir(), "ca.pem")}
	a.cert = &x509.Certificate{Subject: pkix.Name{CommonName: "a test's authority"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	var err error
	a.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	certificate := a.sign(a.cert)
	require.NoError(t, os.WriteFile(a.file, certificate, 0o644))
	block, _ := pem.Decode(certificate)
	a.cert, err = x509.ParseCertificate(block.Bytes)
	require.NoError(t, err)
	return a
}

func (a *authority) sign(template *x509.Certificate) []byte {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 3, 0)
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, a.key.Public(), a.key)
	require.NoError(a.t, err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func (a *authority) issuePEM(names ...string) (certificate, key []byte) {
	der, err := x509.MarshalECPrivateKey(a.key)
	require.NoError(a.t, err)
	leaf := &x509.Certificate{Subject: pkix.Name{CommonName: names[0]}, DNSNames: names, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}
	return a.sign(leaf), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})
}

func (a *authority) issue(names ...string) *tls.Config {
	pair, err := tls.X509KeyPair(a.issuePEM(names...))
	require.NoError(a.t, err)
	return &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2", "http/1.1"}}
}

func (a *authority) trusting() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(a.cert)
	return &tls.Config{RootCAs: roots}
}

// inNamespace opens a socket in a network namespace.
func inNamespace[T any](path string, open func() (T, error)) (opened T, err error) {
	var done sync.WaitGroup
	done.Go(func() {
		// The thread ends with the goroutine.
		runtime.LockOSThread()
		var ns *os.File
		if ns, err = os.Open(path); err != nil {
			return
		}
		defer ns.Close()
		if err = unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err == nil {
			opened, err = open()
		}
	})
	done.Wait()
	return opened, err
}

// The stand-in internet's addresses are from a range for documentation, which counts as public and leads nowhere.
const publicIP, otherPublicIP = "203.0.113.10", "203.0.113.11"

// internet is a LAN with a router, behind which are the test's own servers.
type internet struct {
	*lan
	ca *authority
	// router has the LAN's first address, and the public ones.
	router *machine
	// records has the address of each name.
	records sync.Map
}

func newInternet(t *testing.T) *internet {
	n := &internet{lan: newLAN(t), ca: newAuthority(t)}
	n.router = n.add("router")
	n.run("for ip in %s %s; do nsenter --net=%s ip addr add $ip dev lo; done", publicIP, otherPublicIP, n.router.netns)
	return n
}

// rack adds a machine that has a route there, a resolver on its loopback, and trust in the private CA.
func (n *internet) rack() *machine {
	m := n.add("rack")
	m.env = append(m.env, "SSL_CERT_FILE="+n.ca.file)
	n.run("nsenter --net=%s ip route add 203.0.113.0/24 via %s", m.netns, n.addr(0))
	conn, err := inNamespace(m.netns, func() (net.PacketConn, error) { return net.ListenPacket("udp", "127.0.0.53:53") })
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = conn.Close() })
	go func() { _ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(n.resolve)) }()
	return m
}

func (n *internet) resolve(w dns.ResponseWriter, query *dns.Msg) {
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	reply.RecursionAvailable = true
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
	switch ip, known := n.records.Load(strings.TrimSuffix(question.Name, ".")); {
	case !known:
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA:
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(ip.(string))}}
	case question.Qtype == dns.TypeTXT:
		reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: []string{"some text"}}}
	}
	_ = w.WriteMsg(reply)
}

func (n *internet) listen(on *machine, addr string) net.Listener {
	l, err := inNamespace(on.netns, func() (net.Listener, error) { return net.Listen("tcp4", addr) })
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = l.Close() })
	return l
}

func serveHTTP(t testing.TB, l net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.Serve(l) }()
}

// web serves some names at one of the router's addresses, on ports 80 and 443.
func (n *internet) web(ip string, handler http.Handler, names ...string) {
	for _, name := range names {
		n.records.Store(name, ip)
	}
	serveHTTP(n.t, n.listen(n.router, ip+":80"), handler)
	serveHTTP(n.t, tls.NewListener(n.listen(n.router, ip+":443"), n.ca.issue(names...)), handler)
}

// gitServer serves the repositories in a directory, to those whom admit names.
func gitServer(t testing.TB, dir string, admit func(*http.Request) (user string)) http.Handler {
	git, err := exec.LookPath("git")
	require.NoError(t, err)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user := admit(r)
		if user == "" {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		// CGI has no chunked requests.
		body, _ := io.ReadAll(r.Body)
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		(&cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=" + user}}).ServeHTTP(w, r)
	})
}

// local runs shell text on a machine itself, in its user's home.
func (m *machine) local(text string) string {
	m.t.Helper()
	return strings.TrimSuffix(m.must(m.command("bash", "-ec", text)), "\n")
}

func (m *machine) home() string { return filepath.Dir(m.dir) }
