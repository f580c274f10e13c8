//go:build linux

// Package terminal is a pseudo-terminal with an emulator behind it, which
// renders the screen and answers queries, and with the kernel's word on whether
// the program in it waits for input.
package terminal

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/guest/output"
)

const (
	// maxLine is the longest line that the kernel's line editor delivers whole.
	maxLine = 4095
	// stallTime is how long a program may leave input unread before the rest is refused.
	stallTime = 10 * time.Second
)

// Terminal is one pseudo-terminal.
type Terminal struct {
	// Slave is the program's end.
	Slave  *os.File
	master *os.File
	index  int
	pump   *output.Pump
	screen *screen

	// typing serializes input. line counts the bytes typed since the last newline.
	typing sync.Mutex
	line   int
}

// CheckSize enforces the range of a terminal's size.
func CheckSize(size *api.TerminalSize) error {
	if min(size.GetColumns(), size.GetRows()) < 1 || max(size.GetColumns(), size.GetRows()) > api.MaxTerminalSide {
		return fault.New(fault.Invalid, "a terminal cannot be %dx%d", size.GetColumns(), size.GetRows()).
			Fix("give columns and rows from 1 to %d", api.MaxTerminalSide)
	}
	return nil
}

// Open makes a terminal for a user. All that programs write to it goes to sink too.
func Open(size *api.TerminalSize, uid int, sink output.Sink) (_ *Terminal, err error) {
	if err := CheckSize(size); err != nil {
		return nil, err
	}
	t := &Terminal{}
	if t.master, err = os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK, 0); err != nil {
		return nil, err
	}
	err = t.control(func(fd int) (err error) {
		t.index, err = unix.IoctlGetInt(fd, unix.TIOCGPTN)
		return errors.Join(err, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	})
	var slave int
	if err == nil {
		slave, err = unix.Open(slavePath(t.index), unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return nil, errors.Join(err, t.master.Close())
	}
	t.Slave = os.NewFile(uintptr(slave), "terminal")
	if modes, err := unix.IoctlGetTermios(slave, unix.TCGETS); err == nil {
		modes.Iflag |= unix.IUTF8
		_ = unix.IoctlSetTermios(slave, unix.TCSETS, modes)
	}
	t.screen = newScreen(size, t.answer)
	t.pump = output.NewPump(t.master, output.Sink{Take: func(data []byte) { t.screen.write(data); sink.Take(data) }, Pace: sink.Pace})
	return t, errors.Join(t.Slave.Chown(uid, -1), t.Resize(size))
}

func slavePath(index int) string { return fmt.Sprint("/dev/pts/", index) }

func (t *Terminal) control(f func(master int) error) error {
	raw, err := t.master.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return fault.New(fault.Conflict, "the terminal has ended").Fix("start another")
	}
	return err
}

// answer sends the emulator's reply to a query, or drops it if the program reads nothing.
func (t *Terminal) answer(reply []byte) {
	_ = t.control(func(fd int) error {
		_, err := unix.Write(fd, reply)
		return err
	})
}

// Resize changes the size, which the program hears of by SIGWINCH.
func (t *Terminal) Resize(size *api.TerminalSize) error {
	if err := CheckSize(size); err != nil {
		return err
	}
	return t.control(func(fd int) error {
		t.screen.resize(size)
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(size.GetColumns()), Row: uint16(size.GetRows())})
	})
}

// Type sends input. Unless it comes from a keyboard, a line that the kernel would cut is refused whole.
func (t *Terminal) Type(ctx context.Context, group cgroup.Dir, data []byte, keyboard bool) error {
	t.typing.Lock()
	defer t.typing.Unlock()
	line, longest := t.line, 0
	for _, b := range data {
		if line++; b == '\n' || b == '\r' || b == 'D'&0x1f || b == 'C'&0x1f {
			line = 0
		}
		longest = max(longest, line)
	}
	if !keyboard && longest > maxLine && t.probe(group).canonical {
		return fault.New(fault.TooLarge, "the program reads whole lines, and a terminal cuts one at %d bytes, so nothing was sent", maxLine).
			Fix("split the line, or pass it in a file or on the stdin of a plain command")
	}
	if t.line = line; len(data) > 0 {
		t.screen.forgetScrolled()
	}
	for rest := bytes.NewBuffer(data); rest.Len() > 0; {
		if err := ctx.Err(); err != nil {
			return err
		}
		_ = t.master.SetWriteDeadline(time.Now().Add(stallTime))
		unblock := context.AfterFunc(ctx, func() { _ = t.master.SetWriteDeadline(time.Now()) })
		left := rest.Len()
		n, err := t.master.Write(rest.Next(4096))
		unblock()
		if err != nil {
			return fault.New(fault.Conflict, "the program took only %d of %d bytes of input", len(data)-left+n, len(data)).
				Fix("it has ended or is not reading; look at the screen before sending more")
		}
	}
	return nil
}

// Screen returns what a person would see if the program waits for them, or if
// it is wanted regardless. Otherwise it returns nil. Stirring means that another process may be about to add to it.
func (t *Terminal) Screen(group cgroup.Dir, regardless bool) (_ *api.Screen, stirring bool) {
	state := t.settled(group)
	if !state.waiting && !regardless {
		return nil, false
	}
	text, cursorLine := t.screen.text()
	s := &api.Screen{Text: text, InputWait: state.waiting}
	switch {
	case !state.waiting:
	case state.canonical && !state.echo:
		s.Prompt = api.Screen_PROMPT_PASSWORD
	case confirmation().MatchString(cursorLine):
		s.Prompt = api.Screen_PROMPT_CONFIRMATION
	default:
		s.Prompt = api.Screen_PROMPT_INTERACTIVE
	}
	return s, state.stirring
}

// Waiting reports whether the program waits for input.
func (t *Terminal) Waiting(group cgroup.Dir) bool { return t.settled(group).waiting }

// settled is the state with all output so far on the screen. Rendering that
// output may answer a query, and so end the wait, which the second look sees.
func (t *Terminal) settled(group cgroup.Dir) state {
	if !t.probe(group).waiting {
		return state{}
	}
	t.pump.Flush()
	written := t.screen.written()
	s := t.probe(group)
	t.pump.Flush()
	s.waiting = s.waiting && written == t.screen.written()
	return s
}

// Close hangs up, and returns the last screen.
func (t *Terminal) Close() *api.Screen {
	t.pump.Flush()
	_ = t.master.Close()
	_ = t.Slave.Close()
	text, _ := t.screen.text()
	t.screen.close()
	return &api.Screen{Text: text}
}
