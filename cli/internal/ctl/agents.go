package ctl

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/providers"
	"github.com/meshd-project/meshd/mesh/client"
)

func runFlags() flags {
	return flags{
		envFlag(), text("provider", "use `NAME`: claude, codex, or another of `meshctl agent providers`"), text("acp-command", "use the ACP agent that `COMMAND` starts"),
		text("model", "use the provider's `MODEL`"), text("effort", "think with `EFFORT`, such as low or high"), text("cwd", "work in `DIR`"),
		text("approval", "need none for `MODE`: read-only (reading), default (also edits and commands) or full"), duration("timeout", "end it after working for `DURATION`", "30m"),
		&cli.StringSliceFlag{Name: "attach", Usage: "give it the local `FILE`; may be repeated"},
		&cli.StringFlag{Name: "notify", EnvVars: []string{"MESHCTL_NOTIFY"}, Usage: "run `COMMAND` in the workspace when it waits or ends"},
		toggle("continue", "go on with your latest conversation in the workspace", "c"), text("resume", "go on with the conversation `ID`"),
	}
}

func agentCommand() *command {
	return &command{Name: "agent", Usage: "hand tasks to coding agents inside workspaces", Sub: []*command{
		{
			Name: "run", Args: "PROMPT", Usage: "start a run and follow it; - reads the prompt from stdin, and Ctrl-C leaves it running", Run: online(runAgent),
			Example: "meshctl agent run 'make the tests pass'\nmeshctl agent run --fork 3 --detach 'speed up the parser'",
			Flags: append(runFlags(), toggle("detach", "print its id and return at once", "d"), text("key", "a second call with this `KEY` gives the same run"),
				count("fork", "run it in `N` new forks, spread over the hosts, and return at once", "none")),
		},
		{Name: "chat", Usage: "talk with an agent in this terminal", Example: "meshctl agent chat --continue", Flags: runFlags(), Run: online(chat)},
		{
			Name: "list", Usage: "list runs, newest first", Example: "meshctl agent list --state waiting", Run: online(listRuns),
			Flags: flags{text("env", "only in `ENV`", "e"), text("state", "only in `STATE`"), text("provider", "only those of `NAME`"), text("member", "only those that `NAME` has started"), count("limit", "the newest `N`", "50")},
		},
		{
			Name: "output", Args: "RUN", Usage: "show what a run has done", Example: "meshctl agent output RUN --follow",
			Flags: flags{toggle("follow", "go on until it ends", "f"), &cli.Uint64Flag{Name: "cursor", Usage: "start at `CURSOR`, from earlier JSON output"}},
			Run:   online(func(c *call) (result, error) { return c.showRun(c.Arg(0), c.Bool("follow")) }),
		},
		{
			Name: "reply", Args: "RUN [TEXT]", Usage: "answer what a run waits for, or pass it a note", Example: "meshctl agent reply RUN --allow\nmeshctl agent reply RUN --deny 'use the staging database'",
			Flags: flags{toggle("allow", "approve it"), toggle("deny", "refuse it")}, Run: online(replyToRun),
		},
		{Name: "cancel", Args: "RUN", Usage: "end a run and all its processes", Example: "meshctl agent cancel RUN", Run: online(func(c *call) (result, error) {
			run, err := c.ofRun(c.Arg(0)).Agents.Cancel(c.Ctx(), &api.RunReply{Run: c.Arg(0)})
			return app.Say(viewRun(run), "the run has ended as %s", run.GetState().Word()), err
		})},
		{Name: "undo", Args: "RUN", Usage: "put the workspace back as it was before a run; every process ends", Example: "meshctl agent undo RUN", Run: online(undoRun)},
		{
			Name: "providers", Usage: "show which agents a workspace has, and their models", Example: "meshctl agent providers --install claude", Run: online(listProviders),
			Flags: flags{envFlag(), text("install", "install `NAME` first")},
		},
		{Name: "login", Args: "PROVIDER", Usage: "store a key or a token, from stdin or a prompt, for all the workspaces that you use", Example: "meshctl agent login claude", Run: online(logIn)},
	}}
}

type runView struct {
	Id, Conversation, State, Env, Provider, Member, Prompt string
	Question                                               *questionView
	Text, Summary, Failure, Checkpoint                     string
	Usage                                                  usageView
	CreatedAt, EndedAt                                     *time.Time
}

type questionView struct {
	Id, Text string
	Approval bool
	Options  []string
}

type usageView struct {
	InputTokens, OutputTokens int64
	Cost                      float64
}

func viewRun(r *api.Run) runView {
	v := runView{
		Id: r.GetId(), Conversation: r.GetConversation(), State: r.GetState().Word(), Env: r.GetEnvName(), Provider: r.GetRequest().GetProvider(), Member: r.GetMember(),
		Prompt: r.GetRequest().GetPrompt(), Text: r.GetText(), Summary: r.GetSummary(), Failure: r.GetFailure(), Checkpoint: r.GetCheckpoint(),
		Usage: usageView{r.GetUsage().GetInputTokens(), r.GetUsage().GetOutputTokens(), r.GetUsage().GetCost()}, CreatedAt: moment(r.GetCreatedAt()), EndedAt: moment(r.GetEndedAt()),
	}
	if q := r.GetQuestion(); q != nil {
		v.Question = &questionView{q.GetId(), q.GetText(), q.GetApproval(), q.GetOptions()}
	}
	return v
}

func (c *call) runRequest() (r *api.RunRequest, err error) {
	r = &api.RunRequest{
		Provider: c.String("provider"), AcpCommand: c.String("acp-command"), Model: c.String("model"), Effort: c.String("effort"), Dir: c.String("cwd"),
		Limit: c.span("timeout"), Key: c.String("key"), Conversation: c.String("resume"), Notify: c.String("notify"),
	}
	if r.Approval, err = client.ParseApproval(c.String("approval")); err != nil {
		return nil, err
	}
	for _, path := range c.StringSlice("attach") {
		if err := attach(r, path); err != nil {
			return nil, err
		}
	}
	if c.Bool("continue") {
		r.Conversation, err = c.latestConversation()
	}
	return r, err
}

func attach(r *api.RunRequest, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return client.Attach(r, f)
}

func (c *call) latestConversation() (string, error) {
	s, err := c.inside().Envs.Resolve(c.Ctx(), client.Empty)
	mesh, statusErr := c.client.Mesh.Status(c.Ctx(), client.Empty)
	if err := cmp.Or(err, statusErr); err != nil {
		return "", err
	}
	list, err := c.client.Runs(c.Ctx(), &api.RunFilter{Env: s.GetEnv().GetId(), Member: mesh.GetSelf().GetMember(), Provider: c.String("provider"), Limit: 1}, "")
	if len(list.GetItems()) == 0 {
		return "", cmp.Or(err, error(fault.New(fault.NotFound, "you have had no conversation in %s", s.GetEnv().GetName()).Fix("leave out --continue")))
	}
	return list.GetItems()[0].GetConversation(), nil
}

func runAgent(c *call) (result, error) {
	r, err := c.runRequest()
	if err != nil {
		return result{}, err
	}
	if r.Prompt = c.Arg(0); r.GetPrompt() == "-" {
		prompt, err := io.ReadAll(io.LimitReader(app.TextOf(os.Stdin), api.MaxCommand))
		if r.Prompt = string(prompt); err != nil {
			return result{}, err
		}
	}
	r.Prompt = strings.ToValidUTF8(r.GetPrompt(), "\uFFFD")
	if n := c.Uint("fork"); n > 0 {
		runs, err := c.inside().StartInForks(c.Ctx(), r, int(min(n, 1<<16)), c.report)
		if err != nil && len(runs) > 0 {
			c.Warn("only %d have started: %v", len(runs), err)
			err = nil
		}
		return runTable(runs), err
	}
	run, err := c.inside().StartRun(c.Ctx(), r)
	if err != nil || c.Bool("detach") {
		return app.Say(viewRun(run), "%s", run.GetId()), err
	}
	c.Progress(run.GetId())
	return c.showRun(run.GetId(), true)
}

func runTable(runs []*api.Run) result {
	return app.Table(views(runs, viewRun), "no runs", "RUN STATE ENV PROVIDER BY STARTED PROMPT", func(v runView) []string {
		return []string{v.Id, v.State, v.Env, v.Provider, v.Member, ago(v.CreatedAt), fmt.Sprintf("%.60s", strings.Join(strings.Fields(v.Prompt), " "))}
	})
}

func listRuns(c *call) (result, error) {
	list, err := c.client.Runs(c.Ctx(), &api.RunFilter{Env: c.String("env"), Provider: c.String("provider"), Member: c.String("member"), Limit: uint32(min(c.Uint("limit"), 1<<30))}, c.String("state"))
	if len(list.GetMissing()) > 0 {
		c.Warn("no answer from %s", strings.Join(list.GetMissing(), ", "))
	}
	return runTable(list.GetItems()), err
}

func replyToRun(c *call) (result, error) {
	answer := &api.RunReply{Run: c.Arg(0), Text: c.Arg(1)}
	if c.Bool("allow") && c.Bool("deny") {
		return result{}, fault.New(fault.Usage, "--allow and --deny conflict")
	} else if c.Bool("allow") || c.Bool("deny") {
		answer.Allow = new(c.Bool("allow"))
	}
	run, err := c.ofRun(c.Arg(0)).Agents.Reply(c.Ctx(), answer)
	return app.Say(viewRun(run), "the run is %s", run.GetState().Word()), err
}

func undoRun(c *call) (result, error) {
	w := c.ofRun(c.Arg(0))
	page, err := w.Agents.Read(c.Ctx(), &api.RunCursor{Run: c.Arg(0), MaxBytes: 1})
	if err != nil {
		return result{}, err
	}
	if page.GetRun().GetCheckpoint() == "" {
		return result{}, fault.New(fault.Conflict, "the run has not started, so there is nothing to undo")
	}
	undo, err := w.History.Restore(c.Ctx(), &api.CheckpointName{Name: page.GetRun().GetCheckpoint()})
	return app.Say(struct{ Undo checkpointView }{viewCheckpoint(undo)}, "the workspace is as it was before the run; `meshctl env restore %s %s` brings back all that came after", w.Ref(), undo.GetName()), err
}

func listProviders(c *call) (result, error) {
	w := c.inside()
	if name := c.String("install"); name != "" {
		c.Progress("installing " + name)
		if err := w.Install(c.Ctx(), name); err != nil {
			return result{}, err
		}
	}
	type provider struct {
		Name                string
		Installed, LoggedIn bool
		Models              []string
		Install, Failure    string
	}
	list, err := w.Agents.Providers(c.Ctx(), client.Empty)
	items := views(list.GetItems(), func(s *api.ProviderStatus) provider {
		p, _ := providers.Find(s.GetName())
		return provider{s.GetName(), s.GetInstalled(), s.GetLoggedIn(), append([]string{}, s.GetModels()...), p.Install, s.GetFailure()}
	})
	yes := map[bool]string{true: "yes", false: "no"}
	return app.Table(items, "", "NAME INSTALLED LOGGED-IN MODELS", func(p provider) []string {
		return []string{p.Name, yes[p.Installed], yes[p.LoggedIn], cmp.Or(p.Failure, strings.Join(p.Models, " "), when(!p.Installed && p.Install != "", "to install: "+p.Install))}
	}), err
}

func logIn(c *call) (result, error) {
	p, err := providers.Find(c.Arg(0))
	if err != nil {
		return result{}, err
	}
	if len(p.Keys) == 0 {
		return result{}, fault.New(fault.Invalid, "meshd does not know where %s takes its key from", p.Name).Fix("use `meshctl secret set VARIABLE --host HOST --everywhere`")
	}
	value, err := c.readSecret("the key for " + p.Name + when(p.Protocol == providers.Claude, ", or a token from `claude setup-token`"))
	if err != nil {
		return result{}, err
	}
	status, err := c.client.LogIn(c.Ctx(), p, value)
	return app.Say(viewSecret(status), "%s is logged in, in all the workspaces that you use; they see only a placeholder in $%s", p.Name, status.GetSecret().GetName()), err
}

func browserCommand() *command {
	return &command{
		Name: "browser", Usage: "start Chromium in a workspace, and print where to watch and drive it", Example: "meshctl env create web --image browser && meshctl browser", Flags: flags{envFlag()},
		Run: online(func(c *call) (result, error) {
			b, err := c.inside().Browser(c.Ctx())
			return result{Data: b, Text: app.Columns([]string{"watch and drive", b.URL}, []string{"DevTools", b.DevTools})}, err
		}),
	}
}
