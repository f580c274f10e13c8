//go:build linux

package trees_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/trees"
	"github.com/meshd-project/meshd/runtime/vault"
)

func newVault(t testing.TB) *vault.Vault {
	v, err := vault.Open(t.TempDir(), func() error { return nil })
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, v.Close()) })
	return v
}

func entry(kind api.TreeEntry_Kind, path, target string) *api.TreeEntry {
	return &api.TreeEntry{Kind: kind, Path: []byte(path), Target: []byte(target), Mode: 0o755}
}

const (
	file, directory, symlink, hardLink = api.TreeEntry_KIND_FILE, api.TreeEntry_KIND_DIRECTORY, api.TreeEntry_KIND_SYMLINK, api.TreeEntry_KIND_HARD_LINK
)

func TestAManifestThatLeadsOutsideIsRefused(t *testing.T) {
	v := newVault(t)
	for name, entries := range map[string]trees.Manifest{
		"up":                    {entry(file, "../x", "")},
		"dot dot":               {entry(directory, "..", ""), entry(file, "../x", "")},
		"absolute":              {entry(file, "/x", "")},
		"through a symlink":     {entry(symlink, "a", "/tmp"), entry(file, "a/x", "")},
		"over a symlink":        {entry(symlink, "a", "/tmp/x"), entry(file, "a", "")},
		"a link to the outside": {entry(hardLink, "a", "../x")},
		"a link through one":    {entry(symlink, "a", "/etc"), entry(hardLink, "b", "a/passwd")},
		"the host's root":       {{Path: []byte("a"), Uid: 1<<32 - 0x70000000}},
	} {
		root, err := append(trees.Manifest{entry(directory, "", "")}, entries...).Store(v)
		require.NoError(t, err)
		_, err = trees.Load(v, root)
		assert.True(t, fault.Is(err, fault.Corrupt), "%s: %v", name, err)
	}
}

// Any two manifests that load, applied one after the other, leave the second and touch nothing outside.
func TestOneRandomManifestAfterAnother(t *testing.T) {
	v, outside := newVault(t), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "a"), []byte("untouched"), 0o600))
	state := func() string {
		out, err := exec.Command("find", outside, "-printf", "%p %m %U %s %T@ %n\n").Output()
		require.NoError(t, err)
		return string(out)
	}
	untouched := state()
	random := func(r *rand.Rand) (m trees.Manifest) {
		var fill func(dir string)
		fill = func(dir string) {
			for _, name := range []string{"a", "b", "c"} {
				e := entry(api.TreeEntry_Kind(r.IntN(7)), filepath.Join(dir, name), "")
				switch earlier := m[r.IntN(len(m))]; {
				case e.GetKind() == hardLink && earlier.GetKind() == file:
					e.Mode, e.Target = 0, earlier.GetPath()
				case e.GetKind() == symlink:
					e.Mode, e.Target = 0o777, []byte([]string{outside, outside + "/a"}[r.IntN(2)])
				case e.GetKind() == api.TreeEntry_KIND_WHITEOUT:
					e.Mode = 0
				case e.GetKind() == file:
					for range r.IntN(3) {
						data := slices.Repeat([]byte{byte(1 + r.IntN(2))}, 1+r.IntN(2))
						h, err := v.Put(data)
						require.NoError(t, err)
						e.Extents = append(e.Extents, &api.TreeEntry_Extent{Hash: h[:], Size: int64(len(data))})
					}
				case e.GetKind() > api.TreeEntry_KIND_WHITEOUT, e.GetKind() == hardLink:
					continue
				}
				if m = append(m, e); e.GetKind() == directory && len(dir) < 4 {
					fill(string(e.GetPath()))
				}
			}
		}
		m = trees.Manifest{entry(directory, "", "")}
		fill("")
		return m
	}
	scan := func(dir string) trees.Manifest {
		m, err := trees.Scan{Settled: time.Unix(0, 0)}.Run(t.Context(), dir)
		require.NoError(t, err)
		return m
	}
	for seed := range uint64(400) {
		r, updated, fresh := rand.New(rand.NewPCG(seed, 0)), t.TempDir(), t.TempDir()
		first, second := random(r), random(r)
		require.NoError(t, trees.Apply(t.Context(), updated, nil, first, v), "seed %d", seed)
		require.NoError(t, trees.Apply(t.Context(), updated, first, second, v), "seed %d", seed)
		require.NoError(t, trees.Apply(t.Context(), fresh, nil, second, v), "seed %d", seed)
		require.True(t, slices.EqualFunc(scan(fresh), scan(updated), func(a, b *api.TreeEntry) bool { return proto.Equal(a, b) }), "seed %d", seed)
		require.Len(t, scan(fresh), len(second))
	}
	assert.Equal(t, untouched, state())
}

// Each line is an entry's kind, path and target.
func FuzzManifests(f *testing.F) {
	f.Add(fmt.Sprintf("%d d\n%d d/f\n%d s ../outside\n%d l d/f", directory, file, symlink, hardLink))
	f.Add(fmt.Sprintf("%d s ../outside\n%d l s\n%d s/f", symlink, hardLink, file))
	f.Fuzz(func(t *testing.T, text string) {
		v, parent, m := newVault(t), t.TempDir(), trees.Manifest{entry(directory, "", "")}
		for line := range strings.Lines(text) {
			e := entry(file, "", "")
			_, _ = fmt.Sscan(line, &e.Kind, &e.Path, &e.Target)
			m = append(m, e)
		}
		root, err := m.Store(v)
		require.NoError(t, err)
		if m, err = trees.Load(v, root); err != nil {
			require.True(t, fault.Is(err, fault.Corrupt), err)
			return
		}
		inside, outside := filepath.Join(parent, "inside"), filepath.Join(parent, "outside")
		require.NoError(t, errors.Join(os.Mkdir(inside, 0o700), os.Mkdir(outside, 0o700)))
		_, _ = trees.Apply(t.Context(), inside, nil, m, v), trees.WriteLayer(io.Discard, m, v)
		info, err := os.Stat(outside)
		require.NoError(t, err)
		assert.Equal(t, os.ModeDir|0o700, info.Mode())
		require.NoError(t, errors.Join(os.Remove(outside), os.RemoveAll(inside), os.Remove(parent)), "something was written outside")
	})
}
