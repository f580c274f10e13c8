//go:build linux

package proc

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	passwdFile = "/etc/passwd"
	groupFile  = "/etc/group"
)

// User is an account in the workspace.
type User struct {
	Name, Home string
	UID, GID   int
	Groups     []uint32
}

// Accounts finds users and their environments, and notices when either changes.
type Accounts struct {
	Spawner *Spawner
	// ImageUser, ImageDir and ImageEnv are the image's settings.
	ImageUser, ImageDir string
	ImageEnv            Env
	// Project, if there is one, has its own, which come first.
	Project atomic.Pointer[api.Project]

	mu     sync.Mutex
	users  stamped[map[string]*User]
	logins sync.Map
}

// stamped is a value that was derived from files, and is good while they stay as they were.
type stamped[T any] struct {
	stamp string
	value T
}

func stampOf(paths ...string) string {
	stamp := make([]byte, 0, 24*len(paths))
	for _, path := range paths {
		var s unix.Stat_t
		_ = unix.Stat(path, &s)
		for _, n := range []int64{s.Ctim.Nano(), s.Size, int64(s.Ino)} {
			for shift := 0; shift < 64; shift += 8 {
				stamp = append(stamp, byte(n>>shift))
			}
		}
	}
	return string(stamp)
}

// User finds NAME, UID or either with :GROUP. The empty name is the workspace's own user.
func (a *Accounts) User(name string) (*User, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if stamp := stampOf(passwdFile, groupFile); stamp != a.users.stamp {
		a.users = stamped[map[string]*User]{stamp, map[string]*User{}}
	}
	spec := cmp.Or(name, a.Project.Load().GetUser(), a.ImageUser, layout.User)
	if u := a.users.value[spec]; u != nil {
		return u, nil
	}
	u, err := lookup(spec)
	if err != nil && name == "" {
		return lookup("0")
	}
	if err == nil {
		a.users.value[spec] = u
	}
	return u, err
}

func lookup(spec string) (*User, error) {
	if spec == "root" {
		// It exists even in an image with no /etc/passwd.
		spec = "0"
	}
	found, err := user.GetExecUserPath(spec, &user.ExecUser{Home: "/"}, passwdFile, groupFile)
	if err != nil {
		return nil, fault.New(fault.NotFound, "the workspace has no user %.64q", spec).Fix("give one from its /etc/passwd, or root")
	}
	u := &User{Home: found.Home, UID: found.Uid, GID: found.Gid}
	for _, group := range found.Sgids {
		u.Groups = append(u.Groups, uint32(group))
	}
	if account, err := user.LookupUid(u.UID); err == nil {
		u.Name = account.Name
	}
	return u, nil
}

// StartDir is where a user's commands start.
func (a *Accounts) StartDir(u *User) string {
	for _, dir := range []string{a.Project.Load().GetDir(), a.ImageDir, u.Home} {
		if info, err := os.Stat(dir); dir != "/" && err == nil && info.IsDir() {
			return dir
		}
	}
	return "/"
}

// Abs reads a path as the user's shell would, without resolving anything in it.
func (a *Accounts) Abs(u *User, path string) string {
	switch {
	case path == "~" || strings.HasPrefix(path, "~/"):
		return strings.TrimSuffix(u.Home, "/") + cmp.Or(path[1:], "/")
	case filepath.IsAbs(path):
		return path
	case path == "" || path == ".":
		return a.StartDir(u)
	}
	return strings.TrimSuffix(a.StartDir(u), "/") + "/" + path
}
