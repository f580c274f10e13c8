// Package devcontainer reads the parts of a devcontainer.json that a workspace
// honours. Nothing in one is ever run, or filled in, on the machine that reads it.
package devcontainer

import (
	"cmp"
	"encoding/json"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/kballard/go-shellquote"
	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Paths are where a project may have one, in the order that they count.
var Paths = []string{".devcontainer/devcontainer.json", ".devcontainer.json"}

// Config is what one asks for.
type Config struct {
	Image, User string
	// Env is NAME=VALUE pairs.
	Env []string
	// Create and Start are shell text, in the order to run it.
	Create, Start []string
	Ports         []uint32
	// Unsupported names what it has besides.
	Unsupported []string
}

// commands is a line for a shell, a program with its arguments, or several of those by name.
type commands []string

func (c *commands) UnmarshalJSON(data []byte) error {
	var text string
	var argv []string
	var named map[string]commands
	switch {
	case json.Unmarshal(data, &text) == nil:
		*c = slices.DeleteFunc(commands{text}, func(text string) bool { return text == "" })
	case json.Unmarshal(data, &argv) == nil:
		*c = commands{shellquote.Join(argv...)}[:min(1, len(argv))]
	default:
		if err := json.Unmarshal(data, &named); err != nil {
			return err
		}
		for _, name := range slices.Sorted(maps.Keys(named)) {
			*c = append(*c, named[name]...)
		}
	}
	return nil
}

type file struct {
	Image, RemoteUser, ContainerUser                                           string
	ContainerEnv, RemoteEnv                                                    map[string]*string
	OnCreateCommand, UpdateContentCommand, PostCreateCommand, PostStartCommand commands
	ForwardPorts                                                               []json.RawMessage
}

var known = []string{
	"$schema", "name", "image", "remoteUser", "containerUser", "containerEnv", "remoteEnv", "forwardPorts",
	"onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand",
}

// Parse reads one, with comments and trailing commas, for a project that is in a directory of the workspace.
func Parse(data []byte, dir string) (c Config, err error) {
	var f file
	var keys map[string]json.RawMessage
	if data, _, err = transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), data); err == nil {
		data, err = hujson.Standardize(append(data, '\n'))
	}
	if err == nil {
		err = cmp.Or(json.Unmarshal(data, &keys), json.Unmarshal(data, &f))
	}
	if err != nil {
		return c, fault.New(fault.Invalid, "cannot read devcontainer.json: %v", err).Fix("correct it, or leave it aside with --no-devcontainer")
	}
	c.Unsupported = slices.DeleteFunc(slices.Sorted(maps.Keys(keys)), func(key string) bool { return slices.Contains(known, key) })
	fill := func(texts ...string) (filled []string) {
		for _, text := range texts {
			filled = append(filled, c.fill(text, dir))
		}
		return filled
	}
	c.Image, c.User = c.fill(f.Image, dir), c.fill(cmp.Or(f.RemoteUser, f.ContainerUser), dir)
	c.Create, c.Start = fill(slices.Concat(f.OnCreateCommand, f.UpdateContentCommand, f.PostCreateCommand)...), fill(f.PostStartCommand...)
	for _, vars := range []map[string]*string{f.ContainerEnv, f.RemoteEnv} {
		for _, name := range slices.Sorted(maps.Keys(vars)) {
			if vars[name] != nil {
				c.Env = append(c.Env, name+"="+c.fill(*vars[name], dir))
			}
		}
	}
	for _, raw := range f.ForwardPorts {
		if port, err := strconv.ParseUint(strings.TrimPrefix(strings.Trim(string(raw), `"`), "localhost:"), 10, 16); err == nil && port > 0 {
			c.Ports = append(c.Ports, uint32(port))
		} else {
			c.Unsupported = append(c.Unsupported, "forwardPorts "+string(raw))
		}
	}
	return c, nil
}

// fill gives a variable of the user's own machine its default: a project must not be able to read those.
func (c *Config) fill(text, dir string) string {
	return regexp.MustCompile(`\$\{[^}]*\}`).ReplaceAllStringFunc(text, func(variable string) string {
		switch parts := strings.SplitN(variable[2:len(variable)-1], ":", 3); {
		case parts[0] == "containerWorkspaceFolder" || parts[0] == "localWorkspaceFolder":
			return dir
		case parts[0] == "containerWorkspaceFolderBasename" || parts[0] == "localWorkspaceFolderBasename":
			return path.Base(dir)
		case parts[0] == "localEnv" && len(parts) > 1:
			c.Unsupported = append(c.Unsupported, variable)
			return strings.Join(parts[2:], "")
		}
		return variable
	})
}
