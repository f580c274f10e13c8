package node

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/meshd-project/meshd/leases/replica"
	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/identity"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/folders"
)

// Forget makes a node that is not running a stranger to its mesh. Workspaces'
// disks stay, and come back if it joins or founds one again. The caller holds the lock.
func Forget(dir statedir.Dir) error {
	if err := StopWorkspaces(dir); err != nil {
		return err
	}
	var errs []error
	for _, name := range []string{raftDir, directory.ViewFile, keyFile, "selected", folders.File, removedFile} {
		errs = append(errs, os.RemoveAll(dir.Join(name)))
	}
	return errors.Join(errs...)
}

// Recover makes a host that is not running the only voter of its mesh, and
// removes the other voters but those named in keep. It shows confirm the nodes
// that would go, and stops if that fails. The caller holds the lock.
func Recover(dir statedir.Dir, keep []string, confirm func(lost []*api.Node) error) (err error) {
	if !exists(dir.Join(raftDir)) {
		return fault.New(fault.Conflict, "%s holds no Raft log", dir).Fix("run this with sudo on a host, not a device")
	}
	id, err := identity.Load(dir.Join(keyFile))
	if err != nil {
		return err
	}
	s := state.New()
	if _, err := directory.LoadView(dir, s); err != nil {
		return err
	}
	log, err := replica.OpenStopped(dir.Join(raftDir), id.ID, s)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	voters, err := log.Voters()
	if err != nil {
		return err
	}
	kept := []string{id.ID}
	for _, name := range keep {
		node, err := s.Roster().NodeNamed(name)
		if err != nil {
			return err
		}
		kept = append(kept, node.GetId())
	}
	lost := slices.DeleteFunc(voters, func(id string) bool { return slices.Contains(kept, id) })
	if err := confirm(slices.DeleteFunc(s.Roster().Hosts(), func(n *api.Node) bool { return !slices.Contains(lost, n.GetId()) })); err != nil {
		return err
	}
	return log.Recover(lost, time.Now())
}
