package node

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"

	"tailscale.com/net/tsaddr"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/p2p"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/mesh/tailnet"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/links"
)

// connect brings up the network and the libp2p host on it.
func (n *node) connect(ctx context.Context) (err error) {
	if n.isHost {
		if err := n.checkRuntime(); err != nil {
			return err
		}
	}
	if err := n.openNetwork(ctx); err != nil {
		return err
	}
	if n.HostName != "" {
		if n.Invite, err = n.findHost(ctx); err != nil {
			return err
		}
	}
	if n.isHost {
		if n.listener, err = n.network.Listen(cmp.Or(n.Config.Listen, ":"+config.DefaultPort)); err != nil {
			return err
		}
		n.onClose(func() error {
			_ = n.listener.Close()
			return nil
		})
	}
	host, err := p2p.New(n.id, n.network)
	if err != nil {
		return err
	}
	n.onClose(host.Close)
	n.links = &links.Links{Self: n.id.ID, Host: host, State: n.state, Expelled: n.expel, OnTailnet: n.tailnet != nil}
	for _, peer := range n.Peers {
		n.links.Extra = append(n.links.Extra, withPort(peer))
	}
	host.Guard(n.links.Known)
	n.dir = &directory.Directory{State: n.state, Dir: n.Dir, Links: n.links, Unregistered: func() []*api.Env { return nil }}
	return nil
}

func (n *node) openNetwork(ctx context.Context) (err error) {
	n.network = p2p.TCP{}
	if n.Config.Tailnet && n.joining() && !n.isHost && n.AuthKey == "" {
		n.Config.SystemTailscale = n.reachesTailnet(ctx)
	}
	if !n.Config.Tailnet || n.Config.SystemTailscale && !n.isHost {
		return nil
	}
	n.tailnet, err = tailnet.Up(ctx, tailnet.Options{
		Dir: n.Dir.Join(tailnetDir), Hostname: n.Config.Name, LoginServer: n.Config.LoginServer, AuthKey: n.AuthKey, Tell: n.Tell,
	})
	if err == nil {
		n.network = n.tailnet
		n.onClose(n.tailnet.Close)
	}
	return err
}

// reachesTailnet reports whether the machine's own Tailscale gets through to the host that is to enrol it.
func (n *node) reachesTailnet(ctx context.Context) bool {
	own, _ := net.InterfaceAddrs()
	if !slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && tsaddr.IsTailscaleIP(prefix.Addr())
	}) {
		return false
	}
	if n.HostName != "" {
		// The name must lead into the tailnet, since only that vouches for the host's key.
		host, _, _ := net.SplitHostPort(withPort(n.HostName))
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		return err == nil && !slices.ContainsFunc(ips, func(ip netip.Addr) bool { return !tsaddr.IsTailscaleIP(ip.Unmap()) })
	}
	return slices.ContainsFunc(n.Invite.GetHosts(), func(host *api.Node) bool {
		return slices.ContainsFunc(host.GetAddrs(), func(addr string) bool {
			id, _ := p2p.Who(ctx, p2p.TCP{}, addr)
			return id == host.GetId()
		})
	})
}

func withPort(addr string) string {
	if _, _, err := net.SplitHostPort(addr); err != nil {
		return net.JoinHostPort(addr, config.DefaultPort)
	}
	return addr
}

// findHost makes an invite with no secret out of a host's name on the tailnet.
func (n *node) findHost(ctx context.Context) (*api.InviteToken, error) {
	addr, err := withPort(n.HostName), error(nil)
	if n.tailnet != nil {
		addr, err = n.tailnet.Resolve(ctx, addr)
	}
	var id string
	if err == nil {
		id, err = p2p.Who(ctx, n.network, addr)
	}
	if err != nil {
		return nil, fault.New(fault.NodeOffline, "no meshd answers as %s on the tailnet: %v", n.HostName, err).
			Fix("check the name, the tailnet's rules and, if the host has another --listen, add its :PORT")
	}
	return &api.InviteToken{Hosts: []*api.Node{{Id: id, Name: n.HostName, Addrs: []string{addr}}}}, nil
}

func (n *node) openSocketDir(context.Context) error {
	// Root's has to be open to the operator, and to runc once it is in a user namespace.
	dir, mode := n.Dir.RunDir(), fs.FileMode(0o700)
	if statedir.Privileged() {
		mode = 0o711
	}
	if err := os.MkdirAll(dir, mode); err != nil {
		return err
	}
	// This fails on a directory that another user has put in the way.
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() || os.Chmod(dir, mode) != nil {
		return fault.New(fault.Setup, "%s is not a directory of this user's", dir).Fix("remove it")
	}
	if err := os.Remove(n.Dir.Socket()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Last of all, since `meshd down` takes it for the end.
	n.onClose(func() error {
		_ = os.Remove(n.Dir.Socket())
		return nil
	})
	return nil
}

// listenLocally opens the socket, which admits root and one user.
func (n *node) listenLocally() (net.Listener, error) {
	path := n.Dir.Socket()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	if err = os.Chmod(path, 0o600); err == nil && statedir.Privileged() {
		err = os.Chown(path, n.Config.Operator, -1)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}
