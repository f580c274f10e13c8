package app

import (
	"cmp"
	"flag"
	"io"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// commandLine is the arguments, sorted. urfave/cli stops reading flags at the
// first positional argument, so they are handed to it in the order it needs.
type commandLine struct {
	command                 *Command
	path, flags, positional []string
	dashed, help            bool
	// mixed is true if a flag or `--` follows a positional argument.
	mixed bool
	err   error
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
		l.err = cmp.Or(l.checkCount(root), l.checkEmpty())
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
		l.mixed = l.mixed || isFlag(arg) && len(l.positional) > 0
		switch {
		case arg == "--":
			l.positional, l.dashed, i = append(l.positional, args[i+1:]...), len(l.positional) == 0, len(args)
		case !isFlag(arg):
			l.positional = append(l.positional, arg)
		case (name == "h" || name == "help") && (!l.mixed || l.command.Args != remoteCommand) || l.command == root && (name == "v" || name == "version"):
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
	case l.command.Args == remoteCommand && l.mixed && len(l.positional) > 1:
		// Else `exec make -n install` would run `make install`.
		return fault.New(fault.Usage, "a flag among the command's words may be %s's or the command's", root.Name).Fix("quote the command, or put `--` before it")
	}
	return nil
}

// remoteCommand is the Args of a command that runs another.
const remoteCommand = "COMMAND..."

// checkEmpty keeps an unset variable in a script from coming to mean the selected workspace, or oneself.
func (l *commandLine) checkEmpty() error {
	const hint = "leave it out for the default, and check that your variables are set"
	names := strings.Fields(l.command.Args)
	for i, value := range l.positional {
		name := strings.Trim(names[min(i, len(names)-1)], "[].")
		if value == "" && name != "TEXT" && !strings.HasSuffix(name, "-TEXT") && (i == 0 || name != "COMMAND" && name != "ARG") {
			return fault.New(fault.Usage, "%s is empty", name).Fix(hint)
		}
	}
	for _, given := range l.flags {
		if name, empty := strings.CutSuffix(given, "="); empty && slices.Contains(identifying, strings.TrimLeft(name, "-")) {
			return fault.New(fault.Usage, "%s is empty", name).Fix(hint)
		}
	}
	return nil
}

// identifying are the flags that say what is acted on, or for whom.
var identifying = []string{"e", "env", "member", "team", "node", "session", "run", "checkpoint", "user", "cwd", "state-dir", "context"}
