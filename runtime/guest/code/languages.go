//go:build linux

// Package code runs source code in a workspace: Python and JavaScript in
// interpreters that keep their state, and other languages as scripts.
package code

import (
	_ "embed"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/proc"
)

var (
	//go:embed driver.py
	pythonDriver string
	//go:embed driver.js
	nodeDriver string
)

// Language says how to run one.
type Language struct {
	names []string
	// commands are tried in order. The driver's text or the script's path follows.
	commands [][]string
	driver   string
	file     string
	install  string
}

var languages = []*Language{
	{names: []string{"python", "python3", "py"}, commands: [][]string{{"python3", "-u", "-c"}}, driver: pythonDriver, install: "sudo apt install python3"},
	{names: []string{"javascript", "js", "node"}, commands: [][]string{{"node", "-e"}}, driver: nodeDriver, install: "sudo apt install nodejs"},
	{names: []string{"bash", "sh", "shell"}, commands: [][]string{{"bash"}}, file: "main.sh", install: "sudo apt install bash"},
	{names: []string{"typescript", "ts"}, commands: [][]string{{"tsx"}, {"bun", "run"}, {"deno", "run", "-A"}}, file: "main.mts", install: "npm install -g tsx"},
	{names: []string{"r"}, commands: [][]string{{"Rscript"}}, file: "main.R", install: "sudo apt install r-base-core"},
	{names: []string{"java"}, commands: [][]string{{"java"}}, file: "Main.java", install: "sudo apt install default-jdk-headless"},
}

// Find returns a language by any of its names.
func Find(name string) (*Language, error) {
	var known []string
	for _, l := range languages {
		if slices.Contains(l.names, strings.ToLower(name)) {
			return l, nil
		}
		known = append(known, l.names[0])
	}
	return nil, fault.Unknown(fault.Invalid, "language", name, known, "use one of "+strings.Join(known, ", "))
}

// Stateful reports whether the language keeps an interpreter between runs.
func (l *Language) Stateful() bool { return l.driver != "" }

func (l *Language) command(c proc.Command) ([]string, error) {
	for _, argv := range l.commands {
		if _, err := c.Env.LookPath(argv[0], c.Dir); err == nil {
			return slices.Clone(argv), nil
		}
	}
	return nil, fault.New(fault.FileNotFound, "the workspace has no %s, which runs %s", l.commands[0][0], l.names[0]).
		Fix("run `%s` in it", l.install)
}

// Script is source in a file of its own, and the command that runs it.
type Script struct {
	Argv []string
	dir  string
}

// Script prepares source to run as the given command would.
func (l *Language) Script(source string, c proc.Command) (*Script, error) {
	argv, err := l.command(c)
	if err != nil {
		return nil, err
	}
	return WriteScript(argv, l.file, source, c.User)
}

// WriteScript puts source in a file that only the user can read, in memory, and adds its path to argv.
func WriteScript(argv []string, name, source string, u *proc.User) (*Script, error) {
	dir, err := os.MkdirTemp("/dev/shm", "meshd-")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, name)
	s := &Script{Argv: append(argv, path), dir: dir}
	if err := errors.Join(os.WriteFile(path, []byte(source), 0o600), os.Chown(path, u.UID, u.GID), os.Chown(dir, u.UID, u.GID)); err != nil {
		s.Remove()
		return nil, err
	}
	return s, nil
}

// Remove deletes the file. A nil Script has none.
func (s *Script) Remove() {
	if s != nil {
		_ = os.RemoveAll(s.dir)
	}
}
