package sshd

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOneCommandsSettingsRedirectNoOtherSSH(t *testing.T) {
	s, paths := Setup{t.TempDir()}, map[string]string{}
	for _, mesh := range []string{"included", "work", "home"} {
		path, err := s.Write([]string{"meshctl", "ssh-proxy", "--state-dir", mesh}, mesh == "included")
		require.NoError(t, err)
		paths[mesh] = path
	}
	for mesh, path := range paths {
		settings, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Contains(t, string(settings), "--state-dir "+mesh)
	}
}
