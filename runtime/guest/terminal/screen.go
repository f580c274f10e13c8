//go:build linux

package terminal

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"

	"github.com/charmbracelet/x/vt"

	"github.com/meshd-project/meshd/mesh/api"
)

const scrollback = 200

// confirmation only names the kind of a wait that the kernel has established.
var confirmation = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)[\[(]\s*y(es)?\s*[/,|]\s*no?\b[^\n]*$`)
})

// screen is the emulator, made safe to share and to feed anything.
type screen struct {
	mu sync.Mutex
	// emulator is nil once the terminal has closed.
	emulator *vt.Emulator
	size     uint64
}

func newScreen(size *api.TerminalSize, answer func([]byte)) *screen {
	emulator := vt.NewEmulator(int(size.GetColumns()), int(size.GetRows()))
	emulator.SetScrollbackSize(scrollback)
	go func() {
		reply := make([]byte, 256)
		for {
			n, err := emulator.Read(reply)
			if err != nil {
				return
			}
			if n > 0 {
				answer(reply[:n])
			}
		}
	}()
	return &screen{emulator: emulator}
}

// use calls f unless the terminal has closed. A sequence that trips the
// emulator costs a wrong screen, where a panic would end the workspace.
func (s *screen) use(f func(*vt.Emulator)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() { _ = recover() }()
	if s.emulator != nil {
		f(s.emulator)
	}
}

func (s *screen) write(data []byte) {
	s.use(func(e *vt.Emulator) {
		s.size += uint64(len(data))
		_, _ = e.Write(data)
		// An empty write is taken only when every answer before it has been sent.
		_, _ = e.InputPipe().Write(nil)
	})
}

func (s *screen) written() (n uint64) {
	s.use(func(*vt.Emulator) { n = s.size })
	return n
}

func (s *screen) resize(size *api.TerminalSize) {
	s.use(func(e *vt.Emulator) { e.Resize(int(size.GetColumns()), int(size.GetRows())) })
}

func (s *screen) forgetScrolled() { s.use((*vt.Emulator).ClearScrollback) }

// text returns the lines that scrolled off and the screen, and the line that the cursor is on.
func (s *screen) text() (all, cursorLine string) {
	s.use(func(e *vt.Emulator) {
		var lines []string
		if !e.IsAltScreen() {
			if e.ScrollbackLen() == scrollback {
				lines = append(lines, fmt.Sprintf("[only the last %d lines above the screen are kept]", scrollback))
			}
			for _, line := range e.Scrollback().Lines() {
				lines = append(lines, strings.TrimRight(line.String(), " "))
			}
		}
		for y, line := range strings.Split(e.String(), "\n") {
			lines = append(lines, strings.TrimRight(line, " \r"))
			if y == e.CursorPosition().Y {
				cursorLine = lines[len(lines)-1]
			}
		}
		all = strings.ToValidUTF8(strings.TrimRight(strings.Join(lines, "\n"), "\n"), "\uFFFD")
	})
	return all, cursorLine
}

func (s *screen) close() {
	s.use(func(e *vt.Emulator) {
		s.emulator = nil
		// The emulator's own Close races with the goroutine that reads it.
		_ = e.InputPipe().(io.Closer).Close()
	})
}
