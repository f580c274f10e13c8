package dashboard

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	// The plots' view box, and the samples that fill it.
	plotWidth, plotHeight = 120, 28
	keptSamples           = 60
	// Several tabs share the samples.
	samplePause = 700 * time.Millisecond
)

type sample struct {
	at            time.Time
	cpu           time.Duration
	cores, memory float64
}

// plot is an SVG polygon's points, and the latest value in words.
type plot struct{ Points, Now string }

// sample adds to each workspace's history, and forgets those that are gone.
func (d *Dashboard) sample(all []*api.EnvStatus) (workspaces []workspace) {
	d.mu.Lock()
	defer d.mu.Unlock()
	history := map[string][]sample{}
	for _, s := range all {
		w, past := workspace{EnvStatus: s}, d.history[s.GetEnv().GetId()]
		if s.GetCpuTime() != nil {
			past = extend(past, sample{at: time.Now(), cpu: s.GetCpuTime().AsDuration(), memory: float64(s.GetMemoryBytes())})
			last := past[len(past)-1]
			w.CPU = plot{points(past, 1, func(s sample) float64 { return s.cores }), fmt.Sprintf("%.0f%%", 100*last.cores)}
			w.Memory = plot{points(past, 256<<20, func(s sample) float64 { return s.memory }), humanize.IBytes(uint64(last.memory))}
			history[s.GetEnv().GetId()] = past
		}
		workspaces = append(workspaces, w)
	}
	d.history = history
	return workspaces
}

func extend(past []sample, now sample) []sample {
	if len(past) > 0 {
		last := past[len(past)-1]
		if now.at.Sub(last.at) < samplePause {
			return past
		}
		now.cores = max(0, float64(now.cpu-last.cpu)/float64(now.at.Sub(last.at)))
	}
	return append(slices.Clone(past[max(0, len(past)-keptSamples+1):]), now)
}

// points scales to the highest value, or to top if that is higher, so that noise stays flat.
func points(past []sample, top float64, value func(sample) float64) string {
	for _, s := range past {
		top = max(top, value(s))
	}
	x := func(i int) int { return plotWidth - (len(past)-1-i)*plotWidth/keptSamples }
	var all strings.Builder
	for i, s := range past {
		fmt.Fprintf(&all, "%d,%.1f ", x(i), plotHeight-1-(plotHeight-2)*value(s)/top)
	}
	return fmt.Sprintf("%d,%d %s%d,%[2]d", x(0), plotHeight+2, &all, plotWidth)
}
