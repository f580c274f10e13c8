package ctl_test

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/ctl"
	"github.com/meshd-project/meshd/cli/internal/daemon"
	"github.com/meshd-project/meshd/mcp"
	"github.com/meshd-project/meshd/mesh/client"
)

var update = flag.Bool("update", false, "write the generated pages")

func checkPage(t *testing.T, name, text string) {
	path, text := "../../../docs/"+name, strings.TrimSpace(text)+"\n"
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	stored, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, text, string(stored), "run `make generate`")
}

func TestTheCommandReferenceIsCurrent(t *testing.T) {
	checkPage(t, "cli.md", "# Commands\n\n`make generate` writes this page from the programs. Flags go before or after arguments. Every command also takes\n"+
		"`-o text|json|ndjson`, `--jq EXPR`, `--state-dir DIR` and `--context CONTEXT`; see [scripting](workspaces.md#scripts).\n\n"+
		"## meshd\n\n"+app.Reference(daemon.Root())+"## meshctl\n\n"+app.Reference(ctl.Root()))
}

func TestEveryCommandHasAnExample(t *testing.T) {
	for _, c := range slices.Concat(app.Describe(daemon.Root(), "meshd"), app.Describe(ctl.Root(), "meshctl")) {
		assert.Contains(t, strings.Join(c.Examples, "\n"), c.Command)
	}
}

func TestTheToolReferenceIsCurrent(t *testing.T) {
	ours, theirs := sdk.NewInMemoryTransports()
	_, err := mcp.NewServer(client.At(), mcp.Options{}).Connect(t.Context(), ours, nil)
	require.NoError(t, err)
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), theirs, nil)
	require.NoError(t, err)
	defer session.Close()
	var page strings.Builder
	page.WriteString("# Tools\n\n`make generate` writes this page from the server. A tool about one workspace also takes `environment`; [mcp.md](mcp.md) gives its default.\n")
	for tool, err := range session.Tools(t.Context(), nil) {
		require.NoError(t, err)
		var schema struct {
			Properties map[string]struct{ Type, Description string }
			Required   []string
		}
		encoded, err := json.Marshal(tool.InputSchema)
		require.NoError(t, errors.Join(err, json.Unmarshal(encoded, &schema)))
		fmt.Fprintf(&page, "\n## %s\n\n%s\n", tool.Name, tool.Description)
		delete(schema.Properties, "environment")
		if len(schema.Properties) > 0 {
			page.WriteString("\n")
		}
		for _, name := range slices.Sorted(maps.Keys(schema.Properties)) {
			p := schema.Properties[name]
			if slices.Contains(schema.Required, name) {
				p.Type += ", required"
			}
			fmt.Fprintf(&page, "- `%s` (%s): %s\n", name, p.Type, p.Description)
		}
	}
	checkPage(t, "tools.md", page.String())
}
