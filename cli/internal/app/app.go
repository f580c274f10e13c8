// Package app is what meshd and meshctl share as programs: a command tree on
// urfave/cli that takes flags anywhere, one output format, and one mapping
// from errors to exit codes.
package app

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// Command is a node of the command tree.
type Command struct {
	Name string
	// Args names the positional arguments, and so gives their number: NAME is
	// required, [NAME] optional, and a last one with ... may repeat.
	Args    string
	Usage   string
	Example string
	Flags   []cli.Flag
	Hidden  bool
	Run     func(*Call) (Result, error)
	Sub     []*Command
	// Values, on the root, lists what may stand for a placeholder such as ENV, for completion.
	Values func(stateDir, placeholder string) []string
}

func (c *Command) visible() (names []string) {
	for _, sub := range c.Sub {
		if !sub.Hidden {
			names = append(names, sub.Name)
		}
	}
	return names
}

// Call is one run of a command.
type Call struct {
	*cli.Context
	*Output
	// Dashed is true if the arguments came after `--`.
	Dashed   bool
	line     *commandLine
	stateDir string
}

// Ctx is the call's context.
func (c *Call) Ctx() context.Context { return c.Context.Context }

// Arg returns a positional argument, or the empty string.
func (c *Call) Arg(n int) string { return c.Args().Get(n) }

// StateDir is the directory that --state-dir or the context gives. It is empty for the default one.
func (c *Call) StateDir() string { return c.stateDir }

// Source says where a flag's value has come from, or is empty if it was not given.
func (c *Call) Source(name string) string {
	for _, f := range describeFlags(c.Command.Flags) {
		switch {
		case f.Name != name || !c.IsSet(name):
		case len(f.Variables) == 0 || slices.ContainsFunc(c.line.flags, func(given string) bool {
			given, _, _ = strings.Cut(strings.TrimLeft(given, "-"), "=")
			return given == name || slices.Contains(f.Aliases, given)
		}):
			return "--" + name
		default:
			return "$" + f.Variables[0]
		}
	}
	return ""
}

// Beside is the path of another of the project's programs, which are installed together.
func Beside(program string) (string, error) {
	self, err := os.Executable()
	if err == nil {
		self, err = filepath.EvalSymlinks(self)
	}
	if err == nil {
		self, err = exec.LookPath(filepath.Join(filepath.Dir(self), program))
	}
	if err != nil {
		return "", fault.New(fault.Setup, "%s is not installed beside this program: %v", program, err).Fix("install them together")
	}
	return self, nil
}

// Toggle is a flag that takes no value.
func Toggle(name, usage string, aliases ...string) cli.Flag {
	return &cli.BoolFlag{Name: name, Usage: usage, Aliases: aliases, DisableDefaultText: true}
}

// Optional returns a flag's value, or nil if it was not given.
func Optional[T any](c *Call, name string, get func(string) T) *T {
	if !c.IsSet(name) {
		return nil
	}
	return new(get(name))
}

func globalFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "output", Aliases: []string{"o"}, Usage: "print `FORMAT`: text, json or ndjson"},
		&cli.StringFlag{Name: "jq", Usage: "filter the JSON output with `EXPR`, printing strings bare"},
		&cli.StringFlag{Name: "state-dir", EnvVars: []string{statedir.EnvVar}, Usage: "the node's state is in `DIR`"},
		&cli.StringFlag{Name: "context", EnvVars: []string{statedir.ContextVar}, Usage: "use the node of `CONTEXT`, instead of the current one's"},
	}
}

// Main runs the program, and returns its exit code.
func Main(root *Command, args []string) int {
	if last := len(args) - 1; last >= 2 && args[1] == completeWord {
		for _, candidate := range complete(root, args[2:last], strings.TrimPrefix(args[last], "+")) {
			fmt.Println(candidate)
		}
		return 0
	}
	out := &Output{Stdout: os.Stdout, Stderr: os.Stderr, program: root.Name, began: time.Now()}
	line := parse(root, args[1:])
	out.command = strings.Join(line.path, ".")
	err := out.configure(line.value("o", "output"), line.value("jq"))
	var result Result
	if err = errors.Join(line.err, err); err == nil {
		program := &cli.App{
			Name: root.Name, Usage: root.Usage, Description: example(root), Version: api.Version, Flags: globalFlags(),
			DisableSliceFlagSeparator: true, ExitErrHandler: func(*cli.Context, error) {}, OnUsageError: usageError,
			Commands: convert(root.Sub, line.path, func(c *Command, ctx *cli.Context) (err error) {
				call := &Call{Context: ctx, Output: out, Dashed: line.dashed, line: line}
				if call.stateDir, err = statedir.Choose(ctx.String("state-dir"), ctx.String("context")); err == nil {
					result, err = c.Run(call)
				}
				return err
			}),
		}
		if err = program.Run(slices.Concat(args[:1], line.path, line.flags, line.rest())); line.help || line.command.Run == nil && err == nil {
			return 0
		}
	}
	return out.finish(result, err)
}

func example(c *Command) string {
	if c.Example == "" && len(c.Sub) > 0 {
		return example(c.Sub[0])
	}
	return "Example:\n  " + strings.ReplaceAll(c.Example, "\n", "\n  ")
}

func usageError(ctx *cli.Context, err error, _ bool) error {
	return fault.New(fault.Usage, "%v", err).Fix("durations are written 30s or 5m; see `%s --help`", ctx.Command.HelpName)
}

// convert leaves out the commands that are not on the path, which would only delay the start.
func convert(commands []*Command, path []string, run func(*Command, *cli.Context) error) []*cli.Command {
	var converted []*cli.Command
	for _, c := range commands {
		if len(path) > 0 && c.Name != path[0] {
			continue
		}
		command := &cli.Command{
			Name: c.Name, Usage: c.Usage, ArgsUsage: c.Args, Args: c.Args != "", Description: example(c), Hidden: c.Hidden, HideHelpCommand: true,
			Flags: slices.Concat(c.Flags, globalFlags()), Subcommands: convert(c.Sub, path[min(1, len(path)):], run), OnUsageError: usageError,
		}
		if c.Run != nil {
			command.Action = func(ctx *cli.Context) error { return run(c, ctx) }
		}
		converted = append(converted, command)
	}
	return converted
}
