package directory

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"time"

	"google.golang.org/protobuf/proto"
	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

const (
	// pulse is how often a host tells its followers that it is there.
	pulse = 750 * time.Millisecond
)

// LoadView brings the state up to the stored view, and reports whether there is one.
func LoadView(dir statedir.Dir, s *state.State) (bool, error) {
	data, err := os.ReadFile(dir.Join(statedir.ViewFile))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	view := &api.View{}
	if err := errors.Join(err, proto.Unmarshal(data, view)); err != nil {
		return false, fault.New(fault.Setup, "cannot read %s: %v", dir.Join(statedir.ViewFile), err).Fix("restore it from a backup")
	}
	s.Adopt(view)
	return true, nil
}

// SaveView stores a whole view.
func SaveView(dir statedir.Dir, view *api.View) error {
	data, err := proto.Marshal(view)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(dir.Join(statedir.ViewFile), data, 0o600)
}

// Follow keeps the local copy fresh until ctx ends. A device follows a host all
// the time. A host does so only while Raft brings it nothing, as when it has
// been off for so long that it does not know the leader's key.
func (d *Directory) Follow(ctx context.Context) {
	if d.Replica == nil {
		defer d.save()
	}
	for last := ""; ctx.Err() == nil; {
		pause := retryPause
		if d.Replica != nil {
			pause = 2 * pulse
		}
		if last = d.source(last); last != "" && d.Replica == nil {
			d.followHost(ctx, last)
		} else if last != "" && d.Replica.Quorum().GetLeader() == "" {
			d.copyHost(ctx, last)
		} else if d.Replica == nil {
			pause = 4 * retryPause
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// source chooses a host: the leader, which knows first, or else any other than the last.
func (d *Directory) source(last string) string {
	if leader := d.Quorum().GetLeader(); leader != last && leader != d.Links.Self && d.Links.Online(leader) {
		return leader
	}
	hosts, chosen := d.Roster().Hosts(), ""
	for _, i := range rand.Perm(len(hosts)) {
		if id := hosts[i].GetId(); id != d.Links.Self && d.Links.Online(id) && (chosen == "" || chosen == last) {
			chosen = id
		}
	}
	return chosen
}

// followHost returns when the host falls silent, has no leader, or is not the leader and that can be reached.
func (d *Directory) followHost(ctx context.Context, id string) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The first update can be large.
	silence := time.AfterFunc(4*pulse, cancel)
	defer silence.Stop()
	stream, err := api.NewPeerClient(d.Links.To(id)).Follow(ctx, &api.LogIndex{Index: d.Index()})
	for began := time.Now(); err == nil; {
		var update *api.Update
		if update, err = stream.Recv(); err != nil {
			return
		}
		silence.Reset(2 * pulse)
		d.Hear(update.GetQuorum())
		if d.Adopt(update.GetView()) && update.GetView().GetRoster() != nil {
			d.save()
		}
		if leader := update.GetQuorum().GetLeader(); leader != id && time.Since(began) > pulse && (leader == "" || d.Links.Online(leader)) {
			return
		}
	}
}

func (d *Directory) save() {
	if err := SaveView(d.Dir, d.Snapshot()); err != nil {
		slog.Warn("cannot store the directory", "error", err)
	}
}

// copyHost adopts another host's state if that is newer. It is all committed, so Raft will agree.
func (d *Directory) copyHost(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	stream, err := api.NewPeerClient(d.Links.To(id)).Follow(ctx, &api.LogIndex{Index: d.Index()})
	if err != nil {
		return
	}
	update, _ := stream.Recv()
	if view := update.GetView(); view.GetRoster() != nil && view.GetIndex() > d.Index() && SaveView(d.Dir, view) == nil {
		d.Adopt(view)
	}
}
