//go:build linux

package gateway

import (
	"log/slog"
	"net/netip"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
)

const (
	nic = 1
	// maxOpening bounds the connections whose handshake waits for the other side. The workspace's kernel tries the rest again.
	maxOpening = 512
	// tcpBuffer is the most that a connection holds in each direction.
	tcpBuffer = 512 << 10
)

var packets = sync.Pool{New: func() any { return new([mtu]byte) }}

// link is the stack's end of the device.
type link struct {
	*channel.Endpoint
	device syscall.RawConn
}

// WritePackets loses what the device does not take, as a wire would.
func (l *link) WritePackets(list stack.PacketBufferList) (int, tcpip.Error) {
	_ = l.device.Control(func(fd uintptr) {
		for _, packet := range list.AsSlice() {
			_, _ = unix.Writev(int(fd), packet.AsSlices())
		}
	})
	return list.Len(), nil
}

// serve feeds the stack until the device is closed. A workspace that sends nothing costs neither a stack nor a buffer.
func (g *Gateway) serve() {
	device, err := g.device.SyscallConn()
	if err != nil {
		return
	}
	var l *link
	for {
		var packet *stack.PacketBuffer
		var failure error
		err := device.Read(func(fd uintptr) bool {
			data := packets.Get().(*[mtu]byte)
			defer packets.Put(data)
			var n int
			if n, failure = unix.Read(int(fd), data[:]); carried(data[:max(n, 0)]) {
				packet = stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(data[:n])})
			}
			return failure != unix.EAGAIN
		})
		if err != nil || failure != nil {
			return
		}
		if packet == nil {
			continue
		}
		if l == nil {
			l = &link{channel.New(0, mtu, ""), device}
			l.LinkEPCapabilities = stack.CapabilityRXChecksumOffload
			defer g.newStack(l).Destroy()
		}
		l.InjectInbound(ipv4.ProtocolNumber, packet)
		packet.DecRef()
	}
}

// carried leaves out ICMP, since the stack would answer a ping to any address itself.
func carried(packet header.IPv4) bool {
	return len(packet) >= header.IPv4MinimumSize && header.IPVersion(packet) == header.IPv4Version &&
		(packet.TransportProtocol() == tcp.ProtocolNumber || packet.TransportProtocol() == udp.ProtocolNumber)
}

// newStack returns a stack that answers for every address.
func (g *Gateway) newStack(l *link) *stack.Stack {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, tcp.NewForwarder(s, tcpBuffer, maxOpening, g.acceptTCP).HandlePacket)
	s.SetTransportProtocolHandler(udp.ProtocolNumber, udp.NewForwarder(s, g.acceptUDP).HandlePacket)
	for _, err := range []tcpip.Error{
		s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPSACKEnabled(true))),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: tcpBuffer, Max: tcpBuffer}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: tcpBuffer, Max: tcpBuffer}),
		s.CreateNIC(nic, l), s.SetPromiscuousMode(nic, true), s.SetSpoofing(nic, true),
	} {
		if err != nil {
			slog.Error("cannot set up a gateway's stack", "error", err.String())
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}})
	return s
}

// asked is the address that the workspace has sent to.
func asked(id stack.TransportEndpointID) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4(id.LocalAddress.As4()), id.LocalPort)
}
