package ctl

import (
	"bytes"
	"io"
	"os"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	escape = 0x1b
	// maxSequence bounds an escape sequence that has yet to end.
	maxSequence = 1 << 16
	// typedKeys is how much of a long command is shown key by key.
	typedKeys = 200
)

// viewer passes a workspace's terminal output to a person's terminal. It drops
// queries, which the workspace's emulator has answered and which must not be
// answered twice, and sequences that reach past the screen, such as the clipboard's.
type viewer struct {
	out io.Writer
	// readOnly also drops what would make the terminal send input: mouse and focus reports.
	readOnly    bool
	typingDelay time.Duration
	stop        <-chan struct{}

	held []byte
	// typing is how many more keys of a command are to be shown one by one.
	typing    int
	altScreen bool
}

// shield passes through a viewer what a command prints on a terminal. A pipe or a file gets the exact bytes.
func (c *call) shield() {
	if app.IsTerminal(os.Stdout) {
		c.Stdout = &viewer{out: c.Stdout, readOnly: true}
	}
	if app.IsTerminal(os.Stderr) {
		c.Stderr = &viewer{out: c.Stderr, readOnly: true}
	}
}

func (v *viewer) Write(data []byte) (int, error) {
	rest, shown := append(v.held, data...), []byte(nil) //nolint:gocritic // held is replaced below.
	for len(rest) > 0 {
		plain, _, _ := bytes.Cut(rest, []byte{escape})
		if len(plain) > 0 {
			if plain = client.WholeRunes(plain); len(plain) == 0 && bytes.IndexByte(rest, escape) < 0 {
				break
			}
			n := max(1, len(plain))
			shown, rest = v.text(shown, rest[:n]), rest[n:]
			continue
		}
		n := sequenceLength(rest)
		if n == 0 && len(rest) < maxSequence {
			break
		}
		if n = max(n, 1); v.keep(string(rest[:n])) {
			shown = append(shown, rest[:n]...)
		}
		rest = rest[n:]
	}
	v.held = bytes.Clone(rest)
	_, err := v.out.Write(shown)
	return len(data), err
}

func (v *viewer) text(shown, plain []byte) []byte {
	for _, r := range string(plain) {
		// ENQ is a query, and the C1 controls begin sequences as ESC does.
		if r == 0x05 || r >= 0x80 && r <= 0x9f {
			continue
		}
		if shown = append(shown, string(r)...); v.typing > 0 && v.typingDelay > 0 {
			_, _ = v.out.Write(shown)
			shown, v.typing = shown[:0], v.typing-1
			select {
			case <-time.After(v.typingDelay):
			case <-v.stop:
			}
		}
	}
	return shown
}

// sequenceLength is that of the escape sequence that data starts with, or zero if it has not ended.
func sequenceLength(data []byte) int {
	if len(data) < 2 {
		return 0
	}
	isString, isCSI := strings.IndexByte("]PX^_", data[1]) >= 0, data[1] == '['
	for i := 1; i < len(data); i++ {
		switch b := data[i]; {
		case i == 1 && (isString || isCSI):
		case isString && (b == '\a' || b == '\\' && data[i-1] == escape):
			return i + 1
		case isString:
		case b < 0x20 || b > 0x7e:
			// Broken off.
			return i
		case b >= 0x40, !isCSI && b >= 0x30:
			return i + 1
		}
	}
	return 0
}

func (v *viewer) keep(sequence string) bool {
	final := sequence[len(sequence)-1]
	switch {
	case sequence == api.MarkCommand:
		v.typing = typedKeys
		return false
	case sequence == api.MarkOutput:
		v.typing = 0
		return false
	case len(sequence) < 2, final < 0x30 && final != '\a':
		return false
	case strings.IndexByte("]PX^_", sequence[1]) >= 0:
		// Links and, for someone who types there, the window's title.
		title := strings.HasPrefix(sequence, "\x1b]0;") || strings.HasPrefix(sequence, "\x1b]2;")
		body := strings.TrimSuffix(strings.TrimSuffix(sequence[1:], "\a"), "\x1b\\")
		return (strings.HasPrefix(sequence, "\x1b]8;") || title && !v.readOnly) && utf8.ValidString(body) && !strings.ContainsFunc(body, unicode.IsControl)
	case sequence[1] != '[':
		return final != 'Z'
	case len(sequence) == 2 || final < 0x40:
		// It was broken off, and what follows would complete it.
		return false
	case strings.IndexByte("cntxyiuvw|", final) >= 0 && sequence != "\x1b[u", strings.HasSuffix(sequence, "$p"), strings.HasPrefix(sequence, "\x1b[>") && final == 'q',
		strings.HasPrefix(sequence, "\x1b[?") && (final == 'S' || final == 'm'):
		return false
	case strings.Contains(sequence, "?1049") || strings.Contains(sequence, "?47") || strings.Contains(sequence, "?1047"):
		v.altScreen = final == 'h'
	case v.readOnly && final == 'h' && strings.Contains(sequence, "100"):
		return false
	}
	return true
}

// restore undoes what a program that is still running has done to the terminal.
func (v *viewer) restore() {
	const sane = "\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\r\n"
	_, _ = io.WriteString(v.out, when(v.altScreen, "\x1b[?1049l")+sane)
}
