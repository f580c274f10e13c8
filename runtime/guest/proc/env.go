//go:build linux

package proc

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Env is an environment, as NAME=VALUE pairs with no name twice.
type Env []string

// Get returns a variable's value.
func (e Env) Get(name string) string {
	for _, pair := range e {
		if len(pair) > len(name) && pair[len(name)] == '=' && strings.HasPrefix(pair, name) {
			return pair[len(name)+1:]
		}
	}
	return ""
}

// With returns a copy in which the given pairs are set.
func (e Env) With(pairs ...string) Env {
	merged := append(make(Env, 0, len(e)+len(pairs)), e...)
next:
	for _, pair := range pairs {
		prefix := pair[:strings.IndexByte(pair, '=')+1]
		for i := range merged {
			if strings.HasPrefix(merged[i], prefix) {
				merged[i] = pair
				continue next
			}
		}
		merged = append(merged, pair)
	}
	return merged
}

// Expand fills ${containerEnv:NAME} and ${containerEnv:NAME:DEFAULT} in from this environment.
func (e Env) Expand(pairs []string) (expanded []string) {
	for _, rest := range pairs {
		pair := ""
		for {
			before, after, found := strings.Cut(rest, "${containerEnv:")
			inside, after, closed := strings.Cut(after, "}")
			if !found || !closed {
				break
			}
			name, otherwise, _ := strings.Cut(inside, ":")
			pair, rest = pair+before+cmp.Or(e.Get(name), otherwise), after
		}
		expanded = append(expanded, pair+rest)
	}
	return expanded
}

// LookPath finds a program on this environment's PATH, for a command that runs in dir.
func (e Env) LookPath(name, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, entry := range filepath.SplitList(e.Get("PATH")) {
		path := filepath.Join(entry, name)
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		if info, err := os.Stat(path); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return path, nil
		}
	}
	return "", fault.New(fault.FileNotFound, "the workspace has no program %.200q", name).Fix("install it, or check the name")
}
