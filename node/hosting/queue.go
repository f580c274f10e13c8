//go:build linux

package hosting

import (
	"slices"
	"sync"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

const defaultMaxRuns = 8

// queue is the order in which a host's runs start. It is derived from what the guests say, and stores nothing.
type queue struct {
	limit int

	mu sync.Mutex
	// runs has those of each workspace that have not ended.
	runs map[string][]*api.Run
	// admitted are on their way from queued to starting.
	admitted map[string]bool
	// changed closes when one may have come to have its turn.
	changed chan struct{}
}

func unended(runs []*api.Run) []*api.Run {
	return slices.DeleteFunc(slices.Clone(runs), (*api.Run).Ended)
}

func hasActiveRuns(w *workspaces.Workspace) bool {
	return !w.Record().GetCopy() && slices.ContainsFunc(w.Record().GetRuns(), func(r *api.Run) bool { return !r.Ended() })
}

// resume counts what was running when the node stopped, before anything else is let in.
func (q *queue) resume(all []*workspaces.Workspace) {
	for _, w := range all {
		if hasActiveRuns(w) && w.Record().GetEnv().GetDeletedAt() == nil {
			q.update(w.ID, w.Record().GetRuns())
		}
	}
}

func (q *queue) update(env string, runs []*api.Run) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.runs == nil {
		q.runs, q.admitted, q.changed = map[string][]*api.Run{}, map[string]bool{}, make(chan struct{})
	}
	runs = unended(runs)
	if slices.EqualFunc(runs, q.runs[env], func(a, b *api.Run) bool { return a.GetId() == b.GetId() && a.GetState() == b.GetState() }) {
		return
	}
	for _, before := range q.runs[env] {
		if !slices.ContainsFunc(runs, func(r *api.Run) bool { return r.GetId() == before.GetId() && r.GetState() == api.Run_STATE_QUEUED }) {
			delete(q.admitted, before.GetId())
		}
	}
	if q.runs[env] = runs; len(runs) == 0 {
		delete(q.runs, env)
	}
	close(q.changed)
	q.changed = make(chan struct{})
}

// next returns one of a workspace's runs whose turn it is, or else what to wait for. A run that waits for a person takes no place.
func (q *queue) next(env string) (*api.Run, <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	free, ready := q.limit, []*api.Run(nil)
	for _, runs := range q.runs {
		for i, r := range runs {
			switch {
			case q.admitted[r.GetId()] || r.GetState() == api.Run_STATE_STARTING || r.GetState() == api.Run_STATE_RUNNING:
				free--
			case r.GetState() == api.Run_STATE_QUEUED && !slices.ContainsFunc(runs[:i], func(earlier *api.Run) bool { return earlier.GetConversation() == r.GetConversation() }):
				ready = append(ready, r)
			}
		}
	}
	slices.SortFunc(ready, func(a, b *api.Run) int { return a.GetCreatedAt().AsTime().Compare(b.GetCreatedAt().AsTime()) })
	for _, r := range ready[:min(len(ready), max(free, 0))] {
		if slices.Contains(q.runs[env], r) {
			q.admitted[r.GetId()] = true
			return r, nil
		}
	}
	return nil, q.changed
}
