package statedir

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAUserWithANodeOfTheirOwnIsNotLedToTheMachines(t *testing.T) {
	if os.Geteuid() == 0 {
		require.NoError(t, syscall.Seteuid(4002))
		t.Cleanup(func() { require.NoError(t, syscall.Seteuid(0)) })
	}
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	own, err := ForNode("")
	require.NoError(t, err)
	sockets, _ := Sockets("")
	assert.Equal(t, []string{own.Socket(), filepath.Join(Machine().systemRunDir(), socket)}, sockets)
	require.NoError(t, os.MkdirAll(string(own), 0o700))
	require.NoError(t, os.WriteFile(own.Join(ViewFile), nil, 0o600))
	sockets, _ = Sockets("")
	assert.Equal(t, []string{own.Socket()}, sockets)
}
