//go:build linux

package tasks

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// Finished tasks are kept up to these two bounds, oldest out first.
	keptTasks = 512
	keptBytes = 32 << 20
	// keptBackground of them are kept ahead of any number of plain commands.
	keptBackground = 128
)

// table holds the running tasks and the recently finished ones.
type table struct {
	mu       sync.Mutex
	byID     map[string]*task
	finished []finished
	held     int
}

type finished struct {
	*task
	bytes int
}

func (tb *table) add(t *task) {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	tb.byID[t.id] = t
}

func (tb *table) all() []*task {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	return slices.SortedFunc(maps.Values(tb.byID), func(a, b *task) int {
		return cmp.Or(a.startedAt.Compare(b.startedAt), cmp.Compare(a.id, b.id))
	})
}

// find returns a task by id or, given none, the member's only live terminal.
func (tb *table) find(id, member string) (*task, error) {
	if id == "" {
		return tb.onlyTerminal(member)
	}
	tb.mu.Lock()
	defer tb.mu.Unlock()
	if t := tb.byID[id]; t != nil {
		return t, nil
	}
	return nil, fault.New(fault.TaskNotFound, "the workspace has no task %.64q: it is long finished, or the workspace has restarted", id).
		Fix("`meshctl task list` or shell_list shows those that it has")
}

func (tb *table) onlyTerminal(member string) (*task, error) {
	live := slices.DeleteFunc(tb.all(), func(t *task) bool { return t.terminal == nil || t.member != member || t.ended() })
	switch len(live) {
	case 0:
		return nil, fault.New(fault.TaskNotFound, "you have no terminal open in the workspace").
			Fix("start one with `meshctl exec --interactive`, or shell_exec with interactive set")
	case 1:
		return live[0], nil
	}
	var ids []string
	for _, t := range live {
		ids = append(ids, t.id)
	}
	return nil, fault.New(fault.Ambiguous, "you have %d terminals open", len(live)).Fix("give the session: one of %s", strings.Join(ids, ", "))
}

// retire files a task that has ended, and forgets older ones that no longer fit.
func (tb *table) retire(t *task) {
	t.mu.Lock()
	bytes := t.logs[stdout].Held() + t.logs[stderr].Held() + len(t.screen.GetText())
	for _, figure := range t.result.GetFigures() {
		bytes += len(figure)
	}
	t.mu.Unlock()
	tb.mu.Lock()
	defer tb.mu.Unlock()
	tb.finished, tb.held = append(tb.finished, finished{t, bytes}), tb.held+bytes
	for _, background := range []bool{false, true} {
		for i := 0; i < len(tb.finished)-1 && (len(tb.finished) > keptTasks || tb.held > keptBytes); {
			if old := tb.finished[i]; old.expendable(background || i >= keptBackground) {
				delete(tb.byID, old.id)
				tb.finished, tb.held = slices.Delete(tb.finished, i, i+1), tb.held-old.bytes
			} else {
				i++
			}
		}
	}
}

// expendable is false while a client may be on its way to collect the output.
func (t *task) expendable(evenBackground bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.background && !evenBackground {
		return false
	}
	return t.delivered || !t.lossless && evenBackground || time.Since(t.endedAt) > readerTime && time.Since(t.readAt) > readerTime
}
