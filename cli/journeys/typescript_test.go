//go:build linux

package journeys

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTypeScriptSDKDrivesEveryTool(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	script, err := filepath.Abs("testdata/tsclient/drive.mjs")
	require.NoError(t, err)
	cmd := m.command("node", script, filepath.Join(bin, "meshctl"))
	cmd.Dir = t.TempDir()
	assert.Regexp(t, `^drove \d\d tools\n$`, m.must(cmd))
}
