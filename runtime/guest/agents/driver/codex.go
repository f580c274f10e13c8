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

	"github.com/coder/acp-go-sdk"

	"github.com/meshd-project/meshd/mesh/api"
)

func codexCommand(o Options) []string {
	argv := append(slices.Clone(o.Argv), "app-server")
	if o.APIKey != "" {
		// The key then leaves a login that the user has made in the workspace as it is.
		argv = append(argv, "-c", `cli_auth_credentials_store="ephemeral"`)
	}
	return argv
}

// codex speaks to `codex app-server`.
type codex struct {
	Options
	l         Listener
	conn      *acp.Connection
	completed chan codexTurn

	mu                   sync.Mutex
	thread, turn, answer string
	// files has the paths of each change that it has announced.
	files map[string]string
}

type codexTurn struct {
	ID, Status string
	Error      struct{ Message string }
}

type codexInput struct {
	Type string `json:"type"`
	Text string `json:"text"`
}

// codexParams has the fields of all the requests that the driver makes about a thread.
type codexParams struct {
	Thread   string       `json:"threadId,omitempty"`
	Turn     string       `json:"turnId,omitempty"`
	Expected string       `json:"expectedTurnId,omitempty"`
	Input    []codexInput `json:"input,omitempty"`
	Model    string       `json:"model,omitempty"`
	Effort   string       `json:"effort,omitempty"`
	Dir      string       `json:"cwd,omitempty"`
	Approval string       `json:"approvalPolicy,omitempty"`
	Reviewer string       `json:"approvalsReviewer,omitempty"`
	Sandbox  string       `json:"sandbox,omitempty"`
}

func newCodex(o Options, stdin io.Writer, stdout io.Reader, l Listener) *codex {
	c := &codex{Options: o, l: l, completed: make(chan codexTurn, 1), files: map[string]string{}}
	c.conn = connect(stdin, stdout, c.notified, c.asked)
	return c
}

func (c *codex) Open(ctx context.Context) (models []string, err error) {
	hello := json.RawMessage(`{"clientInfo":{"name":"meshd","version":"` + api.Version + `"}}`)
	if _, err = request[json.RawMessage](ctx, c.conn, "initialize", hello); err == nil {
		err = c.conn.SendNotification(ctx, "initialized", nil)
	}
	if err == nil && c.APIKey != "" {
		_, err = request[json.RawMessage](ctx, c.conn, "account/login/start", struct {
			Type string `json:"type"`
			Key  string `json:"apiKey"`
		}{"apiKey", c.APIKey})
	}
	if err != nil {
		return nil, err
	}
	// Its own sandbox cannot start inside a container, and the workspace is one.
	params := codexParams{Thread: c.Session, Model: c.Model, Dir: c.Dir, Approval: "untrusted", Reviewer: "user", Sandbox: "danger-full-access"}
	method := "thread/resume"
	if c.Session == "" {
		method = "thread/start"
	}
	started, err := request[struct{ Thread struct{ ID string } }](ctx, c.conn, method, params)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	c.thread = started.Thread.ID
	c.mu.Unlock()
	list, _ := request[struct{ Data []struct{ Model string } }](ctx, c.conn, "model/list", struct{}{})
	for _, model := range list.Data {
		models = append(models, model.Model)
	}
	return models, nil
}

func (c *codex) current() (thread, turn string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.thread, c.turn
}

func (c *codex) Turn(ctx context.Context, prompt string) (string, error) {
	thread, _ := c.current()
	for len(c.completed) > 0 {
		<-c.completed
	}
	if _, err := request[json.RawMessage](ctx, c.conn, "turn/start", codexParams{Thread: thread, Effort: c.Effort, Input: []codexInput{{"text", prompt}}}); err != nil {
		return "", err
	}
	c.l.Session(thread)
	select {
	case turn := <-c.completed:
		c.mu.Lock()
		defer c.mu.Unlock()
		if turn.Status != "completed" {
			return c.answer, errors.New(cmp.Or(turn.Error.Message, turn.Status))
		}
		return c.answer, nil
	case <-c.conn.Done():
		return "", ErrEnded
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (c *codex) Steer(ctx context.Context, note string) bool {
	thread, turn := c.current()
	_, err := request[json.RawMessage](ctx, c.conn, "turn/steer", codexParams{Thread: thread, Expected: turn, Input: []codexInput{{"text", note}}})
	return err == nil
}

func (c *codex) Interrupt(ctx context.Context) {
	thread, turn := c.current()
	_, _ = request[json.RawMessage](ctx, c.conn, "turn/interrupt", codexParams{Thread: thread, Turn: turn})
}

type codexItem struct {
	ID, Type, Text, Command, AggregatedOutput, Server, Tool, Query string
	Changes                                                        []struct{ Path string }
}

func (c *codex) notified(method string, raw json.RawMessage) {
	p := decode[struct {
		ThreadID, Delta string
		Turn            codexTurn
		Item            codexItem
		Error           struct{ Message string }
		WillRetry       bool
		TokenUsage      struct {
			Last struct{ InputTokens, OutputTokens int64 }
		}
	}](raw)
	c.mu.Lock()
	defer c.mu.Unlock()
	// The agents that it starts itself have threads of their own.
	own := p.ThreadID == c.thread
	switch {
	case method == "turn/started" && own:
		c.turn, c.answer = p.Turn.ID, ""
		clear(c.files)
	case method == "turn/completed" && own && len(c.completed) == 0:
		c.completed <- p.Turn
	case method == "item/agentMessage/delta" && own:
		c.l.Event(api.RunEvent_KIND_TEXT, p.Delta)
	case method == "item/started":
		c.begun(p.Item)
	case method == "item/completed" && p.Item.Type == "agentMessage" && own:
		c.answer = p.Item.Text
		c.l.Event(api.RunEvent_KIND_TEXT, "\n")
	case method == "item/completed" && p.Item.Type == "commandExecution":
		c.l.Event(api.RunEvent_KIND_OUTPUT, p.Item.AggregatedOutput)
	case method == "thread/tokenUsage/updated" && c.turn != "":
		c.l.Used(&api.Usage{InputTokens: p.TokenUsage.Last.InputTokens, OutputTokens: p.TokenUsage.Last.OutputTokens})
	case method == "error" && p.WillRetry:
		c.l.Event(api.RunEvent_KIND_WARNING, p.Error.Message)
	}
}

// begun needs the mutex.
func (c *codex) begun(item codexItem) {
	switch item.Type {
	case "commandExecution":
		c.l.Event(api.RunEvent_KIND_COMMAND, item.Command)
	case "fileChange":
		var paths []string
		for _, change := range item.Changes {
			paths = append(paths, change.Path)
			c.l.Event(api.RunEvent_KIND_FILE, change.Path)
		}
		c.files[item.ID] = strings.Join(paths, ", ")
	case "mcpToolCall", "dynamicToolCall", "webSearch":
		c.l.Event(api.RunEvent_KIND_TOOL, strings.Join(strings.Fields(item.Type+" "+item.Server+" "+item.Tool+" "+item.Query), " "))
	}
}

func (c *codex) asked(ctx context.Context, method string, raw json.RawMessage) (any, *acp.RequestError) {
	p := decode[struct {
		ItemID, Command, Message string
		Questions                []question
	}](raw)
	decide := func(field string, effect Effect, what string) json.RawMessage {
		verdict := "decline"
		if allowed, _ := c.l.Permit(ctx, effect, what); allowed {
			verdict = "accept"
		}
		return json.RawMessage(`{"` + field + `":"` + verdict + `"}`)
	}
	switch method {
	case "item/commandExecution/requestApproval":
		return decide("decision", Changes, describe(api.RunEvent_KIND_COMMAND, p.Command)), nil
	case "item/fileChange/requestApproval":
		c.mu.Lock()
		files := c.files[p.ItemID]
		c.mu.Unlock()
		return decide("decision", Changes, describe(api.RunEvent_KIND_FILE, files)), nil
	case "mcpServer/elicitation/request":
		return decide("action", Reaches, p.Message), nil
	case "item/tool/requestUserInput":
		type answer struct {
			Answers []string `json:"answers"`
		}
		result := struct {
			Answers map[string]answer `json:"answers"`
		}{map[string]answer{}}
		for _, q := range p.Questions {
			result.Answers[q.ID] = answer{[]string{q.ask(ctx, c.l)}}
		}
		return result, nil
	}
	return nil, acp.NewMethodNotFound(method)
}
