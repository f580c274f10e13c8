// Package layout is what a host and its guests agree on about the inside of a workspace.
package layout

import (
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	// Dir holds what the host mounts into every workspace.
	Dir = "/.meshd"
	// Guest is the guest's own program.
	Guest = api.GuestProgram
	// StaticBash is where an image may have a build of its /usr/bin/bash that loads no libraries, and so starts sooner.
	StaticBash = "/usr/libexec/meshd/bash"
	// Gateway is the workspace's router and name server. The range is set
	// aside for translators like this one, so it hides no real destination.
	Gateway = "192.0.0.1"
	// Address is the workspace's own.
	Address = "192.0.0.2/29"
	// Cgroup is the cgroup v2 directory in which the guest may make children.
	Cgroup = Dir + "/cgroup"
	// Socket is abstract, so it is in the workspace's network namespace and
	// on no path that the workspace could redirect.
	Socket = "@meshd-guest"
	// User is whom commands run as, when the image has this user and names no other.
	User = "dev"
)

// Every workspace's ids 0 to IDCount-1 are the host's from FirstID on, a range
// that neither distributions nor systemd give out. It is one range for all, so
// that a copy of a disk needs no change of owners.
const (
	FirstID = 0x70000000
	IDCount = 1 << 24
)

// Bundles are where distributions keep the certificates that they trust.
var Bundles = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

// Logins are the files, within a home directory, in which coding agents keep a person's login. A copy would pass
// that on, and two copies log each other out, so checkpoints leave them out.
var Logins = []string{".claude/.credentials.json", ".codex/auth.json", ".local/share/opencode/auth.json", ".gemini/oauth_creds.json", ".config/goose/secrets.yaml"}

// Runs has the journals of agents' runs. They too stay out of checkpoints, so that undoing a run does not erase its record.
const Runs = Dir + "/runs"

// IsPersonal reports whether a path from the root, with no leading slash, is a login or a journal.
func IsPersonal(path string) bool {
	if strings.HasPrefix(path, Runs[1:]+"/") {
		return true
	}
	rest, ok := strings.CutPrefix(path, "root/")
	if inHome, isHome := strings.CutPrefix(path, "home/"); isHome {
		_, rest, ok = strings.Cut(inHome, "/")
	}
	return ok && slices.Contains(Logins, rest)
}

// HostCertificates holds those that a workspace trusts because its host does.
const HostCertificates = "/usr/local/share/ca-certificates/meshd-host.crt"
