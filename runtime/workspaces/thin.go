//go:build linux

package workspaces

import (
	"slices"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	keptRecent = 6
	keptUndo   = 20
	day        = 24 * time.Hour
)

// Thin returns the checkpoints to keep, of all of a workspace's, oldest first. Of
// the timed ones those are the latest few, the first of each hour for a day, and the
// first of each day for a week. Then the oldest automatic ones go until
// what they hold besides the present is within a budget. The newest of each kind stays.
func Thin(all []*api.Checkpoint, now time.Time, budget int64) []*api.Checkpoint {
	goes, counts := map[*api.Checkpoint]bool{}, map[api.Checkpoint_Kind]int{}
	var held int64
	for i, c := range slices.Backward(all) {
		counts[c.GetKind()]++
		at, n := c.GetTakenAt().AsTime(), counts[c.GetKind()]
		period := day
		if now.Sub(at) < day {
			period = time.Hour
		}
		first := !slices.ContainsFunc(all[:i], func(earlier *api.Checkpoint) bool {
			return earlier.GetKind() == c.GetKind() && earlier.GetTakenAt().AsTime().Truncate(period).Equal(at.Truncate(period))
		})
		switch c.GetKind() {
		case api.Checkpoint_KIND_TIMED:
			goes[c] = n > 1 && (held > budget || n > keptRecent && (!first || now.Sub(at) > 7*day))
		case api.Checkpoint_KIND_UNDO:
			goes[c] = n > 1 && (held > budget || n > keptUndo)
		case api.Checkpoint_KIND_NAMED:
		}
		// What a checkpoint has added is the most that it can have replaced of those before.
		held += c.GetAddedBytes()
	}
	var kept []*api.Checkpoint
	var passed int64
	for _, c := range all {
		if passed += c.GetAddedBytes(); !goes[c] {
			c.AddedBytes, passed = min(passed, max(budget, c.GetAddedBytes())), 0
			kept = append(kept, c)
		}
	}
	return kept
}
