package daemon

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/statedir"
)

func TestStderrFollowsTheLogWhenItRotates(t *testing.T) {
	stderr, err := unix.Dup(2)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Dup3(stderr, 2, 0)) }()
	dir := statedir.Dir(t.TempDir())
	log := logWriter(dir, true)
	for _, line := range [][]byte{make([]byte, logMiB<<20-1), []byte("rotated\n")} {
		_, err := log.Write(line)
		require.NoError(t, err)
	}
	fmt.Fprintln(os.Stderr, "panic")
	fmt.Fprintln(log, "after")
	kept, err := os.ReadFile(dir.Join(logFile))
	require.NoError(t, err)
	assert.Equal(t, "rotated\npanic\nafter\n", string(kept))
}
