// Package idle tells when a node has had no client for a while.
package idle

import (
	"net"
	"sync"
	"time"
)

// Timer runs while no connection is open. The nil one never does.
type Timer struct {
	after time.Duration
	mu    sync.Mutex
	open  int
	timer *time.Timer
}

// New returns a timer that calls then.
func New(after time.Duration, then func()) *Timer {
	return &Timer{after: after, timer: time.AfterFunc(after, then)}
}

func (t *Timer) add(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open += n; t.open == 0 {
		t.timer.Reset(t.after)
	} else {
		t.timer.Stop()
	}
}

// Watch counts a listener's connections.
func (t *Timer) Watch(l net.Listener) net.Listener {
	if t == nil {
		return l
	}
	return listener{l, t}
}

type listener struct {
	net.Listener
	timer *Timer
}

func (l listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.timer.add(1)
	return &conn{accepted, sync.OnceFunc(func() { l.timer.add(-1) })}, nil
}

type conn struct {
	net.Conn
	closed func()
}

func (c *conn) Close() error {
	c.closed()
	return c.Conn.Close()
}
