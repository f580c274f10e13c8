package config_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/config"
)

func saved(t *testing.T, text string) statedir.Dir {
	dir := statedir.Dir(t.TempDir())
	require.NoError(t, os.WriteFile(dir.Join("config.json"), []byte(text), 0o600))
	return dir
}

func TestSettingsReadAsPeopleSaveThem(t *testing.T) {
	const clean = `{"name": "rack", "base_image": "/srv/café.tar", "hold_idle": "10m"}`
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for _, text := range []string{clean, "\uFEFF" + clean + "\r\n", utf16, "// Ours.\r\n" + clean[:len(clean)-1] + ", /* so far */\r\n}"} {
		c, err := config.Load(saved(t, text))
		require.NoError(t, err, "%q", text)
		assert.Equal(t, config.Config{Name: "rack", BaseImage: "/srv/café.tar", HoldIdle: config.Duration(10 * time.Minute)}, c)
	}
	for text, cause := range map[string]string{`{"nome": "rack"}`: "nome", "{\n\"name\" \"rack\"}": "line 2", `{"hold_idle": "10"}`: "unit"} {
		_, err := config.Load(saved(t, text))
		assert.ErrorContains(t, err, cause)
	}
}

func TestSavingKeepsComments(t *testing.T) {
	dir := saved(t, "{\n// The one by the door.\n\"name\": \"rack\",\n\"tailnet\": true,\n}")
	want := config.Config{Name: "rack1", Listen: ":1"}
	require.NoError(t, config.Save(dir, want))
	got, err := config.Load(dir)
	require.NoError(t, err)
	assert.Equal(t, want, got)
	text, err := os.ReadFile(dir.Join("config.json"))
	require.NoError(t, err)
	assert.Contains(t, string(text), "// The one by the door.")
}
