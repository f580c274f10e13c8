// Package mcp is the bridge between an agent and the mesh: the MCP tools, each
// a thin presentation of the Go client.
package mcp

import (
	"context"
	"fmt"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

const instructions = `These tools work in a workspace: a persistent, isolated Linux machine on the team's own hosts, not on this computer.
Call list_environments to see them and env_create to make one. A tool that is given no environment uses the default one.
Each shell_exec is a fresh shell: use cwd, and run servers with run_in_background. For a program that prompts, set interactive, then answer with shell_provide_input.`

// Options configure a bridge.
type Options struct {
	// Env is the workspace of calls that name none. Empty means the selected one.
	Env string
	// Binding is that of the repository which the agent works in, if it has one.
	Binding client.Binding
	// LocalRoot is the directory that local paths stay inside. Empty means the working directory.
	LocalRoot string
	// Patience is how long a call may take before it answers with a task id. Zero is the default.
	Patience time.Duration
	// shared means that several agents use the bridge and cannot be told apart. It then remembers nothing for them.
	shared bool
}

// defaultPatience is under the 50 s within which every call answers, since some clients give up at 60.
const defaultPatience = 45 * time.Second

// maxMessage has room for the largest content with every byte escaped, so that the tool refuses what is too large and the session lives.
const maxMessage = 8 * api.MaxInline

// bridge is one agent's session.
type bridge struct {
	Options
	client *client.Client
	server *sdk.Server
	jobs   jobs
	// met has the workspaces that this session has changed.
	met sync.Map

	mu sync.Mutex
	// pinned is the default workspace. It does not follow `meshctl env use`, which would move a working agent.
	pinned string
	// terminals holds the newest terminal that this bridge opened in each workspace.
	terminals map[string]string
}

// NewServer returns a server with every tool.
func NewServer(c *client.Client, o Options) *sdk.Server {
	if o.Patience == 0 {
		o.Patience = defaultPatience
	}
	told := instructions
	if o.Env == "" && o.Binding.Id != "" {
		o.Env, told = o.Binding.Id, Briefing(o.Binding.Name, o.Binding.Dir)+"\n"+told
	}
	b := &bridge{Options: o, client: c, pinned: o.Env, terminals: map[string]string{}}
	b.server = sdk.NewServer(&sdk.Implementation{Name: "meshd", Version: api.Version}, &sdk.ServerOptions{Instructions: told})
	b.addEnvTools()
	b.addShellTools()
	b.addTerminalTools()
	b.addFileTools()
	b.addTransferTools()
	b.addPortTools()
	b.addAgentTools()
	b.addHistoryTools()
	return b.server
}

// ServeStdio serves one agent until it closes stdin or ctx ends.
func ServeStdio(ctx context.Context, c *client.Client, o Options) error {
	return NewServer(c, o).Run(ctx, &sdk.StdioTransport{MaxLineLength: maxMessage})
}

// where is the argument that every tool about one workspace has.
type where struct {
	Environment text `json:"environment" help:"The workspace's name or id. Default: the one that this session last created, else the selected one."`
}

func (w where) environment() string { return string(w.Environment) }

func (b *bridge) pin(id string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.shared {
		b.pinned = id
	}
}

func (b *bridge) workspace(ctx context.Context, ref string) (*client.Workspace, error) {
	if ref != "" {
		return b.client.Workspace(ref), nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.pinned == "" && b.shared {
		return nil, fault.New(fault.NoEnvSelected, "over HTTP there is no default workspace").Fix("give an environment from list_environments or env_create")
	}
	if b.pinned == "" {
		selected, err := b.client.Workspace("").Envs.Resolve(ctx, client.Empty)
		if fault.Is(err, fault.NoEnvSelected) {
			return nil, fault.From(err).Fix("give an environment from list_environments, or call env_create")
		} else if err != nil {
			return nil, err
		}
		b.pinned = selected.GetEnv().GetId()
	}
	return b.client.Workspace(b.pinned), nil
}

// effect is what a tool does to the world, for the client's permission prompts.
type effect int

const (
	reads effect = iota
	adds
	destroys
)

// add defines a tool whose arguments are the fields of A.
func add[A any](b *bridge, name string, does effect, description string, run func(context.Context, *A) (*reply, error)) {
	schema := schemaOf[A]()
	if p, ok := schema.Properties["environment"]; ok && b.shared {
		p.Description = "The workspace's name or id. Give it in every call: env_create does not change the default."
		schema.Properties["environment"] = p
	}
	tool := &sdk.Tool{
		Name: name, Description: description, InputSchema: schema,
		Annotations: &sdk.ToolAnnotations{ReadOnlyHint: does == reads, DestructiveHint: new(does == destroys)},
	}
	b.server.AddTool(tool, func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		args, err := decode[A](schema, r.Params.Arguments)
		if err != nil {
			return render(nil, err), nil
		}
		// A tool that waits on purpose stops at Patience, and needs a moment more to answer.
		return render(b.jobs.run(ctx, b.Patience+b.Patience/15, func(ctx context.Context) (*reply, error) { return run(ctx, args) })), nil
	})
}

// addIn is add for a tool about one workspace.
func addIn[A interface{ environment() string }](b *bridge, name string, does effect, description string, run func(context.Context, *client.Workspace, *A) (*reply, error)) {
	add(b, name, does, description, func(ctx context.Context, args *A) (*reply, error) {
		w, err := b.workspace(ctx, (*args).environment())
		if err != nil {
			return nil, err
		}
		r, err := run(ctx, w, args)
		if err != nil {
			return nil, err
		}
		if does == destroys {
			b.meet(ctx, w, r)
		}
		inherited := w.Inherited(ctx)
		for _, t := range inherited[:min(len(inherited), 5)] {
			r.line("note: still running from an earlier lease: %s of %s: %.80q", t.GetId(), t.GetMember(), t.GetCommand())
		}
		return r, nil
	})
}

// reply is a tool's result. Its text is complete without its images.
type reply struct {
	text   []byte
	images []*sdk.ImageContent
}

func say(format string, args ...any) *reply { return new(reply).line(format, args...) }

func (r *reply) line(format string, args ...any) *reply {
	if len(r.text) > 0 && r.text[len(r.text)-1] != '\n' {
		r.text = append(r.text, '\n')
	}
	r.text = fmt.Appendf(r.text, format, args...)
	return r
}

// block adds text that may be empty, after a label.
func (r *reply) block(label, text string) *reply {
	if text == "" {
		return r
	}
	return r.line("%s%s", label, text)
}

func render(r *reply, err error) *sdk.CallToolResult {
	if err != nil {
		f := fault.From(err)
		r = say("error: %s: %s", f.Code, f.Message).block("next: ", f.Hint)
	}
	result := &sdk.CallToolResult{IsError: err != nil, Content: []sdk.Content{&sdk.TextContent{Text: valid(r.text)}}}
	for _, image := range r.images {
		result.Content = append(result.Content, image)
	}
	return result
}
