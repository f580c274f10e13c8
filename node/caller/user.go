package caller

import (
	"context"
	"net"

	"google.golang.org/grpc/peer"

	"github.com/meshd-project/meshd/mesh/api/socket"
)

// user is the address of a client of the node's own socket.
type user struct {
	net.Addr
	uid int
}

type identified struct {
	*socket.Conn
	user user
}

func (c identified) RemoteAddr() net.Addr { return c.user }

type identifying struct{ net.Listener }

// Identify makes a Unix socket's connections known to User.
func Identify(l net.Listener) net.Listener { return identifying{l} }

func (l identifying) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return identified{socket.Tune(conn), user{l.Addr(), userOf(conn)}}, nil
}

// User is the id of the local user who has made a call, or -1.
func User(ctx context.Context) int {
	if from, ok := peer.FromContext(ctx); ok {
		if u, ok := from.Addr.(user); ok {
			return u.uid
		}
	}
	return -1
}
