package replica

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
)

func TestAHostAppliesNothingFromAnEntryThatIsTooNewForIt(t *testing.T) {
	team := &api.Team{Name: "core"}
	known := &api.Command{Op: &api.Command_CreateTeam{CreateTeam: proto.CloneOf(team)}}
	team.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	newer := &api.Command{Op: &api.Command_CreateTeam{CreateTeam: team}}

	mark, err := os.Create(filepath.Join(t.TempDir(), "mark"))
	require.NoError(t, err)
	defer mark.Close()
	var told []error
	f := &fsm{state: state.New(), mark: mark, outdated: func(err error) { told = append(told, err) }}
	for i, cmd := range []*api.Command{known, newer, known} {
		data, err := proto.Marshal(cmd)
		require.NoError(t, err)
		f.Apply(&raft.Log{Index: uint64(i + 1), Data: data})
	}
	require.Len(t, told, 1)
	assert.ErrorContains(t, told[0], "upgrade meshd on this machine")
	assert.Equal(t, []uint64{1, 1}, []uint64{f.state.Index(), f.marked.Load()})
	_, err = f.Snapshot()
	assert.Error(t, err, "a snapshot would let Raft drop the entry")

	leader := &Replica{Options: Options{State: f.state, Now: time.Now}}
	leader.leading.Store(true)
	_, err = leader.Propose(t.Context(), "one", newer)
	assert.ErrorContains(t, err, "upgrade meshd on the hosts")
}
