// Package driver speaks to coding agents in their own protocols, and gives
// all of them one shape. Each is set up to ask before it acts, so that one policy decides for all.
package driver

import (
	"context"
	"errors"
	"io"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/providers"
)

// Agent is a running one, with one conversation.
type Agent interface {
	// Open begins the conversation or takes it up again, and returns the models on offer.
	Open(ctx context.Context) (models []string, _ error)
	// Turn sends a prompt, and returns the last answer to it.
	Turn(ctx context.Context, prompt string) (string, error)
	// Steer passes a note to the turn under way, and reports whether it could.
	Steer(ctx context.Context, note string) bool
	// Interrupt asks the turn under way to end.
	Interrupt(ctx context.Context)
}

// Effect is what an action would do.
type Effect int

// The effects, from the least to the most.
const (
	Reads Effect = iota
	// Changes is an edit or a command in the workspace.
	Changes
	// Reaches is anything else, such as a tool of an MCP server or a fetch from the web.
	Reaches
)

// Listener is told what an agent does. Permit and Ask wait for as long as a person takes.
type Listener interface {
	// Session is the provider's id of the conversation, once there is one to come back to.
	Session(id string)
	Event(kind api.RunEvent_Kind, text string)
	Used(*api.Usage)
	// Permit gives a reason with a refusal.
	Permit(ctx context.Context, effect Effect, what string) (allowed bool, reason string)
	Ask(ctx context.Context, question string, options []string) (answer string)
}

// Options are what stays the same for as long as an agent's process runs.
type Options struct {
	providers.Provider
	Model, Effort, Dir string
	// Session is that of the conversation to take up, if any.
	Session string
	// APIKey is for a provider that does not read its key from the environment.
	APIKey string
}

// ErrEnded means that the agent's process has closed its output.
var ErrEnded = errors.New("the agent has ended")

// Command is the program and its arguments.
func (o Options) Command() []string {
	switch o.Protocol {
	case providers.Claude:
		return claudeCommand(o)
	case providers.Codex:
		return codexCommand(o)
	default:
		return o.Argv
	}
}

// New drives a process of Command.
func New(o Options, stdin io.Writer, stdout io.Reader, l Listener) Agent {
	switch o.Protocol {
	case providers.Claude:
		return newClaude(stdin, stdout, l)
	case providers.Codex:
		return newCodex(o, stdin, stdout, l)
	default:
		return newACP(o, stdin, stdout, l)
	}
}

// describe is an action as a person is asked about it.
func describe(kind api.RunEvent_Kind, what string) string {
	return map[api.RunEvent_Kind]string{api.RunEvent_KIND_COMMAND: "run ", api.RunEvent_KIND_FILE: "change ", api.RunEvent_KIND_TOOL: "use "}[kind] + what
}

// question is one for the user, as Claude Code and Codex both write it.
type question struct {
	ID, Question string
	Options      []struct{ Label string }
}

func (q question) ask(ctx context.Context, l Listener) string {
	var options []string
	for _, option := range q.Options {
		options = append(options, option.Label)
	}
	return l.Ask(ctx, q.Question, options)
}
