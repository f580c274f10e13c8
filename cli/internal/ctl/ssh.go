package ctl

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/sshd"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/mesh/client"
)

func sshCommands() []*command {
	return []*command{
		{
			Name: "ssh", Args: "[ARG...]", Usage: "run ssh to a workspace, with no set-up; the arguments are ssh's", Run: online(runSSH),
			Example: "meshctl ssh -e api\nmeshctl ssh -e api -- -L 5432:localhost:5432 -N", Flags: flags{envFlag()},
		},
		{
			Name: "ssh-config", Usage: "make `ssh NAME.mesh` work, for editors, git, rsync and scp", Example: "meshctl ssh-config && ssh api.mesh",
			Flags: flags{toggle("remove", "undo it")}, Run: configureSSH,
		},
		{Name: "ssh-proxy", Args: "HOST", Usage: "serve SSH on stdin and stdout", Hidden: true, Run: online(proxySSH)},
	}
}

// selfCommand is how another program runs this one, against the same node.
func selfCommand(c *app.Call, name string) ([]string, error) {
	self, err := os.Executable()
	// A package manager's symlink outlasts the version behind it.
	if onPath, missing := exec.LookPath(os.Args[0]); missing == nil && err == nil {
		self, err = filepath.Abs(onPath)
	}
	switch {
	case err == nil && c.IsSet("context") && !c.IsSet("state-dir"):
		return []string{self, name, "--context", c.String("context")}, nil
	case err != nil || c.String("state-dir") == "":
		return []string{self, name}, err
	}
	dir, err := filepath.Abs(c.StateDir())
	return []string{self, name, "--state-dir", dir}, err
}

func writeSSHSettings(c *app.Call, included bool) (setup sshd.Setup, path string, err error) {
	proxy, err := selfCommand(c, "ssh-proxy")
	if err != nil {
		return setup, "", err
	}
	if setup, err = sshd.OpenSetup(); err == nil {
		path, err = setup.Write(proxy, included)
	}
	return setup, path, err
}

func configureSSH(c *app.Call) (result, error) {
	setup, _, err := writeSSHSettings(c, true)
	if err == nil {
		err = setup.Include(!c.Bool("remove"))
	}
	data := struct{ Path string }{setup.UserConfig()}
	if c.Bool("remove") {
		return app.Say(data, "%s no longer has workspaces", data.Path), err
	}
	return app.Say(data, "`ssh NAME.mesh` now opens the workspace NAME; one line of %s says so", data.Path), err
}

func runSSH(c *call) (result, error) {
	s, err := c.inside().Envs.Resolve(c.Ctx(), client.Empty)
	if err != nil {
		return result{}, err
	}
	_, settings, err := writeSSHSettings(c.Call, false)
	if err != nil {
		return result{}, err
	}
	ssh := exec.Command("ssh", append([]string{"-F", settings, s.GetEnv().GetName() + "." + s.GetEnv().GetOwner() + sshd.Suffix}, c.Args().Slice()...)...)
	ssh.Stdin, ssh.Stdout, ssh.Stderr = os.Stdin, os.Stdout, os.Stderr
	// Ctrl-C is ssh's to deal with.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	if err = ssh.Run(); errors.Is(err, exec.ErrNotFound) {
		return result{}, fault.New(fault.Setup, "ssh is not installed").Fix("install OpenSSH's client, or use `meshctl connect`")
	} else if err != nil && ssh.ProcessState != nil {
		err = app.Exit{Error: fault.New(fault.RemoteFailed, "ssh failed"), Code: ssh.ProcessState.ExitCode(), Quiet: true}.Err()
	}
	return result{Data: none{}}, err
}

func proxySSH(c *call) (result, error) {
	// ssh sends SIGHUP as it leaves, and may have closed its end first.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := c.interruptible()
	defer stop()
	w := c.client.Workspace(sshd.Ref(c.Arg(0)))
	if _, err := w.Lifecycle.Wake(ctx, client.Empty); err != nil {
		return result{}, err
	}
	setup, err := sshd.OpenSetup()
	if err != nil {
		return result{}, err
	}
	server := &sshd.Server{Workspace: w, Viewer: func(out io.Writer) io.Writer { return &viewer{out: out} }}
	if server.HostKey, err = setup.HostKey(); err != nil {
		return result{}, err
	}
	return result{}, server.Serve(ctx, tunnel.Over(os.Stdin, os.Stdout))
}
