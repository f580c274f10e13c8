package caller

import (
	"net"

	"github.com/meshd-project/meshd/runtime/layout"
)

func userOf(conn net.Conn) int {
	peer, err := layout.Peer(conn.(*net.UnixConn))
	if err != nil {
		return -1
	}
	return int(peer.Uid)
}
