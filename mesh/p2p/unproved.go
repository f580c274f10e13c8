package p2p

import (
	"fmt"
	"net"
	"slices"
	"sync"
)

const maxUnproved = 1024

// unproved bounds the connections that have yet to prove a key. The oldest gives way, so those that stall keep nobody out.
type unproved struct {
	mu      sync.Mutex
	waiting []*accepted
}

type accepted struct {
	net.Conn
	among *unproved
	// ends identifies it once libp2p has wrapped it.
	ends string
}

func ends(conn net.Conn) string { return fmt.Sprint(conn.LocalAddr(), " ", conn.RemoteAddr()) }

func (a *accepted) Close() error {
	a.among.remove(a.ends)
	return a.Conn.Close()
}

func (u *unproved) add(conn net.Conn) net.Conn {
	a := &accepted{conn, u, ends(conn)}
	u.mu.Lock()
	u.waiting = append(u.waiting, a)
	oldest, over := u.waiting[0], len(u.waiting) > maxUnproved
	u.mu.Unlock()
	if over {
		_ = oldest.Close()
	}
	return a
}

func (u *unproved) remove(ends string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.waiting = slices.DeleteFunc(u.waiting, func(a *accepted) bool { return a.ends == ends })
}
