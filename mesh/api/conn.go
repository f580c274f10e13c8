package api

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// Conn is a gRPC connection that dials on demand. Where gRPC would back off
// after a failure and refuse calls meanwhile, each call on a Conn that is down
// makes a fresh attempt, and a failed one returns the dialler's own error.
type Conn struct {
	dial    func(context.Context) (net.Conn, error)
	options []grpc.DialOption

	mu      sync.Mutex
	current *grpc.ClientConn
	pending *attempt
	closed  bool
}

type attempt struct {
	done chan struct{}
	conn *grpc.ClientConn
	err  error
}

// NewConn returns a Conn that is not yet connected. Callers share one run of
// dial, which therefore has to bound its own time.
func NewConn(dial func(context.Context) (net.Conn, error), options ...grpc.DialOption) *Conn {
	return &Conn{dial: dial, options: options}
}

// Ready returns the live connection, dialling if there is none.
func (c *Conn) Ready(ctx context.Context) (*grpc.ClientConn, error) {
	c.mu.Lock()
	if c.current != nil && c.current.GetState() == connectivity.Ready {
		defer c.mu.Unlock()
		return c.current, nil
	}
	if c.pending == nil {
		c.pending = &attempt{done: make(chan struct{})}
		go c.connect(context.WithoutCancel(ctx), c.pending)
	}
	a := c.pending
	c.mu.Unlock()
	select {
	case <-a.done:
		return a.conn, a.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (c *Conn) connect(ctx context.Context, a *attempt) {
	defer close(a.done)
	a.conn, a.err = c.handshake(ctx)
	c.mu.Lock()
	stale := c.current
	c.current, c.pending = a.conn, nil
	if c.closed && a.err == nil {
		stale, c.current, a.conn, a.err = a.conn, nil, nil, net.ErrClosed
	}
	c.mu.Unlock()
	if stale != nil {
		_ = stale.Close()
	}
}

func (c *Conn) handshake(ctx context.Context) (*grpc.ClientConn, error) {
	raw, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	once := make(chan net.Conn, 1)
	once <- raw
	close(once)
	conn, err := grpc.NewClient("passthrough:///meshd", append(DialOptions(c.options...),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if raw, ok := <-once; ok {
				return raw, nil
			}
			return nil, net.ErrClosed
		}))...)
	if err != nil {
		return nil, errors.Join(err, raw.Close())
	}
	conn.Connect()
	conn.WaitForStateChange(ctx, connectivity.Idle)
	conn.WaitForStateChange(ctx, connectivity.Connecting)
	// A connection that the other side refused is returned too: calls on it
	// fail as any cut connection does.
	return conn, nil
}

// Invoke implements grpc.ClientConnInterface.
func (c *Conn) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	conn, err := c.Ready(ctx)
	if err != nil {
		return err
	}
	return conn.Invoke(ctx, method, args, reply, opts...)
}

// NewStream implements grpc.ClientConnInterface.
func (c *Conn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, err := c.Ready(ctx)
	if err != nil {
		return nil, err
	}
	return conn.NewStream(ctx, desc, method, opts...)
}

// Close ends the connection and the calls on it, for good.
func (c *Conn) Close() error {
	c.mu.Lock()
	conn := c.current
	c.current, c.closed = nil, true
	c.mu.Unlock()
	if conn == nil {
		return nil
	}
	return conn.Close()
}

// WithContext returns the stream with another context.
func WithContext(ctx context.Context, stream grpc.ServerStream) grpc.ServerStream {
	return contextStream{stream, ctx}
}

type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }

// Each calls take for every message of a stream, to its end.
func Each[M any](stream interface{ Recv() (*M, error) }, take func(*M) error) error {
	for {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = take(message)
		}
		if err != nil {
			return err
		}
	}
}
