//go:build linux

package journeys

import (
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var chart = flag.String("chart", "", "draw the comparison in this SVG file")

// work is something to time. Before each run, prepare runs untimed.
type work struct {
	runs         int
	prepare, run func()
}

// cost is the median and the 99th percentile of some runs, in milliseconds unless a row says otherwise.
type cost struct{ median, p99 float64 }

func costOf(all []float64) cost {
	slices.Sort(all)
	return cost{all[len(all)/2], all[len(all)*99/100]}
}

func (c cost) String() string {
	figure := func(x float64) string { return fmt.Sprintf("%.*f", max(0, min(2, 2-int(math.Log10(x)))), x) }
	return figure(c.median) + " / " + figure(c.p99)
}

func (w work) once() float64 {
	if w.prepare != nil {
		w.prepare()
	}
	began := time.Now()
	w.run()
	return time.Since(began).Seconds() * 1000
}

func (w work) time() cost {
	times := make([]float64, w.runs)
	for i := range times {
		times[i] = w.once()
	}
	return costOf(times)
}

// target is a row of the comparison: how many times better than its peer meshd must be, and aims to be.
type target struct {
	work, peer string
	must, aim  float64
}

type row struct {
	target
	goals        string
	ours, theirs cost
}

func (r row) ratio() float64 { return r.theirs.median / r.ours.median }

func (r row) String() string {
	verdict := "missed"
	if r.ratio() >= r.aim {
		verdict = "aim"
	} else if r.ratio() >= r.must {
		verdict = "must"
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %.1f× | %s | %s |", r.work, r.ours, r.peer, r.theirs, r.ratio(), r.goals, verdict)
}

type comparison struct {
	b    *testing.B
	rows []row
}

func (c *comparison) add(t target, ours, theirs cost) {
	c.print(row{t, fmt.Sprintf("%g× / %g×", t.must, t.aim), ours, theirs})
}

func (c *comparison) print(r row) {
	c.rows = append(c.rows, r)
	fmt.Println(r)
}

// race takes turns, so that both sides meet the same state of the machine.
func (c *comparison) race(t target, ours, theirs work) {
	var a, b []float64
	for turns, turn := min(ours.runs, theirs.runs, 25), 0; turn < turns; turn++ {
		for range ours.runs / turns {
			a = append(a, ours.once())
		}
		for range theirs.runs / turns {
			b = append(b, theirs.once())
		}
	}
	c.add(t, costOf(a), costOf(b))
}

func (c *comparison) finish() {
	fmt.Println("\n| Work | meshd | Peer | Its figure | Ratio | Must / aim | Meets |\n|---|---|---|---|---|---|---|")
	for _, r := range c.rows {
		fmt.Println(r)
	}
	if *chart != "" {
		require.NoError(c.b, os.WriteFile(*chart, []byte(c.draw()), 0o644))
	}
}

// draw has a bar for each ratio, from parity, on a logarithmic scale.
func (c *comparison) draw() string {
	const parity, decade, step, top = 430, 140, 24, 30
	x := func(ratio float64) float64 { return parity + decade*math.Log10(ratio) }
	height := top + step*len(c.rows) + 10
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 %d" font-family="sans-serif" font-size="13"><rect width="860" height="%[1]d" fill="#fff"/>`+"\n", height)
	for _, ratio := range []float64{1, 10, 100} {
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="#ccd"/><text x="%.0[1]f" y="18" text-anchor="middle">%[4]g×</text>`+"\n", x(ratio), top-6, height, ratio)
	}
	for i, r := range c.rows {
		y, end := top+step*i, x(r.ratio())
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%.0f" y="%d" width="%.0f" height="16" fill="%s"/>`,
			parity-50, y+13, strings.ReplaceAll(r.work, "`", ""), min(parity, end), y, math.Abs(end-parity), map[bool]string{true: "#2860d8", false: "#c22f2f"}[r.ratio() >= r.must])
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d">%.1f× %s</text>`+"\n", max(parity, end)+6, y+13, r.ratio(), strings.Fields(strings.ReplaceAll(r.peer, "`", ""))[0])
	}
	return svg.String() + "</svg>\n"
}
