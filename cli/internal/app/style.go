package app

import (
	"os"
	"sync"

	"golang.org/x/term"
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
