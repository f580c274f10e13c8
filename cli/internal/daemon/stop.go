package daemon

import (
	"cmp"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node"
	"github.com/meshd-project/meshd/node/config"
)

const stopTime = 2 * time.Minute

type stopped struct{ WasRunning bool }

// until polls, since the node is no child of this process.
func until(done func() bool) error {
	for deadline := time.Now().Add(stopTime); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fault.New(fault.Timeout, "the node has not stopped after %s", stopTime).Fix("look at its log, and kill it if need be: workspaces survive that")
		}
	}
	return nil
}

// shutdown stops the node if it runs, and returns once it has.
func shutdown(c *app.Call) (stopped, error) {
	sockets, err := statedir.Sockets(c.StateDir())
	if err != nil {
		return stopped{}, err
	}
	for _, socket := range sockets {
		local := client.At(socket)
		_, err := local.Mesh.Shutdown(c.Ctx(), client.Empty)
		if _ = local.Close(); fault.Is(err, fault.NodeNotRunning) {
			continue
		} else if err != nil && !fault.Is(err, fault.Disconnected) {
			return stopped{}, err
		}
		return stopped{true}, until(func() bool {
			_, err := os.Lstat(socket)
			return err != nil
		})
	}
	return stopped{}, nil
}

// offline stops the node, and runs f with the state directory to itself if there is one.
func offline(c *app.Call, f func(statedir.Dir) error) (stopped, error) {
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return stopped{}, err
	}
	if f != nil && rootsNode(c, dir) {
		return stopped{}, errRoots
	}
	result, err := shutdown(c)
	if _, missing := os.Stat(dir.Join("lock")); err != nil || missing != nil {
		return result, err
	}
	var lock *flock.Flock
	// A node that has removed its socket lets go of the lock a moment later.
	if timeout := until(func() bool {
		lock, err = config.Lock(dir)
		return !result.WasRunning || !fault.Is(err, fault.Conflict)
	}); timeout != nil || err != nil {
		return result, errors.Join(timeout, err)
	}
	defer lock.Close()
	if f != nil {
		err = f(dir)
	}
	return result, err
}

var errRoots = fault.New(fault.NotAllowed, "the node belongs to root").Fix("run this with sudo")

// rootsNode reports whether the only node in sight of this user is the machine's.
func rootsNode(c *app.Call, dir statedir.Dir) bool {
	sockets, _ := statedir.Sockets(c.StateDir())
	_, own := os.Stat(dir.Join("lock"))
	_, system := os.Stat(sockets[len(sockets)-1])
	return !statedir.Privileged() && own != nil && (system == nil || errors.Is(own, os.ErrPermission))
}

func down(c *app.Call) (app.Result, error) {
	if !c.Bool("all") {
		s, err := offline(c, nil)
		if !s.WasRunning {
			return app.Say(s, "the node was not running"), err
		}
		return app.Say(s, "the node is down; workspaces keep running"), err
	}
	prepareProcess()
	s, err := offline(c, node.StopWorkspaces)
	return app.Say(s, "the node and its workspaces are down"), err
}

func leave(c *app.Call) (app.Result, error) {
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return app.Result{}, err
	}
	if rootsNode(c, dir) {
		return app.Result{}, errRoots
	}
	local := client.At(dir.Socket())
	defer local.Close()
	status, err := local.Mesh.Status(c.Ctx(), client.Empty)
	if err == nil && len(status.GetNodes()) > 1 {
		_, err = local.Mesh.RemoveNode(c.Ctx(), &api.Removal{Name: status.GetSelf().GetId(), Force: c.Bool("force")})
	}
	switch {
	case err == nil || fault.Is(err, fault.NotMember):
	case fault.Is(err, fault.NodeNotRunning, fault.NoQuorum) && c.Bool("force"):
		c.Warn("the mesh was not told; on another machine, run `meshctl node remove` for this one")
	case fault.Is(err, fault.NodeNotRunning):
		return app.Result{}, fault.From(err).Fix("start it with `meshd up -d` so that it can tell the mesh, or add --force")
	default:
		return app.Result{}, err
	}
	prepareProcess()
	s, err := offline(c, node.Forget)
	return app.Say(s, "this machine has left the mesh; any workspaces' disks stay in %s", dir), err
}

func recoverQuorum(c *app.Call) (app.Result, error) {
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return app.Result{}, err
	}
	lock, err := config.Lock(dir)
	if err != nil {
		return app.Result{}, err
	}
	defer lock.Close()
	removed := []string{}
	err = node.Recover(dir, c.StringSlice("keep"), func(lost []*api.Node) error {
		for _, n := range lost {
			removed = append(removed, n.GetName())
		}
		if c.Bool("yes") {
			return nil
		}
		return fault.New(fault.Usage, "this would end every lease and remove the voters [%s] from the mesh, with their workspaces", strings.Join(removed, ", ")).
			Fix("if they are gone for good, add --yes, and --keep NODE for any that is not")
	})
	return app.Say(struct{ Removed []string }{removed}, "this host is now the only voter (removed: %s); start it with `meshd up -d`", cmp.Or(strings.Join(removed, ", "), "none")), err
}
