package sshd

import (
	"bytes"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/kballard/go-shellquote"
	"golang.org/x/crypto/ssh"

	"github.com/meshd-project/meshd/cli/internal/userfile"
)

// Suffix ends the host names that are workspaces: NAME.mesh, or NAME.OWNER.mesh.
const Suffix = ".mesh"

// Setup is the user's SSH directory.
type Setup struct{ dir string }

// OpenSetup finds it.
func OpenSetup() (Setup, error) {
	home, err := os.UserHomeDir()
	return Setup{filepath.Join(home, ".ssh")}, err
}

// UserConfig is the file that ssh reads.
func (s Setup) UserConfig() string { return filepath.Join(s.dir, "config") }

func (s Setup) own(name string) string { return filepath.Join(s.dir, "meshd", name) }

// HostKey is made at first use. The server runs on this machine, so the key never leaves it.
func (s Setup) HostKey() (ssh.Signer, error) {
	stored, err := os.ReadFile(s.own("host_key"))
	if errors.Is(err, fs.ErrNotExist) {
		_, key, _ := ed25519.GenerateKey(nil)
		var block *pem.Block
		if block, err = ssh.MarshalPrivateKey(key, ""); err == nil {
			stored = pem.EncodeToMemory(block)
			err = userfile.Write(s.own("host_key"), stored)
		}
	}
	if err != nil {
		return nil, err
	}
	return ssh.ParsePrivateKey(stored)
}

// quoted is a path as ssh's config takes it.
func quoted(path string) string { return `"` + filepath.ToSlash(path) + `"` }

// Write stores the settings that lead NAME.mesh to a command, and returns their file. Unless
// they are the ones for Include, they get a file of their own, and change where no other ssh goes.
func (s Setup) Write(proxy []string, included bool) (string, error) {
	key, err := s.HostKey()
	if err != nil {
		return "", err
	}
	// ssh hands the command to a shell, with the host's name as it was typed, or as a submodule's URL has it.
	command, host := shellquote.Join(proxy...), "'%h'"
	if runtime.GOOS == "windows" {
		command, host = `"`+strings.Join(proxy, `" "`)+`"`, "%h"
	}
	literal := strings.NewReplacer("%", "%%").Replace
	settings := fmt.Sprintf(`# Written by meshctl ssh-config.
Host *%s "!*'*"
  ProxyCommand %s %s
  User %s
  HostKeyAlias meshd
  UserKnownHostsFile %s
  StrictHostKeyChecking yes
  UpdateHostKeys no
  CheckHostIP no
  Compression no
`, Suffix, literal(command), host, OwnUser, literal(quoted(s.own("known_hosts"))))
	path := s.own("config")
	if !included {
		path += fmt.Sprintf("-%.6x", sha256.Sum256([]byte(command)))
	}
	return path, errors.Join(
		userfile.Write(s.own("known_hosts"), append([]byte("meshd "), ssh.MarshalAuthorizedKey(key.PublicKey())...)),
		userfile.Write(path, []byte(settings)))
}

// Include makes the user's config read those settings, or no longer. The line goes first, since ssh takes the first value that it finds.
func (s Setup) Include(wanted bool) error {
	before, err := userfile.Read(s.UserConfig())
	if err != nil {
		return err
	}
	line, end := "Include "+quoted(s.own("config")), "\n"
	if bytes.Contains(before, []byte("\r\n")) {
		end = "\r\n"
	}
	// ssh cannot read a byte-order mark anywhere, so one that is there is not kept.
	rest, after := bytes.TrimPrefix(before, []byte("\uFEFF")), []byte(nil)
	if wanted {
		after = append(after, line+end...)
	}
	for other := range bytes.Lines(rest) {
		if string(bytes.TrimSpace(other)) != line {
			after = append(after, other...)
		}
	}
	if bytes.Equal(before, after) {
		return nil
	}
	return userfile.Write(s.UserConfig(), after)
}

// Ref is the workspace that a host name stands for.
func Ref(host string) string {
	name := strings.TrimSuffix(strings.ToLower(host), Suffix)
	if name, owner, ok := strings.Cut(name, "."); ok {
		return owner + "/" + name
	}
	return name
}
