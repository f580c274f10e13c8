//go:build linux

package hosting

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/caller"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/runtime/trees"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

// grant is what a ticket allows: one host may read one workspace. Being a host is not enough.
type grant struct {
	env, host string
	whole     bool
}

func (h *Host) ticket(env, host string, whole bool) (ticket string, revoke func()) {
	ticket = rand.Text()
	h.tickets.Store(ticket, grant{env, host, whole})
	return ticket, func() { h.tickets.Delete(ticket) }
}

// throttled passes on a line now and then, and none of a step that is over at once.
func throttled(say func(string)) func(string) {
	last := time.Now()
	return func(line string) {
		if time.Since(last) > time.Second {
			last = time.Now()
			say(line)
		}
	}
}

func (h *Host) source(host string, origin *api.Origin, say func(string)) workspaces.Source {
	var (
		total  uint64
		saying sync.Mutex
	)
	progress := func(line string) {
		saying.Lock()
		defer saying.Unlock()
		say(line)
	}
	return workspaces.Source{
		Host: api.NewCopiesClient(h.dir.Links.To(host)), Env: origin.GetEnv(), Ticket: origin.GetTicket(), Image: progress,
		Files: func(bytes int) {
			if before := total; before>>20 != (before+uint64(bytes))>>20 {
				progress("copying files: " + humanize.IBytes(total) + " sent")
			}
			total += uint64(bytes)
		},
	}
}

// imagePeers lists the hosts whose word this one takes for what an image's name means: servers, and its member's own.
func (h *Host) imagePeers() (peers []api.CopiesClient) {
	for _, host := range h.dir.Roster().Hosts() {
		if host.GetId() != h.dir.Links.Self && h.dir.Links.Online(host.GetId()) && (host.GetRole() == api.Role_ROLE_SERVER || host.GetMember() == h.dir.Self().GetMember()) {
			peers = append(peers, api.NewCopiesClient(h.dir.Links.To(host.GetId())))
		}
	}
	return peers
}

// send has another host fetch from this one.
func (h *Host) send(ctx context.Context, w *workspaces.Workspace, to string, r *api.FetchRequest, progress func(string)) error {
	var revoke func()
	r.Env = w.ID
	r.Ticket, revoke = h.ticket(w.ID, to, r.GetMove() != "")
	defer revoke()
	lines, err := api.NewCopiesClient(h.dir.Links.To(to)).Fetch(h.dir.Stamp(ctx), r)
	if err != nil {
		return err
	}
	return api.Each(lines, func(line *api.Progress) error {
		progress(line.GetLine())
		return nil
	})
}

type copies struct {
	api.UnimplementedCopiesServer
	h *Host
}

// mayFetch says whether the directory has this host keep what the caller offers.
func (h *Host) mayFetch(from string, r *api.FetchRequest) error {
	env, self, allowed := h.dir.Env(r.GetEnv()), h.dir.Links.Self, false
	switch r.GetPurpose() {
	case api.FetchRequest_PURPOSE_REPLICA:
		allowed = env.GetNode() == from && slices.Contains(env.GetReplicaNodes(), self)
	case api.FetchRequest_PURPOSE_STAGE, api.FetchRequest_PURPOSE_FINISH:
		allowed = env.GetNode() == from && env.GetMove().GetNode() == self && env.GetMove().GetId() == r.GetMove()
	case api.FetchRequest_PURPOSE_HAND_IN:
		// A lost host that was removed comes back under a new key.
		allowed = env.GetNode() == self && slices.ContainsFunc(env.GetFormer(), func(left *api.Move) bool {
			return left.GetId() == "" && (left.GetNode() == from || h.dir.Roster().Node(left.GetNode()) == nil)
		})
	}
	if !allowed || env.GetPurge() {
		return fault.New(fault.NotAllowed, "%s is not to keep that for the calling host", h.dir.Self().GetName())
	}
	return nil
}

func (s copies) Fetch(r *api.FetchRequest, stream grpc.ServerStreamingServer[api.Progress]) error {
	h, from := s.h, caller.From(stream.Context()).ID
	if err := h.mayFetch(from, r); err != nil {
		return err
	}
	t := h.tending(r.GetEnv())
	t.fetching.Lock()
	defer t.fetching.Unlock()
	ctx, leave := h.dir.While(stream.Context(), func() error { return h.mayFetch(from, r) })
	defer leave()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	source := h.source(from, &api.Origin{Env: r.GetEnv(), Ticket: r.GetTicket()}, throttled(func(line string) { _ = stream.Send(&api.Progress{Line: line}) }))
	if r.GetPurpose() == api.FetchRequest_PURPOSE_HAND_IN {
		w, err := h.workspace(r.GetEnv())
		if err != nil {
			return err
		}
		return w.Fetch(ctx, source, r.GetCheckpoints())
	}
	env := h.dir.Env(r.GetEnv())
	w, err := h.manager.Keep(h.dir.Roster().GetMeshId(), directory.WithoutLease(env), h.limits(env, nil))
	if err != nil {
		return err
	}
	if err := mirror(ctx, w, source, r); err != nil || r.GetPurpose() == api.FetchRequest_PURPOSE_REPLICA {
		return err
	}
	if err := w.KeepRuns(r.GetRuns()); err != nil {
		return err
	}
	t.stagedAt.Store(time.Now().Unix())
	defer func() { t.stagedAt.Store(time.Now().Unix()) }()
	finishes := ""
	if r.GetPurpose() == api.FetchRequest_PURPOSE_FINISH {
		finishes = r.GetMove()
	}
	return w.Stage(ctx, source, finishes)
}

// mirror drops nothing until all that is offered has come.
func mirror(ctx context.Context, w *workspaces.Workspace, source workspaces.Source, r *api.FetchRequest) error {
	if err := w.Fetch(ctx, source, r.GetCheckpoints()); err != nil {
		return err
	}
	// A host that is short of space drops even its newest, and its replica must not go back in time for that.
	var newest string
	if all := w.Record().GetCheckpoints(); len(all) > 0 && automatic(all[len(all)-1]) && r.GetPurpose() == api.FetchRequest_PURPOSE_REPLICA {
		newest = all[len(all)-1].GetId()
	}
	unwanted := func(c *api.Checkpoint) bool {
		return c.GetId() != newest && !slices.ContainsFunc(r.GetCheckpoints(), func(offered *api.Checkpoint) bool { return offered.GetId() == c.GetId() })
	}
	if slices.ContainsFunc(w.Record().GetCheckpoints(), unwanted) {
		if err := w.Drop(unwanted); err != nil {
			return err
		}
	}
	if r.GetPurpose() == api.FetchRequest_PURPOSE_REPLICA {
		return w.Unstage()
	}
	return nil
}

func (s copies) Read(stream grpc.BidiStreamingServer[api.ChunkRequest, api.Chunks]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	origin := first.GetOrigin()
	stored, _ := s.h.tickets.Load(origin.GetTicket())
	g, _ := stored.(grant)
	w := s.h.manager.Get(g.env)
	if w == nil || g.env != origin.GetEnv() || g.host != caller.From(ctx).ID {
		return fault.New(fault.NotAllowed, "%s has not offered that workspace to the calling host, or has restarted since", s.h.dir.Self().GetName()).Fix("try again")
	}
	digest, err := w.ImageDigest()
	if err != nil {
		return err
	}
	if err := stream.Send(&api.Chunks{ImageDigest: digest}); err != nil {
		return err
	}
	return w.Read(ctx, origin.GetCheckpoint(), g.whole && first.GetWhole(), func(t *workspaces.Tree) error {
		if err := stream.Send(&api.Chunks{Checkpoint: t.Checkpoint}); err != nil {
			return err
		}
		return trees.Answer(stream, t.Vault, t.Files)
	})
}

func hasFiles(w *workspaces.Workspace) bool {
	return w != nil && (!w.Record().GetCopy() || len(w.Record().GetCheckpoints()) > 0)
}

func (s copies) Has(_ context.Context, origin *api.Origin) (*api.Holding, error) {
	return &api.Holding{Files: hasFiles(s.h.manager.Get(origin.GetEnv()))}, nil
}

// has asks another host whether it has files of a workspace.
func (h *Host) has(ctx context.Context, host, env string) (files, answered bool) {
	if host == h.dir.Links.Self || !h.dir.Links.Online(host) {
		return false, false
	}
	ctx, cancel := context.WithTimeout(ctx, retryTime)
	defer cancel()
	holding, err := api.NewCopiesClient(h.dir.Links.To(host)).Has(h.dir.Stamp(ctx), &api.Origin{Env: env})
	return holding.GetFiles(), err == nil
}

func (s copies) FindImage(ctx context.Context, q *api.ImageQuery) (*api.ImagePart, error) {
	return s.h.manager.Images.Find(ctx, q)
}

func (s copies) ReadImage(part *api.ImagePart, stream grpc.ServerStreamingServer[api.Chunks]) error {
	return s.h.manager.Images.Send(stream.Context(), part, stream.Send)
}
