package mcp

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/providers"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	providersArgs struct {
		where
		Install text `json:"install" help:"Install this provider first."`
	}
	runArgs struct {
		where
		Prompt       text   `json:"prompt" required:"true" help:"The task, with all that the agent needs to know."`
		Provider     text   `json:"provider" help:"One from agent_providers. Default: the first that is installed."`
		ACPCommand   text   `json:"acp_command" help:"A command that starts any other agent that speaks ACP."`
		Model        text   `json:"model" help:"One of the provider's models."`
		Effort       text   `json:"effort" help:"How hard it thinks, such as low or high."`
		Cwd          text   `json:"cwd" help:"The directory to work in. Default: the project's."`
		Approval     text   `json:"approval" help:"What needs none: read-only (reading), default (also edits and commands) or full (everything)."`
		TimeoutMS    number `json:"timeout_ms" help:"End it after working this long. Default: 30 minutes."`
		Attach       text   `json:"attach" help:"Files on this computer to give it, a path on each line."`
		Key          text   `json:"idempotency_key" help:"A second call with the same key returns the same run."`
		Conversation text   `json:"conversation_id" help:"Go on with this conversation."`
		Fork         number `json:"fork" help:"Run it in this many new forks of the workspace instead, spread over the hosts."`
	}
	runID struct {
		RunID text `json:"run_id" required:"true" help:"The run's id."`
	}
	runOutputArgs struct {
		runID
		Cursor text   `json:"cursor" help:"Also show what it has done, from here on: 0, or the cursor of an earlier result."`
		WaitMS number `json:"wait_ms" help:"Wait up to this long for it to end or to ask something."`
	}
	replyArgs struct {
		runID
		Decision text `json:"decision" help:"allow or deny, for an approval."`
		Text     text `json:"text" help:"The answer to a question, the reason for a denial, or a note for a run that is working."`
		Question text `json:"question_id" help:"Refuse the reply if the run has gone on to another question."`
	}
	listRunsArgs struct {
		Environment text   `json:"environment" help:"Only this workspace's. Default: all."`
		State       text   `json:"state" help:"Only those in this state, such as running or waiting."`
		Provider    text   `json:"provider" help:"Only this provider's."`
		Limit       number `json:"limit" help:"How many. Default: 20."`
	}
)

func (b *bridge) addAgentTools() {
	addIn(b, "agent_providers", adds, "List the coding agents that a workspace has, whether they are logged in, and their models.", listProviders)
	addIn(b, "agent_run", destroys, "Hand a task to a coding agent inside a workspace. It returns at once, and the run goes on if this session ends. A checkpoint is taken first.", b.startRun)
	add(b, "agent_output", reads, "Read a run's state, what it asks, and its result, or wait for one of those.", b.runOutput)
	add(b, "agent_reply", destroys, "Answer what a run waits for, or pass a note to one that is working.", b.replyToRun)
	add(b, "agent_cancel", destroys, "End a run, and every process that it has started. Its conversation can go on.", func(ctx context.Context, a *runID) (*reply, error) {
		run, err := b.client.OfRun(string(a.RunID)).Agents.Cancel(ctx, &api.RunReply{Run: string(a.RunID)})
		return say("status: %s", run.GetState().Word()), err
	})
	add(b, "agent_list", reads, "List runs, newest first.", b.listRuns)
}

func listProviders(ctx context.Context, w *client.Workspace, a *providersArgs) (*reply, error) {
	if a.Install != "" {
		if err := w.Install(ctx, string(a.Install)); err != nil {
			return nil, err
		}
	}
	list, err := w.Agents.Providers(ctx, client.Empty)
	r := &reply{}
	for _, s := range list.GetItems() {
		r.line("%s  installed=%t  logged_in=%t", s.GetName(), s.GetInstalled(), s.GetLoggedIn())
		if p, _ := providers.Find(s.GetName()); !s.GetInstalled() && p.Install != "" {
			r.text = append(r.text, "  install="+strconv.Quote(p.Install)...)
		} else if s.GetInstalled() {
			r.text = fmt.Appendf(r.text, "  models=%.2000q", strings.Join(s.GetModels(), " ")+s.GetFailure())
		}
	}
	return r, err
}

func (b *bridge) startRun(ctx context.Context, w *client.Workspace, a *runArgs) (_ *reply, err error) {
	r := &api.RunRequest{
		Prompt: string(a.Prompt), Provider: string(a.Provider), AcpCommand: string(a.ACPCommand), Model: string(a.Model), Effort: string(a.Effort),
		Dir: string(a.Cwd), Limit: durationpb.New(a.TimeoutMS.millis(0)), Key: string(a.Key), Conversation: string(a.Conversation),
	}
	if r.Approval, err = client.ParseApproval(string(a.Approval)); err != nil {
		return nil, err
	}
	for path := range strings.Lines(string(a.Attach)) {
		if err := b.attach(r, strings.TrimSpace(path)); err != nil {
			return nil, err
		}
	}
	if a.Fork == 0 {
		run, err := w.StartRun(ctx, r)
		return say("run_id: %s", run.GetId()).line("conversation_id: %s", run.GetConversation()).line("status: %s", run.GetState().Word()), err
	}
	runs, err := w.StartInForks(ctx, r, int(a.Fork.small()), func(*api.CreateEvent) {})
	result := &reply{}
	for _, run := range runs {
		result.line("run_id: %s", run.GetId()).line("conversation_id: %s", run.GetConversation()).line("environment: %s", run.GetEnvName())
	}
	if err != nil && len(runs) > 0 {
		return result.line("note: the others did not start: %v", err), nil
	}
	return result, err
}

func (b *bridge) attach(r *api.RunRequest, path string) error {
	if path == "" {
		return nil
	}
	root, name, err := b.local(text(path))
	if err != nil {
		return err
	}
	defer root.Close()
	f, err := root.Open(name)
	if err != nil {
		return err
	}
	return client.Attach(r, f)
}

func (b *bridge) runOutput(ctx context.Context, a *runOutputArgs) (*reply, error) {
	from, err := strconv.ParseUint(cmp.Or(strings.TrimSpace(string(a.Cursor)), "0"), 10, 63)
	if err != nil {
		return nil, fault.New(fault.Invalid, "%.32q is not a cursor", a.Cursor).Fix("pass the cursor of an earlier result, or 0 for the start")
	}
	page, err := b.client.OfRun(string(a.RunID)).Agents.Read(ctx, &api.RunCursor{
		Run: string(a.RunID), Cursor: from, Wait: durationpb.New(min(a.WaitMS.millis(0), b.Patience)), UntilSettled: true, MaxBytes: pageBytes / 2,
	})
	run := page.GetRun()
	r := say("status: %s", run.GetState().Word())
	if a.Cursor != "" {
		if r.events(page.GetEvents()).line("cursor: %d", page.GetCursor()); page.GetMore() {
			return r.line("next: there is more; call again with this cursor"), err
		}
	}
	if q := run.GetQuestion(); q != nil {
		kind := "question"
		if q.GetApproval() {
			kind = "approval"
		}
		r.line("question_id: %s", q.GetId()).line("%s: %s", kind, clipText(q.GetText(), pageBytes/3)).
			block("options: ", strings.Join(q.GetOptions(), " | ")).line("next: call agent_reply")
	}
	if run.Ended() {
		r.block("failure: ", clipText(run.GetFailure(), pageBytes/4)).block("text: ", clipText(run.GetText(), pageBytes*2/3)).block("changes:\n", clipText(run.GetSummary(), pageBytes/4)).
			line("usage: %s", run.GetUsage().Words()).line("conversation_id: %s", run.GetConversation()).block("undo: env_checkpoint restore ", run.GetCheckpoint())
	}
	return r, err
}

func (r *reply) events(all []*api.RunEvent) *reply {
	const shown = 1000
	for i, e := range all {
		switch kind := e.GetKind(); {
		case kind == api.RunEvent_KIND_TEXT && i > 0 && all[i-1].GetKind() == kind:
			r.text = append(r.text, e.GetText()...)
		case kind != api.RunEvent_KIND_STATE && kind != api.RunEvent_KIND_USAGE:
			limit := shown
			if kind == api.RunEvent_KIND_TEXT {
				limit = pageBytes / 2
			}
			r.line("[%s] %s", kind.Word(), clipText(e.GetText(), limit))
		}
	}
	return r
}

func (b *bridge) replyToRun(ctx context.Context, a *replyArgs) (*reply, error) {
	answer := &api.RunReply{Run: string(a.RunID), Text: string(a.Text), Question: string(a.Question)}
	if allow, known := map[text]bool{"allow": true, "deny": false}[a.Decision]; known {
		answer.Allow = &allow
	} else if a.Decision != "" {
		return nil, fault.New(fault.Invalid, "%.32q is neither allow nor deny", a.Decision)
	}
	run, err := b.client.OfRun(answer.GetRun()).Agents.Reply(ctx, answer)
	return say("status: %s", run.GetState().Word()), err
}

func (b *bridge) listRuns(ctx context.Context, a *listRunsArgs) (*reply, error) {
	list, err := b.client.Runs(ctx, &api.RunFilter{Env: string(a.Environment), Provider: string(a.Provider), Limit: cmp.Or(a.Limit.small(), 20)}, string(a.State))
	r := &reply{}
	for _, run := range list.GetItems() {
		if len(r.text) > pageBytes {
			return r.line("truncated: older ones are left out"), err
		}
		r.line("%s  status=%s  environment=%s  provider=%q  member=%q  created=%s  prompt=%.80q", run.GetId(), run.GetState().Word(), run.GetEnvName(),
			run.GetRequest().GetProvider(), run.GetMember(), run.GetCreatedAt().AsTime().Format(time.RFC3339), run.GetRequest().GetPrompt())
	}
	if len(r.text) == 0 {
		r.line("no runs")
	}
	return r.block("note: no answer from ", strings.Join(list.GetMissing(), ", ")), err
}
