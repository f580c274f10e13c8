package tunnel

import (
	"io"
	"net"
	"sync"
	"time"
)

// Inbox is a net.Listener for connections that were accepted elsewhere.
type Inbox struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

// NewInbox returns an inbox that claims an address.
func NewInbox(addr net.Addr) *Inbox {
	return &Inbox{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
}

// Deliver waits for the connection to be accepted, or closes it if the inbox is.
func (l *Inbox) Deliver(conn net.Conn) {
	select {
	case l.conns <- conn:
	case <-l.closed:
		_ = conn.Close()
	}
}

// Addr implements net.Listener.
func (l *Inbox) Addr() net.Addr { return l.addr }

// Accept implements net.Listener.
func (l *Inbox) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close implements net.Listener.
func (l *Inbox) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

// Over makes a net.Conn, with no addresses and no deadlines, of two streams.
func Over(r io.Reader, w io.WriteCloser) net.Conn {
	return struct {
		idle
		io.Reader
		io.WriteCloser
	}{Reader: r, WriteCloser: w}
}

// idle is the part of net.Conn that a stream has no use for.
type idle struct{}

func (idle) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (idle) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (idle) SetDeadline(time.Time) error      { return nil }
func (idle) SetReadDeadline(time.Time) error  { return nil }
func (idle) SetWriteDeadline(time.Time) error { return nil }
