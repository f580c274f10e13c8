package replica

import (
	"time"

	"github.com/hashicorp/raft"
)

const resendPause = 100 * time.Millisecond

// patientTransport keeps trying to deliver entries instead of failing. After
// each failure Raft doubles its pause, up to ten seconds, and a host that came
// back would stay behind for that long: a voter needed for the quorum too.
type patientTransport struct {
	*raft.NetworkTransport
	// wanted reports whether this host still leads in a term, and the other is still in the mesh.
	wanted func(term uint64, id raft.ServerID) bool
}

func (t patientTransport) AppendEntries(id raft.ServerID, target raft.ServerAddress, args *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	heartbeat := args.PrevLogEntry == 0 && len(args.Entries) == 0
	for {
		err := t.NetworkTransport.AppendEntries(id, target, args, resp)
		if err == nil || heartbeat || t.IsShutdown() || !t.wanted(args.Term, id) {
			return err
		}
		time.Sleep(resendPause)
	}
}
