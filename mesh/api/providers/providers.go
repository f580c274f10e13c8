// Package providers is what clients and guests both know of the coding agents that meshd can drive.
package providers

import (
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Protocol is how an agent is driven.
type Protocol int

// The protocols.
const (
	ACP Protocol = iota
	Claude
	Codex
)

// Provider is one coding agent.
type Provider struct {
	Name     string
	Protocol Protocol
	// Argv starts it. For Claude and Codex, the driver adds the rest.
	Argv []string
	// Env makes it ask before it acts, so that the run's approval mode decides.
	Env []string
	// Install is shell text, or empty if there is no one command for it.
	Install string
	// Keys are the variables that it takes a key from, and Login its file in the home directory.
	Keys  []Key
	Login string
}

// Key is a variable for a secret, and the host that the secret is for.
type Key struct {
	Name, Host string
	// Prefix is how values for this variable start, if another takes the rest.
	Prefix string
}

var (
	anthropic = Key{Name: "ANTHROPIC_API_KEY", Host: "api.anthropic.com"}
	openAI    = Key{Name: "OPENAI_API_KEY", Host: "api.openai.com"}
)

// All lists them. The first is the default.
var All = []Provider{
	{
		Name: "claude", Protocol: Claude, Argv: []string{"claude"}, Install: "npm install -g @anthropic-ai/claude-code", Login: ".claude/.credentials.json",
		Keys: []Key{{Name: "CLAUDE_CODE_OAUTH_TOKEN", Host: anthropic.Host, Prefix: "sk-ant-oat"}, anthropic}, Env: []string{"DISABLE_AUTOUPDATER=1"},
	},
	{Name: "codex", Protocol: Codex, Argv: []string{"codex"}, Install: "npm install -g @openai/codex", Keys: []Key{openAI}, Login: ".codex/auth.json"},
	{
		Name: "opencode", Argv: []string{"opencode", "acp"}, Install: "npm install -g opencode-ai", Login: ".local/share/opencode/auth.json",
		Keys: []Key{{Name: anthropic.Name, Host: anthropic.Host, Prefix: "sk-ant-"}, openAI},
		Env:  []string{`OPENCODE_PERMISSION={"*":"ask","read":"allow","glob":"allow","grep":"allow","list":"allow","todowrite":"allow","task":"allow","external_directory":"allow"}`},
	},
	{Name: "goose", Argv: []string{"goose", "acp"}, Env: []string{"GOOSE_MODE=approve"}, Login: ".config/goose/secrets.yaml"},
	{Name: "kimi", Argv: []string{"kimi", "acp"}, Install: "pip install kimi-cli"},
	{Name: "cursor", Argv: []string{"cursor-agent", "acp"}},
	{Name: "hermes", Argv: []string{"hermes", "acp"}},
	{Name: "openclaw", Argv: []string{"openclaw", "acp"}, Install: "npm install -g openclaw"},
	{Name: "grok", Argv: []string{"grok", "agent", "stdio"}},
}

// Find returns the provider with a name.
func Find(name string) (Provider, error) {
	var names []string
	for _, p := range All {
		if names = append(names, p.Name); p.Name == name {
			return p, nil
		}
	}
	return Provider{}, fault.Unknown(fault.NotFound, "provider", name, names, "use one of "+strings.Join(names, ", ")+", or give an ACP command")
}

// Missing is the failure of a provider that the workspace does not have.
func (p Provider) Missing() error {
	err := fault.New(fault.FileNotFound, "the workspace does not have %s", p.Argv[0])
	if p.Install == "" {
		return err.Fix("install it there as its makers describe")
	}
	return err.Fix("run `%s` there, or `meshctl agent providers --install %s`", p.Install, p.Name)
}
