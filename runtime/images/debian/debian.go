//go:build linux

// Package debian builds a root file system from Debian's packages with
// mmdebstrap, so that the default image needs no registry.
package debian

import (
	"bufio"
	"context"
	_ "embed"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

const suite = "trixie"

// BasePackages make up the base image.
var BasePackages = []string{
	"python3", "python3-pip", "python3-venv", "python3-dev", "python-is-python3", "nodejs", "npm",
	"build-essential", "pkgconf", "git", "curl", "ca-certificates", "openssh-client", "rsync",
	"vim", "less", "ripgrep", "procps", "sudo", "unzip", "xz-utils", "netbase",
}

// BrowserPackages are what the browser image has besides.
var BrowserPackages = []string{"chromium", "tigervnc-standalone-server", "novnc", "openbox", "fonts-liberation", "fonts-noto-color-emoji"}

//go:embed customize.sh
var customize string

// Build writes a tarball of a root with the given packages. It works under
// scratch, which it leaves empty, and needs root.
func Build(ctx context.Context, packages []string, scratch string, tarball io.Writer, progress func(string)) error {
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		return fault.New(fault.Setup, "mmdebstrap, which builds the base image, is not installed").
			Fix("run `sudo apt install mmdebstrap debian-archive-keyring`, or start meshd with --base-image")
	}
	if err := os.RemoveAll(scratch); err != nil {
		return err
	}
	if err := os.MkdirAll(scratch, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	cmd := exec.CommandContext(ctx, "mmdebstrap", "--mode=root", "--variant=apt", "--format=tar",
		"--include="+strings.Join(append([]string{"passwd", "bash-static"}, packages...), ","), `--customize-hook=chroot "$1" env -u TMPDIR sh -c "$CUSTOMIZE"`,
		"--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-include=/usr/share/doc/*/copyright",
		"--dpkgopt=path-exclude=/usr/share/locale/*/LC_MESSAGES/*", suite, "-")
	cmd.Env, cmd.Stdout = append(os.Environ(), "TMPDIR="+scratch, "CUSTOMIZE="+customize), tarball
	// In namespaces of its own, it leaves no mount or process however it ends.
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	messages, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	var cause, previous string
	for lines := bufio.NewScanner(messages); lines.Scan(); {
		if step, ok := strings.CutPrefix(lines.Text(), "I: "); ok && strings.HasSuffix(step, "...") {
			progress(strings.TrimSuffix(step, "..."))
		} else if cause == "" && strings.HasPrefix(lines.Text(), "E: ") {
			cause = previous + " " + lines.Text()
		}
		previous = lines.Text()
	}
	if err := cmd.Wait(); err != nil {
		return fault.New(fault.Setup, "building the base image failed (%v) %s", err, cause).
			Fix("check that this machine reaches a Debian mirror and has debian-archive-keyring, or start meshd with --base-image")
	}
	return nil
}
