package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/meshd-project/meshd/mesh/api"
)

// claudeSettings outrank the rules in a project's own, which could otherwise allow an action unasked.
const claudeSettings = `{"permissions":{"defaultMode":"default","ask":["Bash","Edit","Write","NotebookEdit","WebFetch","WebSearch","mcp__*"]}}`

func claudeCommand(o Options) []string {
	argv := append(slices.Clone(o.Argv), "-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json",
		"--include-partial-messages", "--replay-user-messages", "--permission-prompt-tool=stdio", "--settings="+claudeSettings)
	for _, flag := range []string{"--model=" + o.Model, "--effort=" + o.Effort, "--resume=" + o.Session} {
		if !strings.HasSuffix(flag, "=") {
			argv = append(argv, flag)
		}
	}
	return argv
}

// claude speaks Claude Code's stream of JSON lines.
type claude struct {
	l       Listener
	writing sync.Mutex
	stdin   *json.Encoder
	// unread counts the prompts and notes that it has yet to take up.
	unread  atomic.Int32
	opened  chan claudeMessage
	results chan claudeMessage
	ended   chan struct{}
	// asking has what ends each request that waits for a person.
	asking sync.Map
	// These two are the reader's. The cost that it reports is that of the whole process.
	cost     float64
	streamed bool
}

// claudeMessage has the fields of every kind of line, in either direction.
type claudeMessage struct {
	Type      string          `json:"type"`
	RequestID string          `json:"request_id,omitempty"`
	Request   *claudeRequest  `json:"request,omitempty"`
	Response  *claudeResponse `json:"response,omitempty"`
	Message   *claudeContent  `json:"message,omitempty"`
	Subtype   string          `json:"subtype,omitempty"`
	SessionID string          `json:"session_id,omitempty"`
	Parent    string          `json:"parent_tool_use_id,omitempty"`
	IsReplay  bool            `json:"isReplay,omitempty"`
	Event     json.RawMessage `json:"event,omitempty"`
	Result    string          `json:"result,omitempty"`
	IsError   bool            `json:"is_error,omitempty"`
	Errors    []string        `json:"errors,omitempty"`
	Error     json.RawMessage `json:"error,omitempty"`
	Cost      float64         `json:"total_cost_usd,omitempty"`
	Usage     json.RawMessage `json:"usage,omitempty"`
}

type claudeRequest struct {
	Subtype string          `json:"subtype"`
	Tool    string          `json:"tool_name,omitempty"`
	Input   json.RawMessage `json:"input,omitempty"`
}

type claudeResponse struct {
	Subtype   string          `json:"subtype"`
	RequestID string          `json:"request_id"`
	Response  json.RawMessage `json:"response,omitempty"`
	Error     string          `json:"error,omitempty"`
}

type claudeContent struct {
	Role    string          `json:"role"`
	Content json.RawMessage `json:"content"`
}

type claudeBlock struct {
	Type, Text, Name string
	Input, Content   json.RawMessage
}

func newClaude(stdin io.Writer, stdout io.Reader, l Listener) *claude {
	c := &claude{l: l, stdin: json.NewEncoder(stdin), opened: make(chan claudeMessage, 1), results: make(chan claudeMessage, 1), ended: make(chan struct{})}
	go func() {
		defer close(c.ended)
		eachLine(stdout, func(line []byte, trimmed bool) { c.take(decode[claudeMessage](line), trimmed) })
	}()
	return c
}

func (c *claude) send(m claudeMessage) {
	c.writing.Lock()
	defer c.writing.Unlock()
	// If it has gone, its output ends too.
	_ = c.stdin.Encode(m)
}

func offer(to chan claudeMessage, m claudeMessage) {
	select {
	case to <- m:
	default:
	}
}

func (c *claude) await(ctx context.Context, from <-chan claudeMessage) (m claudeMessage, err error) {
	select {
	case m = <-from:
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.ended:
		if err = ErrEnded; len(c.results) > 0 {
			m, err = <-c.results, nil
		}
	}
	if m.IsError {
		err = errors.New(cmp.Or(m.Result, strings.Join(m.Errors, "; "), m.Subtype))
	}
	return m, err
}

func (c *claude) Open(ctx context.Context) (models []string, _ error) {
	c.send(claudeMessage{Type: "control_request", RequestID: "open", Request: &claudeRequest{Subtype: "initialize"}})
	m, err := c.await(ctx, c.opened)
	if m.Response != nil {
		for _, model := range decode[struct{ Models []struct{ Value string } }](m.Response.Response).Models {
			models = append(models, model.Value)
		}
	}
	return models, err
}

func (c *claude) Steer(_ context.Context, note string) bool {
	text, _ := json.Marshal(note)
	c.unread.Add(1)
	c.send(claudeMessage{Type: "user", Message: &claudeContent{Role: "user", Content: text}})
	return true
}

func (c *claude) Turn(ctx context.Context, prompt string) (string, error) {
	// A result that nobody waited for is of a turn that it took by itself, as when a command in the background ended.
	for len(c.results) > 0 {
		<-c.results
	}
	c.unread.Store(0)
	c.Steer(ctx, prompt)
	m, err := c.await(ctx, c.results)
	return m.Result, err
}

func (c *claude) Interrupt(context.Context) {
	c.send(claudeMessage{Type: "control_request", RequestID: "stop", Request: &claudeRequest{Subtype: "interrupt"}})
}

func (c *claude) take(m claudeMessage, trimmed bool) {
	switch m.Type {
	case "control_response":
		offer(c.opened, m)
	case "control_request":
		ctx, cancel := context.WithCancel(context.Background())
		c.asking.Store(m.RequestID, cancel)
		go func() {
			defer cancel()
			defer c.asking.Delete(m.RequestID)
			c.send(claudeMessage{Type: "control_response", Response: c.answer(ctx, m, trimmed)})
		}()
	case "control_cancel_request":
		if cancel, ok := c.asking.Load(m.RequestID); ok {
			cancel.(context.CancelFunc)()
		}
	case "system":
		switch m.Subtype {
		case "init":
			c.l.Session(m.SessionID)
		case "api_retry":
			c.l.Event(api.RunEvent_KIND_WARNING, "a request to the model has failed, and is tried again: "+strings.Trim(string(m.Error), `"`))
		}
	case "stream_event":
		if delta := decode[struct{ Delta claudeBlock }](m.Event).Delta; delta.Type == "text_delta" && m.Parent == "" {
			c.streamed = true
			c.l.Event(api.RunEvent_KIND_TEXT, delta.Text)
		}
	case "assistant", "user":
		if m.IsReplay {
			c.unread.Add(-1)
		} else if m.Message != nil {
			c.takeBlocks(m)
		}
	case "result":
		c.takeResult(m)
	}
}

func (c *claude) takeResult(m claudeMessage) {
	u := decode[struct {
		Input   int64 `json:"input_tokens"`
		Written int64 `json:"cache_creation_input_tokens"`
		Read    int64 `json:"cache_read_input_tokens"`
		Output  int64 `json:"output_tokens"`
	}](m.Usage)
	c.l.Used(&api.Usage{InputTokens: u.Input + u.Written + u.Read, OutputTokens: u.Output, Cost: max(0, m.Cost-c.cost)})
	// A note that came too late for this turn gets one of its own. A slash command is never repeated back.
	if c.cost = m.Cost; c.unread.Load() <= 0 || m.IsError || u.Output == 0 {
		offer(c.results, m)
	}
}

func (c *claude) takeBlocks(m claudeMessage) {
	for _, block := range decode[[]claudeBlock](m.Message.Content) {
		switch block.Type {
		case "text":
			if m.Type == "assistant" && m.Parent == "" {
				if c.streamed {
					block.Text = ""
				}
				c.l.Event(api.RunEvent_KIND_TEXT, block.Text+"\n")
				c.streamed = false
			}
		case "tool_use":
			kind, _, what := describeClaudeTool(block.Name, block.Input)
			c.l.Event(kind, what)
		case "tool_result":
			text := decode[string](block.Content)
			for _, part := range decode[[]claudeBlock](block.Content) {
				text += part.Text
			}
			c.l.Event(api.RunEvent_KIND_OUTPUT, text)
		}
	}
}

func describeClaudeTool(name string, raw json.RawMessage) (api.RunEvent_Kind, Effect, string) {
	input := decode[struct {
		Command  string
		File     string `json:"file_path"`
		Notebook string `json:"notebook_path"`
	}](raw)
	switch name {
	case "Bash", "Monitor":
		return api.RunEvent_KIND_COMMAND, Changes, input.Command
	case "Edit", "MultiEdit", "Write", "NotebookEdit":
		return api.RunEvent_KIND_FILE, Changes, input.File + input.Notebook
	case "Read", "Glob", "Grep", "LS", "TodoWrite", "Task", "Agent", "Skill", "ToolSearch", "EnterPlanMode", "ExitPlanMode":
		return api.RunEvent_KIND_TOOL, Reads, name + " " + string(raw)
	}
	return api.RunEvent_KIND_TOOL, Reaches, name + " " + string(raw)
}

func (c *claude) answer(ctx context.Context, m claudeMessage, trimmed bool) *claudeResponse {
	if m.Request == nil || m.Request.Subtype != "can_use_tool" {
		return &claudeResponse{Subtype: "error", RequestID: m.RequestID, Error: "meshd does not serve this request"}
	}
	verdict := struct {
		Behavior string          `json:"behavior"`
		Input    json.RawMessage `json:"updatedInput,omitempty"`
		Message  string          `json:"message,omitempty"`
	}{Behavior: "allow", Input: m.Request.Input}
	kind, effect, what := describeClaudeTool(m.Request.Tool, m.Request.Input)
	if m.Request.Tool == "AskUserQuestion" {
		verdict.Input = c.askUser(ctx, m.Request.Input)
	} else if allowed, reason := c.l.Permit(ctx, effect, describe(kind, what)); !allowed {
		verdict.Behavior, verdict.Input, verdict.Message = "deny", nil, reason
	} else if trimmed {
		// With none it uses its own, which is whole.
		verdict.Input = nil
	}
	encoded, _ := json.Marshal(verdict)
	return &claudeResponse{Subtype: "success", RequestID: m.RequestID, Response: encoded}
}

func (c *claude) askUser(ctx context.Context, input json.RawMessage) json.RawMessage {
	answered := struct {
		Questions json.RawMessage   `json:"questions"`
		Answers   map[string]string `json:"answers"`
	}{decode[struct{ Questions json.RawMessage }](input).Questions, map[string]string{}}
	for _, q := range decode[[]question](answered.Questions) {
		answered.Answers[q.Question] = q.ask(ctx, c.l)
	}
	encoded, _ := json.Marshal(answered)
	return encoded
}
