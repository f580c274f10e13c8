//go:build !linux

package caller

import (
	"net"
	"os"
)

// Here a node runs as its one user, and only they can open its socket.
func userOf(net.Conn) int { return os.Getuid() }
