package cli_test

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/meshd-project/meshd/"

// goList takes relative patterns, since others need modules that no build has downloaded.
func goList(t *testing.T, args ...string) []string {
	cmd := exec.Command("go", append([]string{"list", "-buildvcs=false"}, args...)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func within(path string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return strings.HasPrefix(path+"/", root+"/") })
}

func TestImportsRunDownward(t *testing.T) {
	allowed := map[string][]string{
		"cli":     {"mcp", "node", "leases", "runtime", "mesh"},
		"mcp":     {"mesh/client", "mesh/api"},
		"node":    {"mesh", "leases", "runtime"},
		"leases":  {"mesh/api"},
		"runtime": {"mesh/api"},
		"mesh":    {},
	}
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "../...") {
		paths := strings.Fields(line)
		top, _, _ := strings.Cut(strings.TrimPrefix(paths[0], module), "/")
		require.Contains(t, allowed, top)
		for _, imported := range paths[1:] {
			if own, ok := strings.CutPrefix(imported, module); ok {
				assert.True(t, within(own, append(allowed[top], top)...), "%s imports %s", paths[0], own)
			}
		}
	}
}

func TestPartsStayFreeOfEachOthersLibraries(t *testing.T) {
	const libp2p, tailscale, containerd, raft = "github.com/libp2p", "tailscale.com", "github.com/containerd/containerd", "github.com/hashicorp/raft"
	for _, ban := range []struct {
		part, why string
		libraries []string
	}{
		{"cli/meshctl", "it has to start in milliseconds", []string{libp2p, tailscale, containerd, raft}},
		{"cli/meshd-guest", "every workspace pays for its memory", []string{libp2p, tailscale, containerd, raft}},
		{"leases/...", "it takes any stream layer", []string{libp2p, tailscale, containerd}},
		{"leases/state", "applying a command is a pure function", []string{raft}},
		{"runtime/...", "it knows nothing of peers", []string{libp2p, tailscale, raft}},
	} {
		for _, dependency := range goList(t, "-deps", "../"+ban.part) {
			assert.False(t, within(dependency, ban.libraries...), "%s links %s, but %s", ban.part, dependency, ban.why)
		}
	}
}

// `make test-all` builds this one as `go install` would on a machine with a C compiler.
func TestTheGuestIsStaticEvenWithCgo(t *testing.T) {
	program, err := elf.Open(filepath.Join("..", "bin", "meshd-guest-cgo"))
	require.NoError(t, err)
	defer program.Close()
	assert.False(t, slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }))
}
