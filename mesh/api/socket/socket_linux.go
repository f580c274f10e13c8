package socket

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/mem"
)

// direct makes its system calls without telling Go's scheduler, which is safe because they never block. Told of one,
// an idle process wakes its monitor thread, and that then polls every 20 µs: a sixth of what a short call costs.
type direct struct {
	Conn
	raw syscall.RawConn
}

func tune(conn Conn, raw syscall.RawConn) Conn { return direct{conn, raw} }

func call(trap, fd uintptr, data []byte) (int, syscall.Errno) {
	n, _, errno := unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func (d direct) failure(op string, errno syscall.Errno) error {
	return &net.OpError{Op: op, Net: d.LocalAddr().Network(), Source: d.LocalAddr(), Addr: d.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}

// read waits until try has something other than EAGAIN to say.
func (d direct) read(try func(fd uintptr) (int, syscall.Errno)) (n int, err error) {
	var errno syscall.Errno
	err = d.raw.Read(func(fd uintptr) bool {
		n, errno = try(fd)
		return errno != unix.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case errno != 0:
		return 0, d.failure("read", errno)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

func (d direct) Read(buffer []byte) (int, error) {
	if len(buffer) == 0 {
		return 0, nil
	}
	return d.read(func(fd uintptr) (int, syscall.Errno) { return call(unix.SYS_READ, fd, buffer) })
}

// ReadOnReady is how gRPC waits on an idle connection without holding a buffer.
func (d direct) ReadOnReady(size int, pool mem.BufferPool) (buffer *[]byte, n int, err error) {
	n, err = d.read(func(fd uintptr) (int, syscall.Errno) {
		buffer = pool.Get(size)
		n, errno := call(unix.SYS_READ, fd, *buffer)
		if n == 0 {
			pool.Put(buffer)
			buffer = nil
		}
		return n, errno
	})
	return buffer, n, err
}

func (d direct) Write(data []byte) (written int, err error) {
	var errno syscall.Errno
	err = d.raw.Write(func(fd uintptr) bool {
		var n int
		for errno = 0; errno == 0 && written < len(data); written += n {
			n, errno = call(unix.SYS_WRITE, fd, data[written:])
		}
		return errno != unix.EAGAIN
	})
	if err == nil && errno != 0 {
		err = d.failure("write", errno)
	}
	return written, err
}
