//go:build linux

package gateway

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"net/url"
	"testing/iotest"
	"time"

	"golang.org/x/net/http/httpproxy"
)

// proxyFromEnvironment is nil if the host has no proxy. Either variable stands in for the other.
func proxyFromEnvironment() func(*url.URL) (*url.URL, error) {
	c := httpproxy.FromEnvironment()
	if c.HTTPProxy, c.HTTPSProxy = cmp.Or(c.HTTPProxy, c.HTTPSProxy), cmp.Or(c.HTTPSProxy, c.HTTPProxy); c.HTTPSProxy == "" {
		return nil
	}
	return c.ProxyFunc()
}

func (h *Host) proxyFor(t target) *url.URL {
	if h.proxy == nil {
		return nil
	}
	scheme := "https"
	if t.port == portHTTP {
		scheme = "http"
	}
	proxy, _ := h.proxy(&url.URL{Scheme: scheme, Host: t.String()})
	return proxy
}

// throughProxy opens a tunnel with CONNECT.
func throughProxy(ctx context.Context, proxy *url.URL, address string) (conn net.Conn, err error) {
	if proxy.Scheme == "https" {
		conn, err = new(tls.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "443")))
	} else {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "80")))
	}
	if err != nil {
		return nil, refusal("the host's proxy cannot be reached")
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if password, _ := proxy.User.Password(); proxy.User != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(proxy.User.Username()+":"+password)))
	}
	deadline, _ := ctx.Deadline()
	var response *http.Response
	if err = errors.Join(conn.SetDeadline(deadline), request.Write(conn)); err == nil {
		// A byte at a time, since what follows the header is the server's.
		response, err = http.ReadResponse(bufio.NewReader(iotest.OneByteReader(conn)), request) //nolint:bodyclose // Its body is the connection.
	}
	if err == nil && response.StatusCode != http.StatusOK {
		err = refusal("the host's proxy answered " + http.StatusText(response.StatusCode))
	}
	if err = errors.Join(err, conn.SetDeadline(time.Time{})); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
