package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/coder/acp-go-sdk"

	"github.com/meshd-project/meshd/mesh/api"
)

// maxAnswer bounds the text that is collected for the end of a turn.
const maxAnswer = 1 << 20

// acpAgent speaks the Agent Client Protocol. It offers no files or terminals: the agent is in the workspace, and has its own.
type acpAgent struct {
	Options
	l    Listener
	conn *acp.Connection

	mu      sync.Mutex
	session acp.SessionId
	// live is false while an earlier conversation is being replayed.
	live   bool
	answer strings.Builder
	calls  map[acp.ToolCallId]*acpCall
	cost   float64
}

// acpCall is what the updates of a tool call have said so far.
type acpCall struct {
	kind                 acp.ToolKind
	title, command, path string
	told                 bool
}

func newACP(o Options, stdin io.Writer, stdout io.Reader, l Listener) *acpAgent {
	a := &acpAgent{Options: o, l: l, session: acp.SessionId(o.Session), calls: map[acp.ToolCallId]*acpCall{}}
	a.conn = connect(stdin, stdout, a.notified, a.asked)
	return a
}

func (a *acpAgent) Open(ctx context.Context) ([]string, error) {
	hello, err := request[acp.InitializeResponse](ctx, a.conn, acp.AgentMethodInitialize, acp.InitializeRequest{
		ProtocolVersion: acp.ProtocolVersionNumber, ClientInfo: &acp.Implementation{Name: "meshd", Version: api.Version},
	})
	if err != nil {
		return nil, err
	}
	var opened acp.NewSessionResponse
	switch {
	case a.Session == "":
		opened, err = request[acp.NewSessionResponse](ctx, a.conn, acp.AgentMethodSessionNew, acp.NewSessionRequest{Cwd: a.Dir, McpServers: []acp.McpServer{}})
		a.mu.Lock()
		a.session = opened.SessionId
		a.mu.Unlock()
	case hello.AgentCapabilities.LoadSession:
		var loaded acp.LoadSessionResponse
		loaded, err = request[acp.LoadSessionResponse](ctx, a.conn, acp.AgentMethodSessionLoad, acp.LoadSessionRequest{SessionId: a.session, Cwd: a.Dir, McpServers: []acp.McpServer{}})
		opened.ConfigOptions = loaded.ConfigOptions
	default:
		err = errors.New("this agent cannot take a conversation up again once its process has ended")
	}
	if err != nil {
		return nil, err
	}
	models, err := a.choose(ctx, opened.ConfigOptions, acp.SessionConfigOptionCategoryModel, a.Model)
	if err == nil {
		_, err = a.choose(ctx, opened.ConfigOptions, acp.SessionConfigOptionCategoryThoughtLevel, a.Effort)
	}
	return models, err
}

// choose sets one of the session's options, if a value is wanted, and returns the values that there are.
func (a *acpAgent) choose(ctx context.Context, options []acp.SessionConfigOption, category acp.SessionConfigOptionCategory, wanted string) (values []string, err error) {
	i := slices.IndexFunc(options, func(o acp.SessionConfigOption) bool {
		return o.Select != nil && o.Select.Category != nil && *o.Select.Category == category
	})
	if i < 0 && wanted != "" {
		return nil, fmt.Errorf("this agent offers no choice of %s", category)
	} else if i < 0 {
		return nil, nil
	}
	var choices []acp.SessionConfigSelectOption
	if all := options[i].Select.Options; all.Ungrouped != nil {
		choices = *all.Ungrouped
	} else if all.Grouped != nil {
		for _, group := range *all.Grouped {
			choices = append(choices, group.Options...)
		}
	}
	for _, choice := range choices {
		values = append(values, string(choice.Value))
	}
	if wanted != "" {
		_, err = request[json.RawMessage](ctx, a.conn, acp.AgentMethodSessionSetConfigOption, acp.SetSessionConfigOptionRequest{
			ValueId: &acp.SetSessionConfigOptionValueId{SessionId: a.session, ConfigId: options[i].Select.Id, Value: acp.SessionConfigValueId(wanted)},
		})
	}
	return values, err
}

func (a *acpAgent) Turn(ctx context.Context, prompt string) (string, error) {
	a.mu.Lock()
	a.live = true
	a.answer.Reset()
	clear(a.calls)
	a.mu.Unlock()
	a.l.Session(string(a.session))
	ended, err := request[acp.PromptResponse](ctx, a.conn, acp.AgentMethodSessionPrompt, acp.PromptRequest{SessionId: a.session, Prompt: []acp.ContentBlock{acp.TextBlock(prompt)}})
	if ended.Usage != nil {
		a.l.Used(&api.Usage{InputTokens: ended.Usage.TotalTokens - ended.Usage.OutputTokens, OutputTokens: ended.Usage.OutputTokens})
	}
	if err == nil && ended.StopReason != acp.StopReasonEndTurn {
		err = fmt.Errorf("the agent has stopped early: %s", ended.StopReason)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.answer.String(), err
}

// Steer is not in the protocol.
func (*acpAgent) Steer(context.Context, string) bool { return false }

func (a *acpAgent) Interrupt(ctx context.Context) {
	a.mu.Lock()
	session := a.session
	a.mu.Unlock()
	_ = a.conn.SendNotification(ctx, acp.AgentMethodSessionCancel, acp.CancelNotification{SessionId: session})
}

func (a *acpAgent) notified(method string, raw json.RawMessage) {
	u := decode[acp.SessionNotification](raw).Update
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case method != acp.ClientMethodSessionUpdate:
	case u.UsageUpdate != nil && u.UsageUpdate.Cost != nil && u.UsageUpdate.Cost.Currency == "USD":
		if added := u.UsageUpdate.Cost.Amount - a.cost; a.live && added > 0 {
			a.l.Used(&api.Usage{Cost: added})
		}
		a.cost = u.UsageUpdate.Cost.Amount
	case !a.live:
	case u.AgentMessageChunk != nil && u.AgentMessageChunk.Content.Text != nil:
		if a.l.Event(api.RunEvent_KIND_TEXT, u.AgentMessageChunk.Content.Text.Text); a.answer.Len() < maxAnswer {
			a.answer.WriteString(u.AgentMessageChunk.Content.Text.Text)
		}
	case u.ToolCall != nil || u.ToolCallUpdate != nil:
		// The two have the same fields, and in an update all are optional.
		update := decode[struct{ Update acp.ToolCallUpdate }](raw).Update
		a.answer.Reset()
		if status, _ := update.Status.Value(); status == acp.ToolCallStatusCompleted || status == acp.ToolCallStatusFailed {
			a.tell(a.merge(update))
			a.tellOutput(update)
		} else if call := a.merge(update); status == acp.ToolCallStatusInProgress {
			a.tell(call)
		}
	}
}

// merge needs the mutex, as the two below do.
func (a *acpAgent) merge(update acp.ToolCallUpdate) *acpCall {
	call := cmp.Or(a.calls[update.ToolCallId], &acpCall{})
	a.calls[update.ToolCallId] = call
	kind, _ := update.Kind.Value()
	title, _ := update.Title.Value()
	input, _ := update.RawInput.Value()
	call.kind, call.title, call.command = cmp.Or(kind, call.kind), cmp.Or(title, call.title), cmp.Or(decode[struct{ Command string }](input).Command, call.command)
	if places, _ := update.Locations.Value(); len(places) > 0 {
		call.path = places[0].Path
	}
	return call
}

func (a *acpAgent) tell(call *acpCall) {
	if kind, _, what := call.describe(); !call.told {
		call.told = true
		a.l.Event(kind, what)
	}
}

func (a *acpAgent) tellOutput(update acp.ToolCallUpdate) {
	parts, _ := update.Content.Value()
	for _, part := range parts {
		if part.Content != nil && part.Content.Content.Text != nil {
			a.l.Event(api.RunEvent_KIND_OUTPUT, part.Content.Content.Text.Text)
		}
	}
}

func (c *acpCall) describe() (api.RunEvent_Kind, Effect, string) {
	switch c.kind {
	case acp.ToolKindExecute:
		return api.RunEvent_KIND_COMMAND, Changes, cmp.Or(c.command, c.title)
	case acp.ToolKindEdit, acp.ToolKindDelete, acp.ToolKindMove:
		return api.RunEvent_KIND_FILE, Changes, cmp.Or(c.path, c.title)
	case acp.ToolKindRead, acp.ToolKindSearch, acp.ToolKindThink:
		return api.RunEvent_KIND_TOOL, Reads, strings.TrimSpace(c.title + " " + c.path)
	default:
		return api.RunEvent_KIND_TOOL, Reaches, c.title
	}
}

func (a *acpAgent) asked(ctx context.Context, method string, raw json.RawMessage) (any, *acp.RequestError) {
	if method != acp.ClientMethodSessionRequestPermission {
		return nil, acp.NewMethodNotFound(method)
	}
	r := decode[acp.RequestPermissionRequest](raw)
	a.mu.Lock()
	kind, effect, what := a.merge(r.ToolCall).describe()
	a.mu.Unlock()
	// Never "always", which would take the next decision from the run's mode.
	wanted := acp.PermissionOptionKindRejectOnce
	if allowed, _ := a.l.Permit(ctx, effect, describe(kind, what)); allowed {
		wanted = acp.PermissionOptionKindAllowOnce
	}
	for _, option := range r.Options {
		if option.Kind == wanted {
			return acp.RequestPermissionResponse{Outcome: acp.NewRequestPermissionOutcomeSelected(option.OptionId)}, nil
		}
	}
	return acp.RequestPermissionResponse{Outcome: acp.NewRequestPermissionOutcomeCancelled()}, nil
}
