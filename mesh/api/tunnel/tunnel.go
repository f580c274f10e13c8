// Package tunnel carries a connection over an API stream, and joins connections to each other.
package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// packetSize leaves room for a header within one of gRPC's buffers.
	packetSize = 255 << 10
	smallSize  = 8 << 10
)

// Stream is either end of a method that carries packets.
type Stream interface {
	Send(*api.Packet) error
	Recv() (*api.Packet, error)
}

// Method is such a method, on a client.
type Method func(context.Context, ...grpc.CallOption) (grpc.BidiStreamingClient[api.Packet, api.Packet], error)

// Conn is a connection inside a stream. It has no addresses and no deadlines.
type Conn struct {
	idle
	stream Stream
	cancel func()
	unread []byte
	ended  bool
}

// Dial opens a connection, which then outlives ctx.
func Dial(ctx context.Context, method Method, address string) (*Conn, error) {
	own, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, cancel)()
	stream, err := method(own)
	if err == nil {
		// If this fails, Recv has the reason.
		_ = stream.Send(&api.Packet{Address: address})
		_, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return nil, fault.From(err)
	}
	return &Conn{stream: stream, cancel: cancel}, nil
}

// Serve is the other end of Dial. It returns when the connection is over, or ctx ends.
func Serve(ctx context.Context, stream Stream, dial func(address string) (net.Conn, error)) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	conn, err := dial(first.GetAddress())
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := stream.Send(&api.Packet{}); err != nil {
		return err
	}
	// A Recv that is under way ends only with the handler, so that cannot wait for it.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	caller, received := &Conn{stream: stream}, make(chan struct{})
	go func() {
		defer close(received)
		if err := pass(conn, caller); err != nil {
			fail(err)
		}
	}()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := pass(caller, conn); err != nil {
		fail(err)
	}
	select {
	case <-received:
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}

func (c *Conn) fill() error {
	for len(c.unread) == 0 {
		if c.ended {
			return io.EOF
		}
		packet, err := c.stream.Recv()
		if err != nil {
			return err
		}
		c.unread, c.ended = packet.GetData(), packet.GetEnd()
	}
	return nil
}

func (c *Conn) Read(buffer []byte) (int, error) {
	err := c.fill()
	n := copy(buffer, c.unread)
	c.unread = c.unread[n:]
	return n, err
}

func (c *Conn) Write(data []byte) (int, error) {
	for sent := 0; sent < len(data); sent += packetSize {
		if err := c.stream.Send(&api.Packet{Data: data[sent:min(len(data), sent+packetSize)]}); err != nil {
			return sent, err
		}
	}
	return len(data), nil
}

// CloseWrite tells the other end that no more will come.
func (c *Conn) CloseWrite() error { return c.stream.Send(&api.Packet{End: true}) }

// Close ends the stream. What the other end has not yet taken is lost.
func (c *Conn) Close() error {
	c.cancel()
	return nil
}

// drain waits until the other end has taken everything and left.
func (c *Conn) drain() {
	for err := error(nil); err == nil; {
		_, err = c.stream.Recv()
	}
}

var (
	smallBuffers = sync.Pool{New: func() any { return new(make([]byte, smallSize)) }}
	largeBuffers = sync.Pool{New: func() any { return new(make([]byte, packetSize)) }}
	// largeInUse keeps thousands of stalled connections from holding one each.
	largeInUse = semaphore.NewWeighted(256)
)

// pass copies until from ends, and passes the end on. Most connections are idle
// or trickle, so it takes a large buffer only while data fills a small one.
func pass(to io.Writer, from io.Reader) error {
	for pool := &smallBuffers; ; {
		buffer := pool.Get().(*[]byte)
		n, err := from.Read(*buffer)
		if n > 0 {
			if _, failure := to.Write((*buffer)[:n]); failure != nil {
				err = failure
			}
		}
		if pool.Put(buffer); pool == &largeBuffers {
			largeInUse.Release(1)
		}
		if pool = &smallBuffers; n >= smallSize && err == nil && largeInUse.TryAcquire(1) {
			pool = &largeBuffers
		}
		if half, ok := to.(interface{ CloseWrite() error }); ok && errors.Is(err, io.EOF) {
			// The other direction may have more to bring even if this fails.
			_ = half.CloseWrite()
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Join copies both ways until both have ended or one fails, and closes the two. A Conn goes second.
func Join(a, b io.ReadWriteCloser) {
	closeBoth := sync.OnceFunc(func() { _, _ = a.Close(), b.Close() })
	defer closeBoth()
	var both sync.WaitGroup
	for _, way := range [][2]io.ReadWriter{{a, b}, {b, a}} {
		both.Go(func() {
			if pass(way[0], way[1]) != nil {
				closeBoth()
			}
		})
	}
	both.Wait()
	if c, ok := b.(*Conn); ok {
		c.drain()
	}
}

// Buffers is an httputil.BufferPool of packet-sized buffers.
type Buffers struct{}

// Get implements httputil.BufferPool.
func (Buffers) Get() []byte { return *largeBuffers.Get().(*[]byte) }

// Put implements httputil.BufferPool.
func (Buffers) Put(buffer []byte) { largeBuffers.Put(&buffer) }
