package p2p

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/identity"
)

func newHost(t *testing.T) *Host {
	id, err := identity.Load(filepath.Join(t.TempDir(), "key"))
	require.NoError(t, err)
	h, err := New(id, TCP{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = h.Close() })
	return h
}

func TestStalledHandshakesAreBoundedAndKeepNobodyOut(t *testing.T) {
	server := newHost(t)
	l, err := TCP{}.Listen("127.0.0.1:0")
	require.NoError(t, err)
	server.Serve(l)
	streams := server.Listen(ProtocolAPI, func(string) bool { return true })
	connect := func() (near, far net.Conn) {
		near, err := newHost(t).Dial(t.Context(), server.id, []string{l.Addr().String()}, ProtocolAPI)
		require.NoError(t, err)
		far, err = streams.Accept()
		require.NoError(t, err)
		return near, far
	}
	near, far := connect()

	slow, err := dialTagged(t.Context(), TCP{}, l.Addr().String(), tagMain)
	require.NoError(t, err)
	defer slow.Close()
	for range maxUnproved + 1 {
		_, err := Who(t.Context(), TCP{}, l.Addr().String())
		require.NoError(t, err)
	}
	require.NoError(t, slow.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
	_, err = io.Copy(io.Discard, slow)
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded, "connections that are over push none out")

	stalled := make([]net.Conn, maxUnproved+1)
	for i := range stalled {
		stalled[i], err = dialTagged(t.Context(), TCP{}, l.Addr().String(), tagMain)
		require.NoError(t, err)
		t.Cleanup(func() { _ = stalled[i].Close() })
	}
	// libp2p's own patience is 15 s.
	require.NoError(t, stalled[0].SetReadDeadline(time.Now().Add(10*time.Second)))
	_, err = io.Copy(io.Discard, stalled[0])
	assert.NotErrorIs(t, err, os.ErrDeadlineExceeded, "the oldest has given way")

	connect()
	_, err = near.Write([]byte{1})
	require.NoError(t, err)
	_, err = far.Read(make([]byte, 1))
	assert.NoError(t, err, "an older connection that has proved its key stays")
}
