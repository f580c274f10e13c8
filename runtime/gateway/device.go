//go:build linux

package gateway

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/tailscale/netlink"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	deviceName = "eth0"
	deviceFile = "/dev/net/tun"
	// mtu is near the most that a packet can be, since the cost is by the packet.
	mtu = 65520
)

// Check says whether this machine has what a gateway needs.
func Check() error {
	f, err := os.Open(deviceFile)
	if err != nil {
		return fault.New(fault.Setup, "workspaces need a TUN device: %v", err).Fix("run `sudo modprobe tun`")
	}
	return f.Close()
}

// openDevice makes this thread's network namespace route everything into a
// device, unless it does already. The device outlives the file.
func openDevice() (*os.File, error) {
	fd, err := unix.Open(deviceFile, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: deviceFile, Err: err}
	}
	if err := configure(fd); err != nil {
		return nil, errors.Join(fmt.Errorf("set up the workspace's network: %w", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), deviceName), nil
}

func configure(fd int) error {
	request, err := unix.NewIfreq(deviceName)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	if err := errors.Join(unix.IoctlIfreq(fd, unix.TUNSETIFF, request), unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)); err != nil {
		return err
	}
	link, err := netlink.LinkByName(deviceName)
	if err != nil {
		return err
	}
	address, err := netlink.ParseAddr(layout.Address)
	if err != nil {
		return err
	}
	return errors.Join(netlink.LinkSetMTU(link, mtu), netlink.AddrReplace(link, address), netlink.LinkSetUp(link),
		netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(layout.Gateway)}))
}
