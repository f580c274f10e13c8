//go:build linux

package gateway

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAValueIsMaskedHoweverItIsCut(t *testing.T) {
	const text, want = "abab-secret abab-abab-secret abab-secre", "*********** abab-*********** abab-secre"
	for cut := range len(text) {
		from := io.MultiReader(strings.NewReader(text[:cut]), iotest.HalfReader(strings.NewReader(text[cut:])))
		got, err := io.ReadAll(&masked{from: from, masker: masker{}.with("abab-secret")})
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}
}

func TestMaskingHoldsNoEventBack(t *testing.T) {
	r, w := io.Pipe()
	go func() { _, _ = io.WriteString(w, "data: 1\n\n") }()
	buffer := make([]byte, 100)
	n, err := (&masked{from: r, masker: masker{}.with("abab-secret")}).Read(buffer)
	require.NoError(t, err)
	assert.Equal(t, "data: 1\n\n", string(buffer[:n]))
}
