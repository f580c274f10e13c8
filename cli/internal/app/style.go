package app

import (
	"io"
	"os"
	"sync"

	"golang.org/x/term"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Style is a way to show text on a terminal. The zero value is plain.
type Style string

// The styles.
const (
	Bold   Style = "1"
	Dim    Style = "2"
	Red    Style = "31"
	Green  Style = "32"
	Yellow Style = "33"
	Cyan   Style = "36"
)

// IsTerminal reports whether a person is at the other end.
func IsTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

var colourful = sync.OnceValue(func() bool {
	return os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb" && IsTerminal(os.Stdout)
})

// Paint styles text for stdout, unless that is no terminal or NO_COLOR is set.
func Paint(style Style, text string) string {
	if style == "" || text == "" || !colourful() {
		return text
	}
	return "\x1b[" + string(style) + "m" + text + "\x1b[0m"
}

// TextOf reads text as a user's editor or shell has saved it, with or without a byte-order mark.
func TextOf(r io.Reader) io.Reader { return transform.NewReader(r, unicode.BOMOverride(transform.Nop)) }
