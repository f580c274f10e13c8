// Package app is what meshd and meshctl share as programs: a command tree on
// urfave/cli that takes flags anywhere, one output format, and one mapping
// from errors to exit codes.
package app

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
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
			Commands: convert(root.Sub, func(c *Command, ctx *cli.Context) (err error) {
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

func convert(commands []*Command, run func(*Command, *cli.Context) error) []*cli.Command {
	var converted []*cli.Command
	for _, c := range commands {
		command := &cli.Command{
			Name: c.Name, Usage: c.Usage, ArgsUsage: c.Args, Args: c.Args != "", Description: example(c), Hidden: c.Hidden, HideHelpCommand: true,
			Flags: slices.Concat(c.Flags, globalFlags()), Subcommands: convert(c.Sub, run), OnUsageError: usageError,
		}
		if c.Run != nil {
			command.Action = func(ctx *cli.Context) error { return run(c, ctx) }
		}
		converted = append(converted, command)
	}
	return converted
}

// commandLine is the arguments, sorted. urfave/cli stops reading flags at the
// first positional argument, so they are handed to it in the order it needs.
type commandLine struct {
	command                 *Command
	path, flags, positional []string
	dashed, help            bool
	err                     error
}

func (l *commandLine) rest() []string {
	if len(l.positional) == 0 {
		return nil
	}
	return append([]string{"--"}, l.positional...)
}

// value returns a flag's before urfave/cli has run, so that even a usage error comes in the format asked for.
func (l *commandLine) value(names ...string) (value string) {
	for _, given := range l.flags {
		if name, v, _ := strings.Cut(strings.TrimLeft(given, "-"), "="); slices.Contains(names, name) {
			value = v
		}
	}
	return value
}

func parse(root *Command, args []string) *commandLine {
	l := &commandLine{command: root}
	var later []string
	// The command comes first, since it says which flags take a value.
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case len(l.command.Sub) == 0 || arg == "--":
			later, i = append(later, args[i:]...), len(args)
		case arg == "help":
			later = append(later, "--help")
		case isFlag(arg):
			later = append(later, arg)
			if slices.Contains([]string{"o", "output", "jq", "state-dir", "context", "e", "env"}, strings.TrimLeft(arg, "-")) && i+1 < len(args) {
				i++
				later = append(later, args[i])
			}
		default:
			l.descend(root, arg)
		}
	}
	l.sort(root, later)
	if l.err == nil && !l.help {
		l.err = l.checkCount(root)
	}
	return l
}

func isFlag(arg string) bool { return len(arg) > 1 && arg[0] == '-' }

func (l *commandLine) name(root *Command) string {
	return strings.Join(append([]string{root.Name}, l.path...), " ")
}

func (l *commandLine) descend(root *Command, word string) {
	for _, sub := range l.command.Sub {
		if sub.Name == word {
			l.command, l.path = sub, append(l.path, word)
			return
		}
	}
	l.err = fault.Unknown(fault.Usage, "command", word, l.command.visible(), "see `"+l.name(root)+" --help`")
	l.command = &Command{}
}

func (l *commandLine) sort(root *Command, args []string) {
	set := flag.NewFlagSet("", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	var known []string
	for _, f := range slices.Concat(l.command.Flags, globalFlags()) {
		_ = f.Apply(set)
		known = append(known, "--"+f.Names()[0])
	}
	for i := 0; i < len(args); i++ {
		arg := args[i]
		name, _, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		defined := set.Lookup(name)
		switch {
		case arg == "--":
			l.positional, l.dashed, i = append(l.positional, args[i+1:]...), len(l.positional) == 0, len(args)
		case !isFlag(arg):
			l.positional = append(l.positional, arg)
		case name == "h" || name == "help" || l.command == root && (name == "v" || name == "version"):
			l.help, l.flags, l.positional, i = true, []string{arg}, nil, len(args)
		case defined == nil && l.err == nil:
			l.err = fault.Unknown(fault.Usage, "flag", "--"+name, known, "see `"+l.name(root)+" --help`, or put `--` before an argument that starts with -")
		case defined == nil, hasValue, isSwitch(defined):
			l.flags = append(l.flags, arg)
		case i+1 == len(args):
			l.err = fault.New(fault.Usage, "%s needs a value", arg).Fix("see `%s --help`", l.name(root))
		default:
			i++
			l.flags = append(l.flags, arg+"="+args[i])
		}
	}
}

func isSwitch(f *flag.Flag) bool {
	_, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok
}

func (l *commandLine) checkCount(root *Command) error {
	names := strings.Fields(l.command.Args)
	required := len(slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name[0] == '[' }))
	usage := strings.TrimSpace(l.name(root) + " " + l.command.Args)
	switch {
	case len(l.positional) < required:
		return fault.New(fault.Usage, "%s is missing", strings.TrimSuffix(names[len(l.positional)], "...")).Fix("write `%s`", usage)
	case len(l.positional) > len(names) && !strings.Contains(l.command.Args, "..."):
		return fault.New(fault.Usage, "%.64q is one argument too many", l.positional[len(names)]).Fix("write `%s`", usage)
	case slices.Contains(l.positional[:required], "") && !strings.Contains(l.command.Args, "TEXT") && !l.dashed:
		// An unset variable in a script must not come to mean "the selected workspace".
		return fault.New(fault.Usage, "an argument is empty").Fix("write `%s`", usage)
	}
	return nil
}
