package daemon

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node"
	"github.com/meshd-project/meshd/node/config"
)

// serving is what a node says once it serves.
type serving struct {
	Name, Role, Member, StateDir string
	Pid                          int
}

func (s serving) result() app.Result {
	return app.Say(s, "%s is up, as a %s of %s", s.Name, s.Role, s.Member)
}

// start is both up and join.
func start(c *app.Call) (app.Result, error) {
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return app.Result{}, err
	}
	given, err := inviteText(c)
	if err != nil {
		return app.Result{}, err
	}
	if c.Bool("detach") && !isDetached() {
		return detach(c, dir, given)
	}
	o := node.Options{
		Dir: dir, Member: cmp.Or(c.String("member"), loginName()), Device: c.Bool("device"), Peers: c.StringSlice("peer"),
		Server: app.Optional(c, "server", c.Bool), Private: app.Optional(c, "private", c.Bool), AuthKey: strings.TrimSpace(os.Getenv(authKeyVar)), Now: now,
		LeaveIdle: c.Duration("leave-idle"),
	}
	parent := newParent(c)
	o.Tell = parent.tell
	o.Ready = func(self *api.Node) {
		parent.ready(serving{self.GetName(), self.GetRole().Word(), self.GetMember(), string(dir), os.Getpid()})
	}
	return app.Result{}, parent.fail(run(c.Ctx(), c, o, given))
}

func run(ctx context.Context, c *app.Call, o node.Options, given string) (err error) {
	prepareProcess()
	// No child is to see these.
	_, _ = os.Unsetenv(inviteVar), os.Unsetenv(authKeyVar)
	lock, err := config.Lock(o.Dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	if o.Config, err = config.Load(o.Dir); err != nil {
		return err
	}
	stored := o.Config
	if c.Command.Name == "join" {
		if err := readInvite(c, &o, given); err != nil {
			return err
		}
	}
	if err := applyFlags(c, &o.Config); err != nil {
		return err
	}
	o.Settings = describeSettings(c, stored, o.Config)
	slog.SetDefault(slog.New(slog.NewTextHandler(logWriter(o.Dir, isDetached() || c.Command.Name == serviceRun), nil)))
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err = node.Run(ctx, o); err != nil {
		slog.Error("the node has failed", "error", err)
	}
	return err
}

// describeSettings says what each setting is, and why.
func describeSettings(c *app.Call, stored, used config.Config) (all []*api.Setting) {
	before, after := stored.Fields(), used.Fields()
	for _, key := range config.Keys() {
		s := &api.Setting{Name: key, Value: strings.Trim(string(after[key]), `"`), Source: c.Source(strings.ReplaceAll(key, "_", "-"))}
		switch {
		case s.GetSource() != "":
		case before[key] != nil:
			s.Source = config.File
		case after[key] != nil && key != "name":
			s.Source = "this start"
		default:
			s.Source = "default"
		}
		all = append(all, s)
	}
	return all
}

func inviteText(c *app.Call) (string, error) {
	switch {
	case c.Arg(0) == "" || isDetached():
		return os.Getenv(inviteVar), nil
	case c.Arg(0) != "-":
		return c.Arg(0), nil
	}
	text, err := io.ReadAll(io.LimitReader(app.TextOf(os.Stdin), invite.MaxLength+1))
	return string(text), err
}

func readInvite(c *app.Call, o *node.Options, given string) (err error) {
	if strings.TrimSpace(given) == "" {
		return fault.New(fault.InviteInvalid, "joining takes an invite, and none was given").Fix("ask a member to run `meshctl invite`")
	}
	if (c.Bool("tailnet") || c.IsSet("login-server")) && !strings.Contains(given, "_") && len(given) < 256 {
		o.HostName = strings.TrimSpace(given)
		return nil
	}
	if o.Invite, err = invite.Parse(given); err == nil {
		o.Config.Tailnet, o.Config.LoginServer = o.Invite.GetTailnet(), o.Invite.GetLoginServer()
	}
	return err
}

// applyFlags lays flags and variables over the stored settings, and fills in the defaults that are remembered.
func applyFlags(c *app.Call, settings *config.Config) (err error) {
	for name, field := range map[string]*string{
		"name": &settings.Name, "listen": &settings.Listen, "login-server": &settings.LoginServer, "storage": &settings.Storage,
		"domain-listen": &settings.DomainListen, "acme-server": &settings.ACMEServer, "metrics": &settings.Metrics,
	} {
		if c.IsSet(name) {
			*field = c.String(name)
		}
	}
	for name, field := range map[string]*config.Duration{"hold-ttl": &settings.HoldTTL, "hold-idle": &settings.HoldIdle, "checkpoint-every": &settings.CheckpointEvery} {
		if c.IsSet(name) {
			*field = config.Duration(c.Duration(name))
		}
	}
	if c.IsSet("tailnet") || c.String("login-server") != "" {
		settings.Tailnet = c.Bool("tailnet") || !c.IsSet("tailnet")
	}
	for name, field := range map[string]*int{"preview-port": &settings.PreviewPort, "max-runs": &settings.MaxRuns} {
		if c.IsSet(name) {
			*field = c.Int(name)
		}
	}
	if c.IsSet("base-image") {
		if settings.BaseImage, err = baseImage(c.String("base-image")); err != nil {
			return err
		}
	}
	if uid, err := strconv.Atoi(os.Getenv("SUDO_UID")); err == nil && uid != 0 && statedir.Privileged() {
		settings.Operator = uid
	}
	if settings.Name == "" {
		machine, _ := os.Hostname()
		machine, _, _ = strings.Cut(machine, ".")
		settings.Name = nameOr(machine, "node")
	}
	return settings.Check()
}

// baseImage makes a file's path absolute, which is also what tells it from a reference.
func baseImage(given string) (string, error) {
	info, err := os.Stat(given)
	switch {
	case err == nil && info.Mode().IsRegular():
		return filepath.Abs(given)
	case err == nil, filepath.IsAbs(given), strings.HasPrefix(given, "."), strings.Contains(given, ".tar"), strings.HasSuffix(given, ".tgz"):
		return "", fault.New(fault.FileNotFound, "there is no file %s for the base image", given).Fix("check the path, or make one with `make image`")
	}
	return given, nil
}

func loginName() string {
	name := os.Getenv("SUDO_USER")
	if u, err := user.Current(); name == "" && err == nil {
		name = u.Username
	}
	return nameOr(name, "admin")
}

func nameOr(text, otherwise string) string {
	if name := fault.Slug(text); fault.CheckName("", name) == nil {
		return name
	}
	return otherwise
}
