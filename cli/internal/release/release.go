// Package release installs a signed release. It runs the scripts that a release comes with
// for a first install, so that there is one way for each platform to check and replace programs.
package release

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// key is the public key that signed this release. Release builds set it at link time.
var key string

//go:embed install.sh install.ps1
var scripts embed.FS

// Install puts the release at a URL or in a folder into dir, and returns its version.
func Install(ctx context.Context, source, keyFile, dir string) (string, error) {
	if key == "" && keyFile == "" {
		return "", fault.New(fault.Usage, "this meshctl was built from source, so it knows no release key").Fix("give the key with --key, or use `make install`")
	}
	if exec.CommandContext(ctx, "dpkg-query", "--search", filepath.Join(dir, "meshctl")).Run() == nil {
		return "", fault.New(fault.Conflict, "meshd was installed from a package").Fix("install the new .deb with apt")
	}
	name, runner := "install.sh", []string{"sh"}
	if runtime.GOOS == "windows" {
		name, runner = "install.ps1", []string{"powershell", "-NoProfile", "-ExecutionPolicy", "Bypass", "-File"}
	}
	scratch, err := os.MkdirTemp("", "meshd-update-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	script, _ := scripts.ReadFile(name)
	if err := os.WriteFile(filepath.Join(scratch, name), bytes.Replace(script, []byte("@KEY@"), []byte(key), 1), 0o600); err != nil {
		return "", err
	}
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, runner[0], append(runner[1:], filepath.Join(scratch, name), source, dir)...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "MESHD_RELEASE_KEY="+keyFile), &said
	out, err := cmd.Output()
	// The scripts' first line is "installed VERSION in DIR".
	if words := strings.Fields(string(out)); err == nil && len(words) > 1 {
		return words[1], nil
	}
	return "", fault.New(fault.Setup, "%s", cmp.Or(strings.ReplaceAll(strings.TrimSpace(said.String()), "\n", "; "), "the installer did not run: "+fmt.Sprint(err)))
}
