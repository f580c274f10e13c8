package state_test

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
)

// generator makes messages of a fuzzer's bytes, mostly from values that mean something to the state.
type generator struct {
	entropy []byte
	now     time.Time
}

func (g *generator) pick(n int) int {
	if len(g.entropy) == 0 {
		return 0
	}
	b := g.entropy[0]
	g.entropy = g.entropy[1:]
	return int(b) % n
}

func (g *generator) word(field protoreflect.Name) string {
	choices := []string{"", "alice", "bob", "rack", "core", "env_0", "env_1", "standard", "TOKEN", "a.example.test", "\x1b[2J", strings.Repeat("-", 40)}
	if likely := map[protoreflect.Name][]string{
		"env": {"env_0", "env_1"}, "id": {"env_0", "env_1", "rack"}, "node": {"alice", "rack"}, "profile": {"standard"}, "team": {"core"},
		"member": {"alice", "bob"}, "owner": {"bob", "core"}, "creator": {"alice", "bob"}, "to": {"bob", "core"},
	}[field]; likely != nil && g.pick(8) > 0 {
		choices = likely
	}
	return choices[g.pick(len(choices))]
}

func (g *generator) value(field protoreflect.FieldDescriptor, blank protoreflect.Value, depth int) protoreflect.Value {
	n := []int64{0, 1, 2, 3, 8000, 1 << 30, -1}[g.pick(7)]
	switch v := blank.Interface().(type) {
	case protoreflect.Message:
		g.fill(v, depth+1)
		return blank
	case string:
		return protoreflect.ValueOf(g.word(field.Name()))
	case []byte:
		return protoreflect.ValueOf([][]byte{nil, {1}, invite.Hash(nil)}[g.pick(3)])
	case bool:
		return protoreflect.ValueOf(n > 1)
	}
	return protoreflect.ValueOf(reflect.ValueOf(n).Convert(reflect.TypeOf(blank.Interface())).Interface())
}

func (g *generator) fill(m protoreflect.Message, depth int) {
	switch known := m.Interface().(type) {
	case *timestamppb.Timestamp:
		known.Seconds = g.now.Unix() + 3600*int64(g.pick(4)-1)
		return
	case *durationpb.Duration:
		known.Seconds = 60 * int64(g.pick(8)-1)
		return
	}
	for i := range m.Descriptor().Fields().Len() {
		switch field := m.Descriptor().Fields().Get(i); {
		case depth > 3 || g.pick(5) == 0:
		case field.IsList():
			for range g.pick(3) {
				list := m.Mutable(field).List()
				list.Append(g.value(field, list.NewElement(), depth))
			}
		default:
			m.Set(field, g.value(field, m.NewField(field), depth))
		}
	}
}

// A command that panicked would do so on every host, and again at each start.
func FuzzCommands(f *testing.F) {
	for seed := range byte(100) {
		entropy := make([]byte, 3000)
		_, _ = rand.NewChaCha8([32]byte{seed}).Read(entropy)
		f.Add(entropy)
	}
	f.Fuzz(func(t *testing.T, entropy []byte) {
		m := newMesh(t)
		require.NoError(t, m.admit(&api.Node{Id: "rack", Name: "rack", Role: api.Role_ROLE_SERVER}, "alice", ""))
		for g := (&generator{entropy, m.now}); len(g.entropy) > 0; {
			cmd := &api.Command{}
			ops := cmd.ProtoReflect().Descriptor().Oneofs().ByName("op").Fields()
			op := ops.Get(g.pick(ops.Len()))
			cmd.ProtoReflect().Set(op, g.value(op, cmd.ProtoReflect().NewField(op), 0))
			kept := m.Snapshot()
			before, restored := proto.CloneOf(kept), state.New()
			restored.Adopt(proto.CloneOf(kept))

			err := m.do([]string{"alice", "alice", "rack", "bob", "stranger"}[g.pick(5)], cmd)
			require.True(t, proto.Equal(before, kept), "a record was changed in place by %v", cmd)
			before.Index++
			require.True(t, err == nil || proto.Equal(before, m.Snapshot()), "the refusal of %v left a trace", cmd)
			_, _ = restored.Apply(m.Index(), cmd)
			require.True(t, proto.Equal(m.Snapshot(), restored.Snapshot()), "a host that began from a snapshot differs after %v", cmd)
			_, err = proto.Marshal(m.Snapshot())
			require.NoError(t, err)
			require.True(t, slices.ContainsFunc(m.Roster().GetMembers(), (*api.Member).GetAdmin), "no admin is left after %v", cmd)
			for _, env := range m.Envs(func(*api.Env) bool { return true }) {
				require.NoError(t, fault.CheckName("workspace", env.GetName()), "%v", cmd)
				require.True(t, env.GetLease() == nil || m.Roster().MayUse(env.GetLease().GetHolder(), env), "an outsider holds a lease after %v", cmd)
			}
		}
	})
}

// These are the only bytes that a host reads from a stranger.
func FuzzEnrolment(f *testing.F) {
	for _, secret := range []string{"right", "wrong", ""} {
		for _, role := range []api.Role{api.Role_ROLE_DEVICE, api.Role_ROLE_SERVER} {
			seed, _ := proto.Marshal(&api.EnrolRequest{Secret: []byte(secret), Node: &api.Node{Name: "bob", Member: "alice", Role: role}})
			f.Add(seed)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, r := newMesh(t), &api.EnrolRequest{Node: &api.Node{}}
		if (proto.UnmarshalOptions{Merge: true}).Unmarshal(data, r) != nil {
			return
		}
		require.NoError(t, m.do("alice", &api.Command{Op: &api.Command_AddInvite{AddInvite: &api.Invite{
			Hash: invite.Hash([]byte("right")), Member: "carol", ExpiresAt: timestamppb.New(m.now.Add(time.Hour)),
		}}}))
		r.Node.Id = "new"
		err := m.do("alice", &api.Command{Op: &api.Command_Enrol_{Enrol: &api.Command_Enrol{InviteHash: invite.Hash(r.GetSecret()), Node: r.GetNode()}}})
		node := m.Roster().Node("new")
		require.Equal(t, err == nil, node != nil)
		if node != nil {
			assert.Equal(t, "right", string(r.GetSecret()))
			assert.True(t, node.GetMember() == "carol" && !node.IsHost() && !m.Roster().IsAdmin("carol"))
			assert.NoError(t, fault.CheckName("node", node.GetName()))
		}
	})
}
