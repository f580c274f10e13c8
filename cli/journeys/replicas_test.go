//go:build linux

package journeys

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheLastCopyOfAWorkspaceIsNeverDiscarded(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack", "--storage=dir")
	rack.ctl("team", "create", "core")
	joinDesk := func(desk *machine) *machine { return rack.admit(desk, "--host", slim(), "--storage=dir") }
	desk := joinDesk(newMachine(t, "desk"))
	replicated := func(name string) {
		rack.ctl("env", "create", name, "--team=core", "--node=desk")
		rack.sh(name, "echo kept >file")
		rack.awaitCopy(name, data[checkpointRow](rack, "env", "checkpoint", name).TakenAt)
		rack.sh(name, "echo late >>file")
	}
	recovered := func(name string) {
		rack.ctl("env", "recover", name, "--yes")
		assert.Equal(t, "kept", rack.sh(name, "cat file"))
	}

	t.Log("a host that leaves and joins again has its workspaces back, or hands in those that were recovered")
	replicated("returns")
	replicated("replaced")
	desk.must(desk.command(desk.meshd, "leave", "--force"))
	recovered("replaced")
	joinDesk(desk)
	eventually(t, 30*time.Second, "the workspace", func() bool { return rack.try("exec", "-e", "returns", "grep -x late file").code == 0 })
	eventually(t, 30*time.Second, "the checkpoint", func() bool { return slices.Contains(rack.checkpoints("replaced"), "left-on-desk-1") })

	t.Log("a host has lost its disk, and a replica is called off while it is away")
	replicated("wiped")
	replicated("relieved")
	desk.must(desk.command(desk.meshd, "down", "--all"))
	rack.ctl("env", "edit", "relieved", "--replicas=0")
	require.NoError(t, os.RemoveAll(filepath.Join(desk.dir, "host")))
	desk.start("up")
	time.Sleep(3 * time.Second)
	recovered("wiped")
	recovered("relieved")
}
