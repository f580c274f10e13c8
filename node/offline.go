package node

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/meshd-project/meshd/leases/replica"
	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/identity"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/config"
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
	for _, name := range []string{statedir.RaftDir, statedir.ViewFile, keyFile, directory.SelectedFile, folders.File, statedir.RemovedFile} {
		errs = append(errs, os.RemoveAll(dir.Join(name)))
	}
	// The admins of the next mesh are not to read this one's records.
	if dir.Has(auditDir) {
		errs = append(errs, os.Rename(dir.Join(auditDir), dir.Join(auditDir+time.Now().Format("-until-20060102-150405.000"))))
	}
	return errors.Join(errs...)
}

// Recover makes a host that is not running the only voter of its mesh, and
// removes the other voters but those named in keep. It shows confirm the nodes
// that would go, and stops if that fails. The caller holds the lock.
func Recover(dir statedir.Dir, keep []string, confirm func(lost []*api.Node) error) (err error) {
	if !dir.Has(statedir.RaftDir) {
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
	log, err := replica.OpenStopped(dir.Join(statedir.RaftDir), id.ID, s)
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

// Check examines the settings in a state directory and, unless it is a device's, the machine. It changes nothing.
func Check(dir statedir.Dir) []fault.Finding {
	settings, err := config.Load(dir)
	if err == nil && settings.Name != "" {
		err = settings.Check()
	}
	var findings []fault.Finding
	// Only root can read the machine's.
	if !errors.Is(err, fs.ErrPermission) {
		findings = append(findings, fault.Found("settings", "valid, in "+string(dir), err))
	}
	if dir.IsDevice() {
		return findings
	}
	return append(findings, checkHost(dir)...)
}
