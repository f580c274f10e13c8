package clients

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var ours = []string{`C:\Program Files\é "x"\meshctl`, "mcp"}

func everyClient(t testing.TB) []Client {
	t.Setenv("HOME", t.TempDir())
	all, err := All()
	require.NoError(t, err)
	require.Len(t, all, 17)
	return all
}

func named(t *testing.T, name string) Client {
	all := everyClient(t)
	return all[slices.IndexFunc(all, func(c Client) bool { return c.Name == name })]
}

var samples = map[string][]string{
	".json": {
		"// café\n{\n\t\"big\": 12345678901234567890123, /* why */\n\t\"SECTION\": {\n\t\t// mine\n\t\t\"other\": {\"command\": \"x\",},\n\t},\n}\n// end",
		`{"SECTION":{"other":{}},"projects":{"a":{"SECTION":{"meshd":{"command":"theirs"}}}}}`,
		"{\n  \"SECTION\": {}\n}\n",
	},
	".toml": {"# café\nmodel = \"o\" # why\n\n[SECTION.other]\ncommand = \"x\"\nargs = [\n  \"a\",\n]\n", "a = 1\n"},
	".yaml": {"# café\nSECTION:\n    other:\n        args:\n        - a\n\n# next\nmodel: o\n", "model: o\n"},
}

func TestRemovingUndoesAddingByteForByte(t *testing.T) {
	for _, c := range everyClient(t) {
		for _, sample := range samples[filepath.Ext(c.Path)] {
			sample = strings.ReplaceAll(sample, "SECTION", c.section)
			for _, text := range []string{sample, byteOrderMark + sample, strings.ReplaceAll(sample, "\n", "\r\n")} {
				added, err := c.With(text, ours)
				require.NoError(t, err, text)
				argv, err := c.Command(added)
				require.NoError(t, err)
				assert.Equal(t, ours, argv)
				if strings.Contains(text, "\r") {
					assert.Equal(t, strings.Count(added, "\n"), strings.Count(added, "\r\n"), added)
				}
				again, err := c.With(added, ours)
				require.NoError(t, err)
				assert.Equal(t, added, again)
				removed, err := c.Without(added)
				require.NoError(t, err, added)
				assert.Equal(t, text, removed)
			}
		}
		for _, empty := range []string{"", "\n", byteOrderMark} {
			added, err := c.With(empty, ours)
			require.NoError(t, err, c.Name)
			assert.Contains(t, added, c.section)
		}
	}
}

func TestTheUsersAdditionsToTheEntryStay(t *testing.T) {
	for client, text := range map[string]string{
		"cursor":   `{"mcpServers": {"a": {}, "meshd": {"env": {"A": "1"}, "command": "OLD", /* pinned */ "args": ["mcp", "-e", "api"]}}}`,
		"opencode": `{"mcp": {"meshd": {"type": "local", "enabled": false, "command": ["OLD","mcp","-e","api"]}}}`,
		"codex":    "[mcp_servers.\"meshd\"]\ncommand = \"OLD\"\nargs = [\n 'mcp',\n '-e', 'api'\n]\n[mcp_servers.meshd.env]\nA = '1'\n",
		"goose":    "extensions:\n  meshd:\n    name: meshd\n    type: stdio\n    enabled: false\n    timeout: 5\n    cmd: \"OLD\"\n    args:\n    - mcp\n    - -e\n    - api\n",
	} {
		c := named(t, client)
		got, err := c.With(text, []string{"NEW", "mcp"})
		require.NoError(t, err)
		assert.Equal(t, strings.Replace(text, "OLD", "NEW", 1), got)
		got, err = c.With(text, []string{"NEW", "mcp", "--state-dir", "/d"})
		require.NoError(t, err)
		assert.NotContains(t, got, "api")
		got, err = c.Without(text)
		require.NoError(t, err)
		assert.NotContains(t, got, "meshd")
	}
}

func TestWhatCannotBeEditedIsNamed(t *testing.T) {
	for _, bad := range []struct{ client, text, why string }{
		{"cursor", `{"mcpServers": {`, "mcp.json: hujson: line"},
		{"cursor", `{"mcpServers": []}`, "does not hold servers"},
		{"cursor", "\xff\xfe{\x00}\x00", "not saved as UTF-8"},
		{"codex", "mcp_servers = {a = {command = 'x'}}\n", "cannot be changed safely"},
		{"goose", "extensions: {a: {cmd: x}}\n", "cannot be changed safely"},
	} {
		_, err := named(t, bad.client).With(bad.text, ours)
		assert.ErrorContains(t, err, bad.why)
	}
}

// FuzzEditing relies on edit's own check of the result, and looks for panics and for an entry that cannot be removed.
func FuzzEditing(f *testing.F) {
	all := everyClient(f)
	for i, c := range all {
		for _, sample := range append(samples[filepath.Ext(c.Path)], "null", `{"SECTION": null}`, `{"SECTION": {"meshd": 1}}`, `{"SECTION": {}, "SECTION": {"meshd": {}}}`) {
			f.Add(uint(i), strings.ReplaceAll(sample, "SECTION", c.section))
		}
	}
	f.Fuzz(func(t *testing.T, i uint, text string) {
		c := all[i%uint(len(all))]
		_, _ = c.Without(text)
		if added, err := c.With(text, ours); err == nil {
			argv, err := c.Command(added)
			require.NoError(t, err)
			assert.Equal(t, ours, argv[:len(ours)])
		}
	})
}
