// Package socket tunes the sockets that are on the path of every call.
package socket

import (
	"net"
	"syscall"
)

// unixBuffer holds several messages of a transfer, so that its two ends wake each other less often.
const unixBuffer = 1 << 20

type stream interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// Conn is a tuned connection.
type Conn struct {
	stream
	raw syscall.RawConn
}

// Tune takes a TCP or Unix connection as the net package has made it.
func Tune(conn net.Conn) *Conn {
	if unix, ok := conn.(*net.UnixConn); ok {
		_ = unix.SetWriteBuffer(unixBuffer)
	}
	raw, _ := conn.(stream).SyscallConn()
	return &Conn{conn.(stream), raw}
}

// Tuned returns a listener whose connections are tuned.
func Tuned(l net.Listener) net.Listener { return listener{l} }

type listener struct{ net.Listener }

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return Tune(conn), nil
}
