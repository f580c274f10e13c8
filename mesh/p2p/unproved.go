package p2p

import (
	"fmt"
	"net"
	"sync"
)

const maxUnproved = 1024

// unproved bounds the connections that have yet to prove a key. The oldest gives way, so those that stall keep nobody out.
type unproved struct {
	// recent and next belong to the goroutine that accepts.
	recent [maxUnproved]accepted
	next   int
	// byEnds has those of recent that have proved none. libp2p wraps a connection, but its addresses stay.
	byEnds sync.Map
}

type accepted struct {
	net.Conn
	ends string
}

func ends(conn net.Conn) string { return fmt.Sprint(conn.LocalAddr(), " ", conn.RemoteAddr()) }

func (u *unproved) add(conn net.Conn) {
	slot := &u.recent[u.next]
	if u.byEnds.CompareAndDelete(slot.ends, slot.Conn) {
		_ = slot.Close()
	}
	*slot, u.next = accepted{conn, ends(conn)}, (u.next+1)%maxUnproved
	u.byEnds.Store(slot.ends, conn)
}

func (u *unproved) remove(conn net.Conn) { u.byEnds.Delete(ends(conn)) }
