package replica

import (
	"errors"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
)

// Stopped is the log of a host that is not running.
type Stopped struct {
	id    string
	state *state.State
	store *store
}

// OpenStopped brings the state up to date from disk, without starting Raft.
func OpenStopped(dir, id string, s *state.State) (*Stopped, error) {
	st, err := openStore(dir, s, func(*api.AuditRecord) {})
	return &Stopped{id, s, st}, err
}

// Close closes the log.
func (s *Stopped) Close() error { return s.store.close() }

// Voters lists the voters that the log last knew.
func (s *Stopped) Voters() ([]string, error) {
	c := raft.DefaultConfig()
	c.LocalID, c.Logger, c.NoSnapshotRestoreOnStart = raft.ServerID(s.id), logger(), true
	_, transport := raft.NewInmemTransport("")
	configuration, err := raft.GetConfiguration(c, s.store.fsm, s.store.log, s.store.bolt, s.store.snapshots, transport)
	return voters(configuration.Servers), err
}

func voters(servers []raft.Server) []string {
	var ids []string
	for _, s := range servers {
		if s.Suffrage == raft.Voter {
			ids = append(ids, string(s.ID))
		}
	}
	return ids
}

// Recover makes this host the only voter, and removes the lost nodes.
//
// The new history starts at an index and a term that the old one cannot have
// reached, however much of it this host missed. So fencing tokens still rise,
// and every survivor takes the new history for the later one.
func (s *Stopped) Recover(lost []string, now time.Time) error {
	log := s.store.log
	last, err := log.LastIndex()
	if err != nil {
		return err
	}
	// The tail may have been committed and acknowledged without this host hearing so.
	for index := s.state.Index() + 1; index <= last; index++ {
		var entry raft.Log
		if log.GetLog(index, &entry) == nil && entry.Type == raft.LogCommand {
			if err := reapply(s.state, &entry); err != nil {
				return err
			}
		}
	}
	if s.state.Roster().Node(s.id) == nil || slices.Contains(lost, s.id) {
		return state.NotMember()
	}
	// Raft keeps its term under this key, and has no other way to raise it.
	termKey := []byte("CurrentTerm")
	term, _ := s.store.bolt.GetUint64(termKey)
	// The clock orders two recoveries that do not know of each other.
	index := max(max(last, s.state.Index())+1<<32, uint64(now.UnixMicro()))
	term = max(term+1<<20, uint64(now.UnixMilli()))
	if err := s.store.bolt.SetUint64(termKey, term); err != nil {
		return err
	}
	_, transport := raft.NewInmemTransport("")
	sink, err := s.store.snapshots.Create(raft.SnapshotVersionMax, index, term, soleVoter(s.id), index, transport)
	if err != nil {
		return err
	}
	if err := (snapshot{s.state.Recovered(index, s.id, lost)}).Persist(sink); err != nil {
		return err
	}
	first, err := log.FirstIndex()
	return errors.Join(err, log.DeleteRange(first, last))
}
