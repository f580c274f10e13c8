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

// call reads or writes without telling Go's scheduler, which is safe because these sockets never block. Told of a
// system call, an idle process wakes its monitor thread, and that then polls every 20 µs: an eighth of what a node spends on a short call.
func call(trap, fd uintptr, data []byte) (int, syscall.Errno) {
	for {
		n, _, errno := unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)))
		if errno == 0 {
			return int(n), 0
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

func (c *Conn) failure(op string, errno syscall.Errno) error {
	return &net.OpError{Op: op, Net: c.LocalAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}

// read waits until try has something other than EAGAIN to say.
func (c *Conn) read(try func(fd uintptr) (int, syscall.Errno)) (n int, err error) {
	var errno syscall.Errno
	err = c.raw.Read(func(fd uintptr) bool {
		n, errno = try(fd)
		return errno != unix.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case errno != 0:
		return 0, c.failure("read", errno)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

func (c *Conn) Read(buffer []byte) (int, error) {
	if len(buffer) == 0 {
		return 0, nil
	}
	return c.read(func(fd uintptr) (int, syscall.Errno) { return call(unix.SYS_READ, fd, buffer) })
}

// ReadOnReady is how gRPC waits on an idle connection without holding a buffer.
func (c *Conn) ReadOnReady(size int, pool mem.BufferPool) (buffer *[]byte, n int, err error) {
	n, err = c.read(func(fd uintptr) (int, syscall.Errno) {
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

func (c *Conn) Write(data []byte) (written int, err error) {
	var errno syscall.Errno
	err = c.raw.Write(func(fd uintptr) bool {
		var n int
		for errno = 0; errno == 0 && written < len(data); written += n {
			n, errno = call(unix.SYS_WRITE, fd, data[written:])
		}
		return errno != unix.EAGAIN
	})
	if err == nil && errno != 0 {
		err = c.failure("write", errno)
	}
	return written, err
}
