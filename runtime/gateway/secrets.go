//go:build linux

package gateway

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/destination"
)

// minMasked is the length below which a value would turn up by chance, and masking it would damage downloads.
const minMasked = 8

// credentialHeaders are parts of the names of the headers that take a secret.
// Others, such as User-Agent, are ones that servers store and show.
var credentialHeaders = []string{"auth", "key", "token", "secret", "password", "credential", "cookie"}

// isFor reports whether a secret is for a name on a port. The empty name is any.
func (s Secret) isFor(name string, port uint16) bool {
	return destination.Any(s.GetHosts(), func(p destination.Pattern) bool {
		return cmp.Or(p.Port, portHTTPS) == port && (name == "" || p.HasName(name))
	})
}

func (r Rules) hasSecret(name string, port uint16) bool {
	return slices.ContainsFunc(r.Secrets, func(s Secret) bool { return s.isFor(name, port) })
}

// inject replaces placeholders in a request's headers, and returns what has to be kept out of the response.
func (g *Gateway) inject(ctx context.Context, header http.Header, to target) (used masker, err error) {
	secrets := slices.DeleteFunc(slices.Clone(g.current().Secrets), func(s Secret) bool { return !s.isFor(to.name, to.port) })
	replace := func(text string) string {
		var why error
		for _, s := range secrets {
			if !strings.Contains(text, s.Placeholder()) {
				continue
			}
			if value, err := s.Value(ctx); err != nil {
				// Another of the same name may serve.
				why = cmp.Or(why, err)
			} else {
				text, used = strings.ReplaceAll(text, s.Placeholder(), value), used.with(value)
			}
		}
		if slices.ContainsFunc(secrets, func(s Secret) bool { return why != nil && strings.Contains(text, s.Placeholder()) }) {
			err = g.refuse(to.String(), why.Error())
		}
		return text
	}
	for name, values := range header {
		if lower := strings.ToLower(name); !slices.ContainsFunc(credentialHeaders, func(part string) bool { return strings.Contains(lower, part) }) {
			continue
		}
		for i, value := range values {
			scheme, encoded, _ := strings.Cut(value, " ")
			if login, malformed := base64.StdEncoding.DecodeString(encoded); malformed != nil || !strings.EqualFold(scheme, "basic") {
				values[i] = replace(value)
			} else if filled := replace(string(login)); filled != string(login) {
				encoded = base64.StdEncoding.EncodeToString([]byte(filled))
				values[i], used = scheme+" "+encoded, used.with(encoded)
			}
		}
	}
	return used, err
}

// masker replaces values with as many asterisks, so that lengths stay right.
type masker [][]byte

func (m masker) with(value string) masker {
	if len(value) < minMasked {
		return m
	}
	return append(m, []byte(value))
}

func (m masker) text(text string) string {
	data := []byte(text)
	m.mask(data)
	return string(data)
}

// mask works in place, and returns where the start of a value that data may end in begins.
func (m masker) mask(data []byte) (safe int) {
	for _, value := range m {
		for rest, i := data, bytes.Index(data, value); i >= 0; i = bytes.Index(rest, value) {
			rest = rest[i+copy(rest[i:], bytes.Repeat([]byte("*"), len(value))):]
		}
	}
	safe = len(data)
	for _, value := range m {
		for i := max(0, len(data)-len(value)+1); i < safe; i++ {
			if bytes.HasPrefix(value, data[i:]) {
				safe = i
			}
		}
	}
	return safe
}

// masking keeps a server that repeats a request's secrets, as error messages do, from showing them to the workspace.
type masking struct {
	http.RoundTripper
	used masker
}

func (m masking) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set("Accept-Encoding", "gzip")
	response, err := m.RoundTripper.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	for _, values := range response.Header {
		for i := range values {
			values[i] = m.used.text(values[i])
		}
	}
	if response.StatusCode == http.StatusSwitchingProtocols || response.Body == http.NoBody || r.Method == http.MethodHead {
		return response, nil
	}
	body := io.Reader(response.Body)
	if response.Header.Get("Content-Encoding") == "gzip" && response.ContentLength != 0 {
		if body, err = gzip.NewReader(body); err != nil {
			return nil, errors.Join(err, response.Body.Close())
		}
		response.Header.Del("Content-Encoding")
		response.Header.Del("Content-Length")
		response.ContentLength = -1
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{&masked{from: body, masker: m.used}, response.Body}
	return response, nil
}

// masked holds back only what may be the start of a value, so events flow as they come.
type masked struct {
	from        io.Reader
	masker      masker
	held, ready []byte
	err         error
}

func (m *masked) Read(buffer []byte) (int, error) {
	for len(m.ready) == 0 && m.err == nil {
		var n int
		n, m.err = m.from.Read(buffer)
		data := append(m.held, buffer[:n]...) //nolint:gocritic // held is replaced below.
		if n = m.masker.mask(data); errors.Is(m.err, io.EOF) {
			n = len(data)
		}
		m.ready, m.held = data[:n], bytes.Clone(data[n:])
	}
	if len(m.ready) == 0 {
		return 0, m.err
	}
	n := copy(buffer, m.ready)
	m.ready = m.ready[n:]
	return n, nil
}
