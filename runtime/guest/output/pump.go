//go:build linux

package output

import (
	"errors"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	readSize = 64 << 10
	// Buffered is the most that a pipe or a terminal can hold, with one read on top.
	Buffered = 1<<20 + readSize
)

var buffers = sync.Pool{New: func() any { return new([readSize]byte) }}

// Pump reads a pipe or a terminal until its other end closes, so that a child
// which outlives its command never blocks on it or gets SIGPIPE.
type Pump struct {
	raw  syscall.RawConn
	mu   sync.Mutex
	sink func([]byte)
}

// Sink takes a stream.
type Sink struct {
	Take func([]byte)
	// Pace, if set, is called before each read, and may block.
	Pace func()
}

// NewPump passes what is read from f, which must be non-blocking, to sink, and closes f at its end.
func NewPump(f *os.File, sink Sink) *Pump {
	raw, _ := f.SyscallConn()
	p := &Pump{raw: raw, sink: sink.Take}
	go func() {
		defer f.Close()
		for n := 1; n > 0; {
			if sink.Pace != nil {
				sink.Pace()
			}
			if raw.Read(func(fd uintptr) bool { n = p.read(fd); return n >= 0 }) != nil {
				return
			}
		}
	}()
	return p
}

// read returns how many bytes it passed on: zero at the end, and less when none are ready.
func (p *Pump) read(fd uintptr) int {
	buffer := buffers.Get().(*[readSize]byte)
	defer buffers.Put(buffer)
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		n, err := unix.Read(int(fd), buffer[:])
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EAGAIN):
			return -1
		case n <= 0:
			return 0
		default:
			p.sink(buffer[:n])
			return n
		}
	}
}

// Flush returns once all that was written before the call has reached the sink.
func (p *Pump) Flush() {
	_ = p.raw.Control(func(fd uintptr) {
		// A writer that never pauses must not keep it here.
		budget := Buffered
		if size, err := unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0); err == nil {
			budget = size
		}
		for n := 1; n > 0 && budget > 0; budget -= n {
			n = p.read(fd)
		}
	})
}

// Pipe returns a pipe of which one end is for a process that runs as the given
// user, who can then reopen it as /dev/stdout, and the other is non-blocking.
func Pipe(uid, gid int, processWrites bool) (ours, theirs *os.File, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, err
	}
	if !processWrites {
		fds[0], fds[1] = fds[1], fds[0]
	}
	err = errors.Join(unix.SetNonblock(fds[0], true), unix.Fchown(fds[1], uid, gid))
	return os.NewFile(uintptr(fds[0]), "pipe"), os.NewFile(uintptr(fds[1]), "pipe"), err
}

// Tail keeps the end of what comes through a pipe, and returns what reads that.
func Tail(f *os.File, size int) (read func() []byte) {
	log := NewLog(0, size)
	p := NewPump(f, Sink{Take: log.Append})
	return func() []byte {
		p.Flush()
		p.mu.Lock()
		defer p.mu.Unlock()
		return log.Read(0, int(log.Size())).GetData()
	}
}
