// Package statedir says where a node keeps its state and where its socket is.
// meshd and its clients both start from here.
package statedir

import (
	"crypto/sha256"
	"encoding/hex"
	"os"
	"path/filepath"
	"runtime"
)

// EnvVar overrides the default directory for both programs.
const EnvVar = "MESHD_STATE_DIR"

const (
	system = "/var/lib/meshd"
	socket = "meshd.sock"
	// The shortest limit on a socket's path, which is macOS's.
	maxSocketPath = 103
)

// Dir is the absolute path of a node's state directory.
type Dir string

// Privileged reports whether this process can run workspaces.
func Privileged() bool { return runtime.GOOS == "linux" && os.Geteuid() == 0 }

// ForNode returns the directory that meshd uses: path or, if that is empty,
// the system's for root and the user's own for anyone else.
func ForNode(path string) (Dir, error) {
	switch {
	case path != "":
	case Privileged():
		path = system
	default:
		config, err := os.UserConfigDir()
		if err != nil {
			return "", err
		}
		path = filepath.Join(config, "meshd")
	}
	abs, err := filepath.Abs(path)
	return Dir(resolve(abs)), err
}

// resolve follows symlinks as far as the path exists and may be read, so that
// root and a user, before and after its creation, agree on one name for it.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	parent := filepath.Dir(path)
	if parent == path {
		return path
	}
	return filepath.Join(resolve(parent), filepath.Base(path))
}

// Sockets lists where a client looks for its node, in order. With no path, a
// user who has no node of their own uses the machine's.
func Sockets(path string) ([]string, error) {
	dir, err := ForNode(path)
	if err != nil {
		return nil, err
	}
	sockets := []string{dir.Socket()}
	if runtime.GOOS == "linux" && !Privileged() && (path != "" || !dir.IsMember()) {
		if path == "" {
			dir = Machine()
		}
		sockets = append(sockets, filepath.Join(dir.systemRunDir(), socket))
	}
	return sockets, nil
}

// Join returns a path inside the directory.
func (d Dir) Join(elem ...string) string {
	return filepath.Join(append([]string{string(d)}, elem...)...)
}

// Has reports whether something is inside the directory.
func (d Dir) Has(name string) bool {
	_, err := os.Stat(d.Join(name))
	return err == nil
}

// The files by which a node that is not running can be told apart.
const (
	// ViewFile holds a device's copy of the mesh's directory, and what a host has learnt other than through Raft.
	ViewFile = "view"
	RaftDir  = "raft"
	HostDir  = "host"
	// RemovedFile marks a node that the mesh has gone on without.
	RemovedFile = "removed"
)

// IsMember reports whether the directory is that of a node which has joined or founded a mesh.
func (d Dir) IsMember() bool { return (d.Has(ViewFile) || d.Has(RaftDir)) && !d.Has(RemovedFile) }

// IsDevice reports whether it has joined one as a device.
func (d Dir) IsDevice() bool { return d.IsMember() && !d.Has(RaftDir) }

// Machine is the directory of the node that root runs by default.
func Machine() Dir { return Dir(resolve(system)) }

// Key is a short name that tells this directory's node from others on the machine.
func (d Dir) Key() string {
	sum := sha256.Sum256([]byte(d))
	return hex.EncodeToString(sum[:6])
}

// RunDir holds sockets and whatever else must not outlive a boot. Its path is
// short however long the state directory's is.
func (d Dir) RunDir() string {
	switch {
	case Privileged():
		return d.systemRunDir()
	case len(d.Join("run", socket)) <= maxSocketPath:
		return d.Join("run")
	default:
		return filepath.Join(os.TempDir(), "meshd-"+d.Key())
	}
}

func (d Dir) systemRunDir() string { return "/run/meshd/" + d.Key() }

// Socket is where a node that this user starts listens.
func (d Dir) Socket() string { return filepath.Join(d.RunDir(), socket) }
