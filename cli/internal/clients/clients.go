// Package clients puts meshd's entry into the settings of MCP clients, and leaves every other byte of them alone.
package clients

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"slices"
)

// Client is one program that can use an MCP server.
type Client struct {
	Name string
	// Path is its settings file.
	Path string
	// sign exists if the client is installed.
	sign string
	// section is the key that holds its servers.
	section string
	// program is the key for the program. With oneList its arguments go there too, and otherwise under "args".
	program string
	oneList bool
	// defaults are what a new entry has besides. The user may change them.
	defaults []field
}

// field is a key, and a value in JSON, which TOML and YAML read the same.
type field struct{ key, value string }

// Installed reports whether the client has left a trace on this machine.
func (c Client) Installed() bool { return exists(c.sign) || exists(c.Path) }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// All lists the clients, with the paths that they have for this user.
func All() ([]Client, error) {
	home, err := os.UserHomeDir()
	if err != nil {
		return nil, err
	}
	native, err := os.UserConfigDir()
	if err != nil {
		return nil, err
	}
	join := filepath.Join
	xdg, code := cmp.Or(os.Getenv("XDG_CONFIG_HOME"), join(home, ".config")), join(native, "Code", "User")
	zed, goose := join(xdg, "zed"), join(xdg, "goose")
	if runtime.GOOS == "windows" {
		zed, goose = join(native, "Zed"), join(native, "Block", "goose", "config")
	}
	in := func(name, dir string, file ...string) Client {
		return Client{Name: name, sign: dir, Path: join(dir, join(file...)), section: "mcpServers", program: "command"}
	}
	stdio := field{"type", `"stdio"`}

	claude := in("claude-code", cmp.Or(os.Getenv("CLAUDE_CONFIG_DIR"), home), ".claude.json")
	claude.sign = cmp.Or(os.Getenv("CLAUDE_CONFIG_DIR"), join(home, ".claude"))
	opencode := in("opencode", join(xdg, "opencode"), "opencode.json").under("mcp", field{"type", `"local"`}, field{"enabled", "true"})
	if opencode.oneList = true; exists(opencode.Path + "c") {
		opencode.Path += "c"
	}
	block := in("goose", goose, "config.yaml").under("extensions", field{"name", `"meshd"`}, stdio, field{"enabled", "true"}, field{"timeout", "300"})
	block.program = "cmd"
	amazon := in("amazon-q", join(home, ".aws", "amazonq"), "mcp.json")
	amazonIDE := amazon
	amazonIDE.Path = join(amazon.sign, "default.json")
	all := []Client{
		claude, opencode, block, amazon,
		in("claude-desktop", join(native, "Claude"), "claude_desktop_config.json"),
		in("codex", cmp.Or(os.Getenv("CODEX_HOME"), join(home, ".codex")), "config.toml").under("mcp_servers"),
		in("cursor", join(home, ".cursor"), "mcp.json"),
		in("windsurf", join(home, ".codeium", "windsurf"), "mcp_config.json"),
		in("gemini", join(home, ".gemini"), "settings.json"),
		in("antigravity", join(home, ".gemini", "antigravity"), "mcp_config.json"),
		in("vscode", code, "mcp.json").under("servers", stdio),
		in("zed", zed, "settings.json").under("context_servers", field{"source", `"custom"`}),
		in("jetbrains", join(home, ".junie"), "mcp", "mcp.json"),
		in("cline", join(code, "globalStorage", "saoudrizwan.claude-dev"), "settings", "cline_mcp_settings.json"),
		in("roo-code", join(code, "globalStorage", "rooveterinaryinc.roo-cline"), "settings", "mcp_settings.json"),
		in("github-copilot-cli", join(home, ".copilot"), "mcp-config.json").under("mcpServers", stdio, field{"tools", `["*"]`}),
		in("continue", join(home, ".continue"), "mcpServers", "meshd.json"),
	}
	if exists(amazonIDE.Path) {
		all = append(all, amazonIDE)
	}
	slices.SortStableFunc(all, func(a, b Client) int { return cmp.Compare(a.Name, b.Name) })
	return all, nil
}

func (c Client) under(section string, defaults ...field) Client {
	c.section, c.defaults = section, defaults
	return c
}
