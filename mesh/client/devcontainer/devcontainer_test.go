package devcontainer_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/meshd-project/meshd/mesh/client/devcontainer"
)

func TestAFileReadsAsPeopleSaveIt(t *testing.T) {
	const clean = "// ours\n{\n\"image\": \"debian\", /* for now */\n\"containerEnv\": {\"WHO\": \"José\"},\n\"forwardPorts\": [3000,],\n} // end"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for _, saved := range []string{clean, "\uFEFF" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), wide} {
		c, err := devcontainer.Parse([]byte(saved), "/work")
		require.NoError(t, err, "%q", saved)
		assert.Equal(t, devcontainer.Config{Image: "debian", Env: []string{"WHO=José"}, Ports: []uint32{3000}, Unsupported: []string{}}, c)
	}
	_, err = devcontainer.Parse([]byte(strings.Replace(clean, "é", "\xe9", 1)), "/work")
	assert.ErrorContains(t, err, "invalid UTF-8")
}
