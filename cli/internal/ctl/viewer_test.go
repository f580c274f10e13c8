package ctl

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAViewerPassesOnlyWhatDraws(t *testing.T) {
	const draws = "€ \x1b[1;31mred\x1b[0m\x1b[2J\x1b[?1049h\x1b(B\x1b7\x1b]8;;https://example.test\x1b\\\r\n"
	for _, dropped := range []string{
		"\x1b[6n", "\x1b[c", "\x1b[>0c", "\x1b[?2026$p", "\x1b[21t", "\x1b[>q", "\x1b[?u", "\x1bZ", "\x05", "\u009b",
		"\x1b]11;?\a", "\x1b]52;c;aGk=\x1b\\", "\x1bP+q544e\x1b\\", "\x1b]0;title\a", "\x1b[?1000h", "\x1b]8;;\x18\x1b]52;c;aGk=\a",
		"\x1b[6\x05", "\x1b[\x05", "\x1b]8;;\u009d52;c;aGk=\a", "\x1b]8;;\x9d52;c;aGk=\a",
	} {
		for size := 1; size < 9; size++ {
			var shown strings.Builder
			v := &viewer{out: &shown, readOnly: true}
			for chunk := range slices.Chunk([]byte(draws+dropped+draws), size) {
				_, err := v.Write(chunk)
				require.NoError(t, err)
			}
			assert.Equal(t, draws+draws, shown.String(), "%q in pieces of %d", dropped, size)
		}
	}
}
