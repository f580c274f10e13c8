package replica

import (
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// fsm feeds the log to the state, and keeps a mark of how far it has come.
//
// A restarted Raft applies nothing past its snapshot until a leader tells it
// what is committed. The mark lets a host replay its own log that far alone,
// so that a restart without a quorum brings back no former holder or member.
type fsm struct {
	state  *state.State
	record func(*api.AuditRecord)
	mark   *os.File
	marked atomic.Uint64
	// outdated is told of an entry that a newer version wrote, and stuck is that error from then on.
	outdated func(error)
	stuck    error

	syncMu sync.Mutex
	synced uint64
}

func (f *fsm) Apply(entry *raft.Log) any {
	if entry.Index <= f.state.Index() {
		return nil
	}
	cmd, err := decode(entry)
	if f.stuck == nil && err != nil {
		// Skipping the entry, or the part of it that is new, would leave this host with another state than the rest.
		f.stuck = err
		f.outdated(err)
	}
	if f.stuck != nil {
		return f.stuck
	}
	// The mark comes first: nobody may act on a state that a restart would lose.
	if _, err := f.mark.WriteAt(binary.BigEndian.AppendUint64(nil, entry.Index), 0); err != nil {
		slog.Error("cannot mark the applied index", "error", err)
	}
	f.marked.Store(entry.Index)
	records, err := f.state.Apply(entry.Index, cmd)
	for _, r := range records {
		f.record(r)
	}
	return err
}

func decode(entry *raft.Log) (*api.Command, error) {
	cmd, known := parse(entry.Data)
	if !known {
		return nil, fault.New(fault.Unsupported, "entry %d of the mesh's log is from a newer version than this host's %s", entry.Index, api.Version).
			Fix("upgrade meshd on this machine")
	}
	return cmd, nil
}

func reapply(s *state.State, entry *raft.Log) error {
	cmd, err := decode(entry)
	if err == nil {
		// A refusal is as much the entry's outcome now as it was then.
		_, _ = s.Apply(entry.Index, cmd)
	}
	return err
}

// parse reads a command, and reports whether this version knows every field of it.
func parse(data []byte) (cmd *api.Command, known bool) {
	cmd = &api.Command{}
	err := proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, cmd)
	return cmd, err == nil && proto.Size(cmd) == len(data)
}

// sync makes the mark survive a power cut, up to an index that is applied.
func (f *fsm) sync(index uint64) error {
	f.syncMu.Lock()
	defer f.syncMu.Unlock()
	marked := f.marked.Load()
	if f.synced >= min(index, marked) {
		return nil
	}
	if err := f.mark.Sync(); err != nil {
		return err
	}
	f.synced = marked
	return nil
}

// replay rebuilds the state from the newest snapshot and the log up to the mark.
func (f *fsm) replay(snapshots raft.SnapshotStore, log raft.LogStore) error {
	var from uint64
	metas, err := snapshots.List()
	if err != nil {
		return err
	}
	if len(metas) > 0 {
		_, data, err := snapshots.Open(metas[0].ID)
		if err != nil {
			return err
		}
		if err := f.Restore(data); err != nil {
			return err
		}
		from = metas[0].Index
	}
	var mark [8]byte
	if _, err := f.mark.ReadAt(mark[:], 0); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	for index := max(from, f.state.Index()) + 1; index <= binary.BigEndian.Uint64(mark[:]); index++ {
		var entry raft.Log
		if err := log.GetLog(index, &entry); err != nil {
			return fault.New(fault.Setup, "the Raft log lacks entry %d: %v", index, err).Fix("restore the state directory from a backup")
		}
		if entry.Type == raft.LogCommand {
			if err := reapply(f.state, &entry); err != nil {
				return err
			}
		}
	}
	f.marked.Store(f.state.Index())
	return nil
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) { return snapshot{f.state.Snapshot()}, f.stuck }

func (f *fsm) Restore(r io.ReadCloser) error {
	defer r.Close()
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	view := &api.View{}
	if err := proto.Unmarshal(data, view); err != nil {
		return err
	}
	f.state.Adopt(view)
	return nil
}

type snapshot struct{ view *api.View }

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	data, err := proto.Marshal(s.view)
	if err == nil {
		_, err = sink.Write(data)
	}
	if err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (snapshot) Release() {}
