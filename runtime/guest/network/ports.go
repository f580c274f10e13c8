//go:build linux

package network

import (
	"context"
	"net"
	"net/netip"
	"strings"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/tunnel"
	"github.com/meshd-project/meshd/runtime/layout"
)

// Ports implements api.PortsServer.
type Ports struct{ api.UnimplementedPortsServer }

// Forward implements api.PortsServer.
func (Ports) Forward(stream grpc.BidiStreamingServer[api.Packet, api.Packet]) error {
	return tunnel.Serve(stream.Context(), stream, func(address string) (net.Conn, error) {
		conn, err := dial(stream.Context(), address)
		if err != nil {
			return nil, fault.New(fault.NotListening, "the workspace cannot connect to %.200s: %v", address, err).Fix("start the server, or check `meshctl egress log`")
		}
		return conn, nil
	})
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	if strings.HasPrefix(address, "/") {
		return new(net.Dialer).DialContext(ctx, "unix", address)
	}
	if local, err := netip.ParseAddrPort(strings.Replace(address, "localhost:", "127.0.0.1:", 1)); err == nil && strings.HasPrefix(address, "localhost:") {
		return layout.DialLoopback(local.Port())
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}
