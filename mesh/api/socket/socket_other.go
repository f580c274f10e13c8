//go:build !linux

package socket

import "syscall"

func tune(conn Conn, _ syscall.RawConn) Conn { return conn }
