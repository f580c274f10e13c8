//go:build linux

package proc

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/meshd-project/meshd/runtime/guest/output"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// loginTime bounds a start-up file that hangs.
	loginTime = 5 * time.Second
	// EnvironCommand is the guest's subcommand that prints its environment, for images with no env, which starts sooner.
	EnvironCommand = "environ"
)

// shellOwn are the variables that describe one shell rather than the user's set-up.
var shellOwn = []string{"_", "PWD", "OLDPWD", "SHLVL", "PS1", "PS2", "TERM", "PATH", "LS_COLORS", "HISTFILE"}

type login struct {
	mu  sync.Mutex
	env stamped[Env]
}

// Env is the environment of a user's commands: the image's, plus what the
// user's start-up files add. Installers such as nvm and rustup write to those,
// and running them for each command would cost more than the command. So a
// login shell is asked once, and again whenever one of the files changes.
func (a *Accounts) Env(u *User) Env {
	entry, _ := a.logins.LoadOrStore(u.UID, &login{})
	l := entry.(*login)
	l.mu.Lock()
	defer l.mu.Unlock()
	watched := []string{"/etc/profile", "/etc/profile.d", "/etc/bash.bashrc", passwdFile}
	for _, name := range []string{".profile", ".bash_profile", ".bashrc", ".nvm/alias/default", ".nvm/versions/node", "bin"} {
		watched = append(watched, filepath.Join(u.Home, name))
	}
	if stamp := stampOf(watched...); stamp != l.env.stamp {
		base := Env{"PATH=" + defaultPath, "LANG=C.UTF-8"}.With(a.ImageEnv...).With("HOME="+u.Home, "USER="+u.Name, "LOGNAME="+u.Name)
		if shell, err := Shell(base); err == nil {
			base = base.With("SHELL=" + shell)
		}
		l.env = stamped[Env]{stamp, merge(base, a.askLoginShell(u, base), filepath.Join(u.Home, ".local/bin"))}
	}
	return l.env.value
}

// Shell finds the shell that runs commands.
func Shell(env Env) (string, error) {
	if bash, err := env.LookPath("bash", "/"); err == nil {
		return bash, nil
	}
	return Env{"PATH=" + env.Get("PATH") + ":/bin"}.LookPath("sh", "/")
}

// Quickest returns the program that behaves as a shell does and starts soonest.
func Quickest(shell string) string {
	if _, err := os.Stat(layout.StaticBash); err == nil && shell == "/usr/bin/bash" {
		return layout.StaticBash
	}
	return shell
}

func (a *Accounts) askLoginShell(u *User, base Env) Env {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil
	}
	defer null.Close()
	r, w, err := output.Pipe(u.UID, u.GID, true)
	if err != nil {
		return nil
	}
	// Something that the files start may hold the pipe open, so its end is not waited for.
	said := output.Tail(r, 1<<20)
	// Interactive, because Debian's .bashrc stops early otherwise. What the files print is discarded.
	p, err := a.Spawner.Start(Command{
		Argv: []string{base.Get("SHELL"), "-l", "-i", "-c", "/usr/bin/env -0 >&3 || " + layout.Guest + " " + EnvironCommand + " >&3"},
		Env:  base, Dir: "/", User: u, Files: []*os.File{null, null, null, w},
	})
	_ = w.Close()
	if err != nil {
		return nil
	}
	defer p.Release()
	select {
	case <-p.Done:
	case <-time.After(loginTime):
		p.Kill(0)
	}
	return strings.Split(string(said()), "\x00")
}

// merge adds a login shell's variables to base. On PATH the user's additions
// come first, and the image's own entries stay, which /etc/profile discards.
func merge(base, login Env, userBin string) Env {
	image := filepath.SplitList(base.Get("PATH"))
	standard := filepath.SplitList(defaultPath + ":/usr/local/games:/usr/games")
	var path []string
	for _, entry := range append(filepath.SplitList(login.Get("PATH")), userBin) {
		if !slices.Contains(path, entry) && !slices.Contains(image, entry) && !slices.Contains(standard, entry) {
			path = append(path, entry)
		}
	}
	added := slices.DeleteFunc(login, func(pair string) bool {
		name, _, ok := strings.Cut(pair, "=")
		return !ok || name == "" || slices.Contains(shellOwn, name)
	})
	return base.With(added...).With("PATH=" + strings.Join(append(path, image...), ":"))
}
