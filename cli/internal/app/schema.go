package app

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Schema describes a command that can be run.
type Schema struct {
	Command, Args, Usage string
	Examples             []string
	Flags                []FlagSchema
}

// FlagSchema describes a flag.
type FlagSchema struct {
	Name    string
	Aliases []string
	// Type is string, bool, duration, int, uint, float64 or stringslice. Value is what Usage calls it.
	Type, Value    string
	Usage, Default string
	Variables      []string
}

var placeholder = regexp.MustCompile("`([^`]*)`")

func describeFlag(f cli.Flag) FlagSchema {
	doc := f.(cli.DocGenerationFlag)
	s := FlagSchema{
		Name: f.Names()[0], Aliases: f.Names()[1:], Usage: doc.GetUsage(), Variables: append([]string{}, doc.GetEnvVars()...),
		Type: strings.ToLower(strings.TrimSuffix(strings.TrimPrefix(fmt.Sprintf("%T", f), "*cli."), "Flag")),
	}
	if doc.TakesValue() {
		s.Value, s.Default = "VALUE", doc.GetDefaultText()
		if named := placeholder.FindStringSubmatch(s.Usage); named != nil {
			s.Value, s.Usage = named[1], strings.Replace(s.Usage, named[0], named[1], 1)
		}
	}
	return s
}

func describeFlags(flags []cli.Flag) []FlagSchema {
	described := []FlagSchema{}
	for _, f := range flags {
		described = append(described, describeFlag(f))
	}
	return described
}

// Describe lists the commands under one, whose full name is given.
func Describe(c *Command, name string) (all []Schema) {
	if c.Run != nil {
		all = append(all, Schema{name, c.Args, c.Usage, strings.Split(c.Example, "\n"), describeFlags(c.Flags)})
	}
	for _, sub := range c.Sub {
		if !sub.Hidden {
			all = append(all, Describe(sub, name+" "+sub.Name)...)
		}
	}
	return all
}

// Reference is the commands under a root, in Markdown.
func Reference(root *Command) string { return markdown(Describe(root, root.Name)) }

func markdown(commands []Schema) string {
	var page strings.Builder
	for _, c := range commands {
		fmt.Fprintf(&page, "### %s\n\n%s.\n\n", strings.TrimSpace(c.Command+" "+c.Args), strings.ToUpper(c.Usage[:1])+c.Usage[1:])
		for _, f := range c.Flags {
			fmt.Fprintf(&page, "- `%s`: %s", strings.TrimSpace("--"+f.Name+" "+f.Value), f.Usage)
			if f.Default != "" {
				fmt.Fprintf(&page, " (default: %s)", f.Default)
			}
			page.WriteString("\n")
		}
		if len(c.Flags) > 0 {
			page.WriteString("\n")
		}
		fmt.Fprintf(&page, "```sh\n%s\n```\n\n", strings.Join(c.Examples, "\n"))
	}
	return page.String()
}

// SelfCommands are those with which a program describes itself.
func SelfCommands(root *Command) []*Command {
	return []*Command{
		{
			Name: "schema", Args: "[COMMAND...]", Usage: "describe every command and flag, or some", Example: root.Name + " schema -o json",
			Run: func(c *Call) (Result, error) {
				line := &commandLine{command: root}
				for _, word := range strings.Fields(strings.ReplaceAll(strings.Join(c.Args().Slice(), " "), ".", " ")) {
					if line.descend(root, word); line.err != nil {
						return Result{}, line.err
					}
				}
				data := struct {
					Items       []Schema
					GlobalFlags []FlagSchema
				}{Describe(line.command, line.name(root)), describeFlags(globalFlags())}
				return Result{data, markdown(data.Items)}, nil
			},
		},
		{
			Name: "completion", Args: "SHELL", Usage: "print the completion script for bash, zsh, fish or powershell", Example: "source <(" + root.Name + " completion bash)",
			Run: func(c *Call) (Result, error) {
				if !slices.Contains(shells, c.Arg(0)) {
					return Result{}, fault.Unknown(fault.Usage, "shell", c.Arg(0), shells, "use one of "+strings.Join(shells, ", "))
				}
				script, err := scripts.ReadFile("completion/" + c.Arg(0))
				text := strings.ReplaceAll(string(script), "PROGRAM", root.Name)
				return Result{struct{ Script string }{text}, text}, err
			},
		},
	}
}
