package daemon

import (
	"context"
	_ "embed"
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/kardianos/service"
	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node"
)

// serviceRun is the subcommand that the service manager runs.
const serviceRun = "run"

// unit is the package's too, as it stands.
//
//go:embed meshd.service
var unit string

func serviceCommand() *app.Command {
	with := func(run func(*managed) (app.Result, error)) func(*app.Call) (app.Result, error) {
		return func(c *app.Call) (app.Result, error) {
			m, err := manage(c)
			if err != nil {
				return app.Result{}, err
			}
			return run(m)
		}
	}
	return &app.Command{Name: "service", Usage: "run the node under systemd, launchd or Windows, from boot or login on", Sub: []*app.Command{
		{Name: "install", Usage: "make this machine's node a service and start it, or restart the one that is there", Example: "sudo meshd up -d\nsudo meshd service install", Run: with((*managed).install)},
		{Name: "status", Usage: "say whether the service is installed and running", Example: "meshd service status", Run: with((*managed).status)},
		{
			Name: "logs", Usage: "print the end of the node's log", Example: "sudo meshd service logs -n 20", Run: showLogs,
			Flags: []cli.Flag{&cli.UintFlag{Name: "lines", Aliases: []string{"n"}, Value: 100, Usage: "the last `N` lines"}},
		},
		{Name: "uninstall", Usage: "stop the service and remove it; workspaces keep running", Example: "sudo meshd service uninstall", Run: with((*managed).uninstall)},
		{Name: serviceRun, Usage: "be the service", Hidden: true, Run: with((*managed).run)},
	}}
}

// managed is the service of one state directory.
type managed struct {
	call    *app.Call
	dir     statedir.Dir
	name    string
	service service.Service

	stop  context.CancelFunc
	ended chan error
}

func manage(c *app.Call) (m *managed, err error) {
	if runtime.GOOS == "linux" && service.Platform() != "linux-systemd" {
		return nil, fault.New(fault.Setup, "this machine does not run systemd").Fix("have its init system run `meshd up`, and stop only that process")
	}
	m = &managed{call: c, name: "meshd"}
	if m.dir, err = statedir.ForNode(c.StateDir()); err != nil {
		return nil, err
	}
	if usual, _ := statedir.ForNode(""); m.dir != usual && m.dir != statedir.Machine() {
		m.name += "-" + m.dir.Key()
	}
	own := runtime.GOOS == "darwin" || runtime.GOOS == "linux" && !statedir.Privileged() && !rootsNode(c, m.dir)
	const start = `ExecStart={{Path | cmdEscape}}{{range Arguments}} {{. | cmd}}{{end}}`
	m.service, err = service.New(m, &service.Config{
		Name: m.name, DisplayName: "meshd node", Description: "This machine's node of a mesh of workspaces.",
		Arguments: []string{"service", serviceRun, "--state-dir", string(m.dir)},
		Option: service.KeyValue{
			"UserService": own, "RunAtLoad": true, "LogDirectory": string(m.dir), "OnFailure": "restart", "OnFailureDelayDuration": "2s",
			"SystemdScript": regexp.MustCompile(`ExecStart=.*`).ReplaceAllLiteralString(unit, start),
		},
	})
	return m, err
}

type serviceView struct {
	Name               string
	Installed, Running bool
}

func (m *managed) view() serviceView {
	status, err := m.service.Status()
	return serviceView{m.name, !errors.Is(err, service.ErrNotInstalled), status == service.StatusRunning}
}

func (m *managed) status() (app.Result, error) {
	switch v := m.view(); {
	case v.Running:
		return app.Say(v, "the service %s is running", v.Name), nil
	case v.Installed:
		return app.Say(v, "the service %s is stopped; `meshd service install` starts it", v.Name), nil
	default:
		return app.Say(v, "the service %s is not installed", v.Name), nil
	}
}

func (m *managed) checkMember() error {
	if !m.dir.IsMember() {
		return fault.New(fault.Setup, "%s holds no node of a mesh", m.dir).Fix("run `meshd up -d` or `meshd join -d` first; if root did, use sudo")
	}
	return nil
}

func (m *managed) failed(verb string, err error) error {
	return fault.New(fault.Setup, "cannot %s the service %s: %v", verb, m.name, err).Fix("see `meshd service logs`; a host needs sudo, and Windows an administrator")
}

func (m *managed) install() (app.Result, error) {
	if err := m.checkMember(); err != nil {
		return app.Result{}, err
	}
	if m.view().Installed {
		// The package's own unit stays, and is overridden.
		_, _ = m.service.Stop(), m.service.Uninstall()
	}
	if err := m.service.Install(); err != nil {
		return app.Result{}, m.failed("install", err)
	}
	if _, err := offline(m.call, nil); err != nil {
		return app.Result{}, err
	}
	if err := m.service.Start(); err != nil {
		return app.Result{}, m.failed("start", err)
	}
	local := client.At(m.dir.Socket())
	defer local.Close()
	if until(func() bool {
		_, err := local.Mesh.Status(m.call.Ctx(), client.Empty)
		return err == nil
	}) != nil {
		return app.Result{}, m.failed("reach", errors.New("it does not answer"))
	}
	return m.status()
}

func (m *managed) uninstall() (app.Result, error) {
	if m.view().Installed {
		// It may be stopped already, or be the package's.
		_ = m.service.Stop()
		if err := m.service.Uninstall(); err != nil && !errors.Is(err, os.ErrNotExist) {
			return app.Result{}, m.failed("remove", err)
		}
	}
	return app.Say(serviceView{Name: m.name}, "the service %s is removed; workspaces keep running", m.name), nil
}

// serve never founds a mesh, as `up` would on a machine that has left its own.
func (m *managed) serve(ctx context.Context) error {
	if err := m.checkMember(); err != nil {
		return err
	}
	return run(ctx, m.call, node.Options{
		Dir: m.dir, Now: now, Tell: func(line string) { slog.Warn(line) },
		Ready: func(*api.Node) { _, _ = systemd.SdNotify(true, systemd.SdNotifyReady) },
	}, "")
}

func (m *managed) run() (app.Result, error) {
	if runtime.GOOS == "windows" {
		return app.Result{}, m.service.Run()
	}
	err := m.serve(m.call.Ctx())
	// Workspaces are in no unit, so systemd would wait 90 s for them and then kill them.
	if state, _ := exec.Command("systemctl", "is-system-running").Output(); string(state) == "stopping\n" && statedir.Privileged() {
		_, stopping := offline(m.call, node.StopWorkspaces)
		err = errors.Join(err, stopping)
	}
	return app.Result{}, err
}

// Start implements service.Interface, by which Windows controls a service in place of signals.
func (m *managed) Start(service.Service) error {
	var ctx context.Context
	ctx, m.stop = context.WithCancel(m.call.Ctx())
	m.ended = make(chan error, 1)
	go func() {
		err := m.serve(ctx)
		if m.ended <- err; ctx.Err() == nil && err != nil {
			os.Exit(1)
		} else if ctx.Err() == nil {
			_ = m.service.Stop()
		}
	}()
	return nil
}

// Stop implements service.Interface.
func (m *managed) Stop(service.Service) error {
	m.stop()
	return <-m.ended
}

func showLogs(c *app.Call) (app.Result, error) {
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return app.Result{}, err
	}
	log, err := os.ReadFile(dir.Join(logFile))
	if err != nil {
		return app.Result{}, fault.From(err).Fix("only a service or a node started with -d has a log, and root's takes sudo")
	}
	lines := strings.Split(strings.TrimSuffix(string(log), "\n"), "\n")
	lines = lines[uint(len(lines))-min(uint(len(lines)), c.Uint("lines")):]
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(app.Clean(strings.ReplaceAll(line, "\t", "  ")) + "\n")
	}
	return app.Result{Data: app.List[string]{Items: lines}, Text: text.String()}, nil
}
