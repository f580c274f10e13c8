package app

import (
	"cmp"
	"embed"
	"os"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/statedir"
)

// completeWord is the first argument with which the scripts ask for candidates.
// The last is the word at the cursor, behind a + so that no shell drops an empty one.
const completeWord = "__complete"

var (
	//go:embed completion
	scripts embed.FS
	shells  = []string{"bash", "zsh", "fish", "powershell"}
)

// complete returns the candidates for a word. With none, the shell offers files.
func complete(root *Command, before []string, word string) []string {
	line := parse(root, before)
	flags := describeFlags(slices.Concat(line.command.Flags, globalFlags()))
	wanting := slices.IndexFunc(flags, func(f FlagSchema) bool {
		last := before[max(0, len(before)-1):]
		return f.Value != "" && slices.ContainsFunc(last, func(arg string) bool {
			return isFlag(arg) && slices.Contains(append(f.Aliases, f.Name), strings.TrimLeft(arg, "-"))
		})
	})
	var candidates []string
	switch names := strings.Fields(line.command.Args); {
	case line.dashed:
	case wanting >= 0:
		candidates = values(root, line, flags[wanting].Value)
	case strings.HasPrefix(word, "-"):
		for _, f := range flags {
			candidates = append(candidates, "--"+f.Name)
		}
	case len(line.command.Sub) > 0:
		candidates = line.command.visible()
	case len(line.positional) < len(names) || strings.Contains(line.command.Args, "..."):
		candidates = values(root, line, strings.Trim(names[min(len(line.positional), len(names)-1)], "[.]"))
	}
	return slices.DeleteFunc(candidates, func(c string) bool { return !strings.HasPrefix(c, word) || c != Clean(c) })
}

// values lists what may stand for a placeholder, such as ENV.
func values(root *Command, line *commandLine, placeholder string) []string {
	switch {
	case placeholder == "SHELL":
		return slices.Clone(shells)
	case placeholder == "FORMAT":
		return []string{Text, JSON, NDJSON}
	case strings.Contains(placeholder, "|") && placeholder == strings.ToLower(placeholder):
		return strings.Split(placeholder, "|")
	case root.Values == nil:
		return nil
	}
	dir, _ := statedir.Choose(cmp.Or(line.value("state-dir"), os.Getenv(statedir.EnvVar)), cmp.Or(line.value("context"), os.Getenv(statedir.ContextVar)))
	return root.Values(dir, placeholder)
}
