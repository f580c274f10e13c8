//go:build linux

package workspaces_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/workspaces"
)

// month takes a timed checkpoint every ten minutes, each adding so many bytes, after one named one.
func month(added, budget int64) (kept []*api.Checkpoint, now time.Time) {
	now = time.Date(2030, 1, 1, 0, 5, 0, 0, time.UTC)
	kept = []*api.Checkpoint{{Name: "mine", TakenAt: timestamppb.New(now)}}
	for range 30 * 24 * 6 {
		now = now.Add(10 * time.Minute)
		kept = workspaces.Thin(append(kept, &api.Checkpoint{Kind: api.Checkpoint_KIND_TIMED, TakenAt: timestamppb.New(now), AddedBytes: added}), now, budget)
	}
	return kept, now
}

func TestTimedCheckpointsGetSparserWithAge(t *testing.T) {
	kept, now := month(1, 1<<30)
	assert.Equal(t, "mine", kept[0].GetName())
	assert.InDelta(t, 1+6+23+6, len(kept), 1)
	assert.InDelta(t, 7*24, now.Sub(kept[1].GetTakenAt().AsTime()).Hours(), 1)
}

func TestTimedCheckpointsStayWithinTheirBudget(t *testing.T) {
	kept, now := month(400, 1000)
	assert.Len(t, kept, 1+3)
	assert.Equal(t, now, kept[3].GetTakenAt().AsTime())
}
