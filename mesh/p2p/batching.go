package p2p

import (
	"bufio"
	"context"
	"net"
	"sync"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/sec"
)

const batchSize = 256 << 10

// batching puts buffers beneath TLS, which would make a system call for every 16 KiB record.
type batching struct{ sec.SecureTransport }

func (b batching) SecureInbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	wire := newWire(raw)
	conn, err := b.SecureTransport.SecureInbound(ctx, wire, id)
	return batchedConn{conn, wire}, err
}

func (b batching) SecureOutbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	wire := newWire(raw)
	conn, err := b.SecureTransport.SecureOutbound(ctx, wire, id)
	return batchedConn{conn, wire}, err
}

type batchedConn struct {
	sec.SecureConn
	wire *wire
}

func (c batchedConn) Write(data []byte) (int, error) {
	c.wire.hold()
	n, err := c.SecureConn.Write(data)
	if failure := c.wire.flush(); failure != nil {
		return 0, failure
	}
	return n, err
}

// wire keeps back what is written between hold and flush.
type wire struct {
	net.Conn
	reader *bufio.Reader

	mu      sync.Mutex
	holding bool
	held    []byte
}

func newWire(raw net.Conn) *wire {
	return &wire{Conn: raw, reader: bufio.NewReaderSize(raw, batchSize/2)}
}

func (w *wire) Read(buffer []byte) (int, error) { return w.reader.Read(buffer) }

func (w *wire) hold() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.holding = true
}

func (w *wire) Write(data []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.holding {
		return w.Conn.Write(data)
	}
	w.held = append(w.held, data...)
	return len(data), nil
}

func (w *wire) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	_, err := w.Conn.Write(w.held)
	w.holding, w.held = false, w.held[:0]
	return err
}
