//go:build linux

package disks_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/runtime/disks"
	"github.com/meshd-project/meshd/runtime/layout"
)

// scratch is not under /tmp, which may be in memory.
func scratch(t *testing.T) string {
	dir, err := os.MkdirTemp("/var/tmp", "meshd-test-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

func run(t *testing.T, script string, args ...string) {
	out, err := exec.Command("sh", append([]string{"-ec", script}, args...)...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func onBtrfs(t *testing.T) string {
	dir := scratch(t)
	run(t, `cd "$0"; truncate -s 512M image; mkfs.btrfs -q image; mkdir fs; mount -o loop image fs`, dir)
	t.Cleanup(func() { run(t, `umount "$0/fs"`, dir) })
	return filepath.Join(dir, "fs")
}

func TestEveryBackendKeepsTheContract(t *testing.T) {
	for name, c := range map[string]struct {
		kind string
		dir  func(*testing.T) string
	}{"plain": {disks.Dir, scratch}, "pool": {disks.Btrfs, scratch}, "own btrfs": {disks.Btrfs, onBtrfs}} {
		t.Run(name, func(t *testing.T) {
			dir := c.dir(t)
			s, err := disks.Open(dir, c.kind)
			require.NoError(t, err)
			defer func() { require.NoError(t, s.Close(true)) }()
			require.NoError(t, s.Create("a"))
			require.NoError(t, s.Create("b"))
			require.NoError(t, s.SetQuota("a", 100<<20))
			info, err := os.Stat(s.Upper("a"))
			require.NoError(t, err)
			assert.EqualValues(t, layout.FirstID, info.Sys().(*syscall.Stat_t).Uid)
			assert.DirExists(t, s.Work("a"))
			require.NoError(t, s.Claim("a"))

			outside, content := scratch(t), bytes.Repeat([]byte("x"), 8<<20)
			require.NoError(t, os.WriteFile(filepath.Join(outside, "file"), content, 0o600))
			require.NoError(t, os.WriteFile(filepath.Join(s.Upper("a"), "file"), content, 0o600))
			run(t, `cd "$0"; ln file twin; ln -s "$1" way-out`, s.Upper("a"), outside)
			used, err := s.Usage("a")
			require.NoError(t, err)
			assert.InDelta(t, 8<<20, used, 1<<20)

			require.NoError(t, s.Close(true))
			s, err = disks.Open(dir, disks.Auto)
			require.NoError(t, err)
			assert.Equal(t, c.kind, s.Kind)
			assert.FileExists(t, filepath.Join(s.Upper("a"), "file"))
			assert.Equal(t, []bool{true, false, false}, []bool{s.Claimed("a"), s.Claimed("b"), s.Claimed("c")})

			require.NoError(t, s.Remove("a"))
			require.NoError(t, s.Remove("a"))
			ids, err := s.List()
			require.NoError(t, err)
			assert.Equal(t, []string{"b"}, ids)
			assert.FileExists(t, filepath.Join(outside, "file"))
		})
	}
}

func TestThePoolGrowsAndShrinksWithNoHoles(t *testing.T) {
	dir := scratch(t)
	s, err := disks.Open(dir, disks.Btrfs)
	require.NoError(t, err)
	defer func() { require.NoError(t, s.Close(true)) }()
	stat := func() (s syscall.Stat_t) {
		assert.NoError(t, syscall.Stat(filepath.Join(dir, "pool.img"), &s))
		return s
	}
	require.NoError(t, s.Create("a"))
	for i, name := range []string{"1", "2", "3"} {
		run(t, `fallocate -l 2G "$0"`, filepath.Join(s.Upper("a"), name))
		require.Eventually(t, func() bool {
			var fs syscall.Statfs_t
			return syscall.Statfs(s.Upper("a"), &fs) == nil && int64(fs.Bavail)*fs.Bsize >= 3<<30
		}, 20*time.Second, 20*time.Millisecond, "after %d files", i+1)
	}
	grown := stat()
	assert.GreaterOrEqual(t, grown.Blocks*512, grown.Size)
	require.NoError(t, s.Remove("a"))
	require.Eventually(t, func() bool { return stat().Size <= grown.Size-3<<30 }, 60*time.Second, 50*time.Millisecond)
}
