package socket_test

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/meshd-project/meshd/mesh/api/socket"
)

func pair(t *testing.T, network string) (a, b *socket.Conn) {
	l, err := nettest.NewLocalListener(network)
	require.NoError(t, err)
	defer l.Close()
	near, err := net.Dial(network, l.Addr().String())
	require.NoError(t, err)
	far, err := socket.Tuned(l).Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return socket.Tune(near), far.(*socket.Conn)
}

func TestATunedSocketIsAConnLikeAnyOther(t *testing.T) {
	for _, network := range []string{"tcp", "unix"} {
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
			a, b := pair(t, network)
			return a, b, func() { _, _ = a.Close(), b.Close() }, nil
		})
	}
}

func TestAWriteLargerThanTheBuffersArrivesWhole(t *testing.T) {
	a, b := pair(t, "unix")
	sent := make([]byte, 20<<20)
	_, _ = rand.Read(sent)
	go func() {
		n, err := a.Write(sent)
		assert.Equal(t, len(sent), n, err)
		assert.NoError(t, a.CloseWrite())
	}()
	got, err := io.ReadAll(b)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, got))

	require.NoError(t, b.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	n, err := b.Write(sent)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Less(t, n, len(sent))
}
