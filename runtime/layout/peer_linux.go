package layout

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// PeerPID is how each end of Socket checks the other. The host must see the
// container's PID 1. The guest must see zero: a process outside the container.
func PeerPID(conn *net.UnixConn) (int, error) {
	cred, err := Peer(conn)
	if err != nil {
		return 0, err
	}
	return int(cred.Pid), nil
}

// Peer is the process at the other end of a socket.
func Peer(conn *net.UnixConn) (*unix.Ucred, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var cred *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return cred, errors.Join(controlErr, err)
}
