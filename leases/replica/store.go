package replica

import (
	"errors"
	"log/slog"
	"math"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
)

const (
	keptSnapshots = 2
	// reserve is set aside for the log, so that it can record a delete on a full disk.
	reserve = 64 << 20
)

// store is what a replica keeps on disk.
type store struct {
	bolt      *raftboltdb.BoltStore
	log       *journal
	snapshots raft.SnapshotStore
	fsm       *fsm
}

// openStore opens the files in dir, and brings the state up to what they hold.
func openStore(dir string, s *state.State, record func(*api.AuditRecord)) (_ *store, err error) {
	st := &store{fsm: &fsm{state: s, record: record}}
	defer func() {
		if err != nil {
			_ = st.close()
		}
	}()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if st.snapshots, err = raft.NewFileSnapshotStoreWithLogger(dir, keptSnapshots, logger()); err != nil {
		return nil, err
	}
	if st.fsm.mark, err = os.OpenFile(filepath.Join(dir, "applied"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "log.db")
	st.bolt, err = raftboltdb.New(raftboltdb.Options{
		Path: path, MsgpackUseNewTimeFormat: true,
		BoltOptions: &bbolt.Options{NoFreelistSync: true, FreelistType: bbolt.FreelistMapType},
	})
	if err != nil {
		return nil, err
	}
	if err := preallocate(path, reserve); err != nil {
		slog.Warn("cannot reserve disk space for the Raft log", "error", err)
	}
	if st.log, err = openJournal(filepath.Join(dir, "journal"), st.bolt); err != nil {
		return nil, err
	}
	return st, st.fsm.replay(st.snapshots, st.log)
}

func (st *store) close() error {
	var errs []error
	if st.log != nil {
		errs = append(errs, st.log.settle(math.MaxUint64), st.log.file.Close())
	}
	if st.bolt != nil {
		errs = append(errs, st.bolt.Close())
	}
	if st.fsm.mark != nil {
		errs = append(errs, st.fsm.mark.Sync(), st.fsm.mark.Close())
	}
	return errors.Join(errs...)
}

// logger passes on what Raft has to say, less its complaints about each
// failed call: a host that is switched off is nothing unusual.
func logger() hclog.Logger {
	noise := hclog.ExcludeFuncs{}
	for _, prefix := range []string{
		"failed to heartbeat", "failed to appendEntries", "failed to make requestVote", "failed to contact",
		"failed to pipeline", "failed to start pipeline", "failed to decode incoming", "failed to install snapshot",
		"failed to send snapshot", "Election timeout reached",
	} {
		noise = append(noise, hclog.ExcludeByPrefix(prefix).Exclude)
	}
	return hclog.FromStandardLogger(slog.NewLogLogger(slog.Default().Handler(), slog.LevelInfo),
		&hclog.LoggerOptions{Name: "raft", Level: hclog.Warn, Exclude: noise.Exclude})
}
