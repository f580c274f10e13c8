package api

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// Limits that more than one side knows. docs/limits.md lists them all.
const (
	// MaxInline bounds a file's content, or a command's stdin, sent in one request.
	MaxInline = 32 << 20
	// MaxMessage bounds any one message.
	MaxMessage = 2*MaxInline + 1<<20
	// MaxCommand bounds a command's text, and a piece of code.
	MaxCommand = 4 << 20
	// MaxDescription bounds a workspace's description, in bytes.
	MaxDescription = 1024
	// MaxTerminalSide bounds a terminal's columns and rows.
	MaxTerminalSide = 1000
	// LogTail is how much of the end of each output stream a task keeps, and
	// how far a lossless task may run ahead of its reader.
	LogTail = 4 << 20
	// MaxSecret bounds a secret's value.
	MaxSecret = 16 << 10
	// ReattachWindow is how long a client tries to get back to a call that was cut off.
	ReattachWindow = time.Minute
	// UndeleteWindow is how long a deleted workspace's disk is kept.
	UndeleteWindow = 24 * time.Hour
)

// BaseImage is the name of the default image.
const BaseImage = "base"

// BrowserImage is that with Chromium and VNC.
const BrowserImage = "browser"

// Fixed windows spare each call the ping with which gRPC would size them, and
// fill a gigabit link at 50 ms.
const (
	streamWindow = 8 << 20
	connWindow   = 64 << 20
)

// ioSize is how much a busy connection reads or writes at a time.
const ioSize = 256 << 10

// DialOptions are the options of every gRPC connection. What lies beneath is
// a Unix socket or a libp2p stream, so gRPC adds no security of its own.
func DialOptions(more ...grpc.DialOption) []grpc.DialOption {
	return append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithReadBufferSize(ioSize), grpc.WithWriteBufferSize(ioSize),
		grpc.WithIdleTimeout(0),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxMessage)),
	}, more...)
}

// ServerOptions are the counterpart of DialOptions.
func ServerOptions(more ...grpc.ServerOption) []grpc.ServerOption {
	return append([]grpc.ServerOption{
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connWindow),
		grpc.ReadBufferSize(ioSize), grpc.WriteBufferSize(ioSize),
		grpc.MaxRecvMsgSize(MaxMessage),
	}, more...)
}
