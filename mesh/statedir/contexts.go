package statedir

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// A context is a state directory with a name, for a user who is in several meshes.
const (
	// ContextVar names the context for both programs.
	ContextVar = "MESHD_CONTEXT"
	// DefaultContext is the directory that is used without one.
	DefaultContext = "default"
)

// Contexts is the directory that holds a user's contexts.
type Contexts string

// OpenContexts finds it.
func OpenContexts() (Contexts, error) {
	config, err := os.UserConfigDir()
	return Contexts(filepath.Join(config, "meshd-contexts")), err
}

// CurrentFile holds the name of the context that is in use.
func (c Contexts) CurrentFile() string { return filepath.Join(string(c), ".current") }

// Current is that name.
func (c Contexts) Current() string {
	name, _ := os.ReadFile(c.CurrentFile())
	return cmp.Or(strings.TrimSpace(string(name)), DefaultContext)
}

// Names lists the contexts.
func (c Contexts) Names() []string {
	names := []string{DefaultContext}
	entries, _ := os.ReadDir(string(c))
	for _, e := range entries {
		if e.IsDir() {
			names = append(names, e.Name())
		}
	}
	return names
}

// Path is a context's directory as ForNode takes it.
func (c Contexts) Path(name string) (string, error) {
	if name == DefaultContext {
		return "", nil
	}
	return filepath.Join(string(c), name), fault.CheckName("context", name)
}

// Choose returns the path for ForNode: the one given, else that of the context given, else that of the current one.
func Choose(path, context string) (string, error) {
	contexts, err := OpenContexts()
	// A service may have no home directory, and then has no contexts.
	if path != "" || err != nil && context == "" {
		return path, nil
	} else if err != nil {
		return "", err
	}
	return contexts.Path(cmp.Or(context, contexts.Current()))
}
