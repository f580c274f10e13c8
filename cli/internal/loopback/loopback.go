// Package loopback serves HTTP to this user alone, on a port that every user and every web page can reach.
package loopback

import (
	"context"
	"crypto/subtle"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(strings.Trim(host, "[]"))
	return host == "localhost" || ip.IsLoopback()
}

// Listen takes PORT, :PORT or a loopback HOST:PORT.
func Listen(addr string) (net.Listener, error) {
	if !strings.Contains(addr, ":") {
		addr = ":" + addr
	}
	if addr[0] == ':' {
		addr = "127.0.0.1" + addr
	}
	if host, _, err := net.SplitHostPort(addr); err != nil || !isLoopback(host) {
		return nil, fault.New(fault.Usage, "%.64q is not an address on loopback", addr).Fix("write it as 127.0.0.1:PORT")
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fault.New(fault.Conflict, "%v", err).Fix("choose another port, or 0 for any")
	}
	return l, nil
}

// Serve serves until ctx ends. It refuses requests that another origin's page has made, and names that a site has pointed here.
func Serve(ctx context.Context, l net.Listener, handler http.Handler) error {
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.Host)
		if origin := r.Header.Get("Origin"); !isLoopback(host) || origin != "" && origin != "http://"+r.Host {
			http.Error(w, "requests from other sites are refused", http.StatusForbidden)
			return
		}
		handler.ServeHTTP(w, r)
	})}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// Guard lets through the requests whose bearer token is the present one.
func Guard(token func() string, handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") || given == "" || subtle.ConstantTimeCompare([]byte(given), []byte(token())) != 1 {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "the token is missing or out of date", http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(w, r)
	})
}
