package replica

import (
	"encoding/binary"
	"errors"
	"fmt"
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

	syncMu sync.Mutex
	synced uint64
}

func (f *fsm) Apply(entry *raft.Log) any {
	if entry.Index <= f.state.Index() {
		return nil
	}
	// The mark comes first: nobody may act on a state that a restart would lose.
	if _, err := f.mark.WriteAt(binary.BigEndian.AppendUint64(nil, entry.Index), 0); err != nil {
		slog.Error("cannot mark the applied index", "error", err)
	}
	f.marked.Store(entry.Index)
	records, err := apply(f.state, entry)
	for _, r := range records {
		f.record(r)
	}
	return err
}

func apply(s *state.State, entry *raft.Log) ([]*api.AuditRecord, error) {
	cmd := &api.Command{}
	if err := proto.Unmarshal(entry.Data, cmd); err != nil {
		return nil, fmt.Errorf("log entry %d: %w", entry.Index, err)
	}
	return s.Apply(entry.Index, cmd)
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
			// A refusal is as much the entry's outcome now as it was then.
			_, _ = apply(f.state, &entry)
		}
	}
	f.marked.Store(f.state.Index())
	return nil
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) { return snapshot{f.state.Snapshot()}, nil }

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
