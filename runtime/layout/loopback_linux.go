package layout

import (
	"net"
	"net/netip"
	"time"
)

// DialLoopback connects to a port on either of this thread's loopback addresses. It starts no goroutine that opens a socket.
func DialLoopback(port uint16) (conn net.Conn, err error) {
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		if conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(addr, port).String(), 10*time.Second); err == nil {
			break
		}
	}
	return conn, err
}
