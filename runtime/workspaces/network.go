//go:build linux

package workspaces

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/socket"
	"github.com/meshd-project/meshd/runtime/gateway"
	"github.com/meshd-project/meshd/runtime/layout"
)

// Govern sets where each workspace's rules come from. Until then, nothing gets out.
func (m *Manager) Govern(rules func(id string) gateway.Rules) { m.rules.Store(&rules) }

func (w *Workspace) rules() gateway.Rules {
	if rules := w.m.rules.Load(); rules != nil {
		return (*rules)(w.ID)
	}
	return gateway.Closed
}

// adopt makes a running container the workspace's. The caller holds mu, or is alone with it.
func (w *Workspace) adopt(b *boot) {
	w.boot = b
	b.gateway.Assign(w.rules, &w.refusals)
}

// Recheck cuts the connections that the workspace's rules no longer allow.
func (w *Workspace) Recheck() {
	if b := w.current(); b != nil {
		b.gateway.Recheck()
	}
}

// Refusals lists what the workspace was kept from since the node started.
func (w *Workspace) Refusals() []*api.Refusal { return w.refusals.List() }

// Dial connects to a port on the workspace's loopback. The workspace stays awake until the connection is closed.
func (w *Workspace) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	visit, err := w.Enter(ctx)
	if err != nil {
		return nil, err
	}
	var conn net.Conn
	if err := visit.boot.InNetwork(func() (err error) { conn, err = layout.DialLoopback(port); return err }); err != nil {
		defer visit.Leave()
		failure := fault.New(fault.NotListening, "nothing listens on port %d", port).Fix("nor on any other")
		if ports := listening(visit.boot.PID()); len(ports) > 0 {
			failure = failure.Fix("something does on %s", strings.Join(strings.Fields(strings.Trim(fmt.Sprint(ports), "[]")), ", "))
		}
		return nil, failure
	}
	return &wakingConn{socket.Tune(conn), w, sync.OnceFunc(visit.Leave)}, nil
}

// wakingConn thaws a workspace that was put to sleep with the connection open.
type wakingConn struct {
	*socket.Conn
	w     *Workspace
	leave func()
}

func (c *wakingConn) Write(data []byte) (int, error) {
	c.w.Nudge()
	return c.Conn.Write(data)
}

func (c *wakingConn) Close() error {
	c.leave()
	return c.Conn.Close()
}

// Nudge begins to thaw a sleeping workspace, and starts no stopped one.
func (w *Workspace) Nudge() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.boot != nil && w.boot.frozen {
		w.wakeOnce()
	}
}

// listening lists the first few TCP ports with a listener in a process's network namespace.
func listening(pid int) (ports []uint64) {
	const listen, shown = 10, 20
	fs, err := procfs.NewFS(fmt.Sprint("/proc/", pid))
	if err != nil {
		return nil
	}
	v4, _ := fs.NetTCP()  //nolint:staticcheck // Its replacement needs a socket in the namespace.
	v6, _ := fs.NetTCP6() //nolint:staticcheck
	for _, s := range slices.Concat(v4, v6) {
		if s.St == listen {
			ports = append(ports, s.LocalPort)
		}
	}
	slices.Sort(ports)
	ports = slices.Compact(ports)
	return ports[:min(len(ports), shown)]
}
