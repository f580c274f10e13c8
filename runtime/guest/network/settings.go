//go:build linux

// Package network is the inside of a workspace's network: the files that
// programs read about it, and connections made on a client's behalf.
//
// A file that cannot be written, on a full disk for one, is left as it is. That
// must not keep the owner from getting in to mend it.
package network

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"

	"github.com/meshd-project/meshd/runtime/layout"
)

// added holds the certificates that came from the host, where update-ca-certificates keeps them in the bundle.
const added = layout.HostCertificates

func replace(path string, data []byte) {
	fresh := filepath.Join(filepath.Dir(path), ".meshd-new")
	if before, _ := os.ReadFile(path); !bytes.Equal(before, data) && os.MkdirAll(filepath.Dir(path), 0o755) == nil && os.WriteFile(fresh, data, 0o644) == nil {
		_ = os.Rename(fresh, path)
	}
}

// UseGateway makes the gateway the name server.
func UseGateway() { replace("/etc/resolv.conf", []byte("nameserver "+layout.Gateway+"\n")) }

// NameHost makes the workspace's name resolve, which sudo waits for.
func NameHost(name string) {
	const own = "127.0.1.1\t"
	before, _ := os.ReadFile("/etc/hosts")
	var hosts bytes.Buffer
	if !bytes.Contains(before, []byte("localhost")) {
		hosts.WriteString("127.0.0.1\tlocalhost\n::1\tlocalhost\n")
	}
	for line := range strings.Lines(string(before)) {
		if !strings.HasPrefix(line, own) {
			hosts.WriteString(strings.TrimSuffix(line, "\n") + "\n")
		}
	}
	hosts.WriteString(own + name + "\n")
	replace("/etc/hosts", hosts.Bytes())
}

// Trust puts a host's certificates into the system's bundle, in place of an
// earlier host's. It returns the variables for programs that have a bundle of their own.
func Trust(hosts []byte) []string {
	path := layout.Bundles[0]
	for _, candidate := range layout.Bundles {
		if resolved, err := filepath.EvalSymlinks(candidate); err == nil {
			path = resolved
			break
		}
	}
	bundle, _ := os.ReadFile(path)
	former, _ := os.ReadFile(added)
	kept := layout.Without(bundle, former)
	missing := layout.Without(hosts, kept)
	replace(path, append(kept, missing...))
	replace(added, missing)
	env := []string{"NODE_EXTRA_CA_CERTS=" + added, "DENO_CERT=" + added}
	for _, name := range []string{"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"} {
		env = append(env, name+"="+path)
	}
	return env
}
