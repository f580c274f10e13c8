package ctl

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// shownOutput is how many lines of a command's output a person is shown.
const shownOutput = 6

// transcript writes a run for a person.
type transcript struct {
	out io.Writer
	// midLine is true after text that has not ended its line.
	midLine bool
}

// cleanLines is app.Clean for text that may have lines and tabs.
func cleanLines(text string) string {
	return strings.Join(views(strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), func(line string) string {
		return strings.Join(views(strings.Split(line, "\t"), app.Clean), "\t")
	}), "\n")
}

func (t *transcript) line(style app.Style, label, text string) {
	if text = strings.TrimRight(text, "\n"); text == "" {
		return
	}
	fmt.Fprint(t.out, when(t.midLine, "\n"))
	t.midLine = false
	for line := range strings.SplitSeq(cleanLines(text), "\n") {
		fmt.Fprintln(t.out, app.Paint(style, label+line))
		label = strings.Repeat(" ", len([]rune(label)))
	}
}

func (t *transcript) event(e *api.RunEvent) {
	switch text := e.GetText(); e.GetKind() {
	case api.RunEvent_KIND_TEXT:
		fmt.Fprint(t.out, cleanLines(text))
		t.midLine = !strings.HasSuffix(text, "\n")
	case api.RunEvent_KIND_COMMAND:
		t.line(app.Cyan, "$ ", text)
	case api.RunEvent_KIND_FILE:
		t.line(app.Cyan, "edit ", text)
	case api.RunEvent_KIND_TOOL:
		t.line(app.Cyan, "tool ", fmt.Sprintf("%.200s", text))
	case api.RunEvent_KIND_OUTPUT:
		lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
		if len(lines) > shownOutput {
			lines = append(lines[:shownOutput-1], fmt.Sprintf("… and %d more lines", len(lines)-shownOutput+1))
		}
		t.line(app.Dim, "  ", strings.Join(views(lines, func(line string) string { return fmt.Sprintf("%.200s", line) }), "\n"))
	case api.RunEvent_KIND_QUESTION:
		t.line(app.Yellow, "? ", text)
	case api.RunEvent_KIND_REPLY:
		t.line(app.Yellow, "> ", text)
	case api.RunEvent_KIND_WARNING:
		t.line(app.Red, "! ", text)
	case api.RunEvent_KIND_USAGE, api.RunEvent_KIND_STATE:
	}
}

func (t *transcript) ending(r *api.Run) {
	t.line(app.Dim, "", r.GetSummary())
	if r.GetState() != api.Run_STATE_SUCCEEDED {
		t.line(app.Red, r.GetState().Word()+": ", r.GetFailure())
	}
	fmt.Fprint(t.out, when(t.midLine, "\n"))
	t.midLine = false
}

type eventView struct {
	Kind, Text string
	Time       *time.Time
}

// showRun prints a run's events: those so far or, with follow, until it ends. A run that has not succeeded is then a failure.
func (c *call) showRun(id string, follow bool) (result, error) {
	ctx, stop := c.interruptible()
	defer stop()
	data := struct {
		runView
		Events []eventView
		Cursor uint64
	}{Events: []eventView{}}
	t, asked := &transcript{out: c.Stdout}, ""
	take := func(page *api.RunPage) (err error) {
		for _, e := range page.GetEvents() {
			switch v := (eventView{e.GetKind().Word(), e.GetText(), moment(e.GetTime())}); c.Format() {
			case app.Text:
				t.event(e)
			case app.NDJSON:
				err = cmp.Or(err, c.Event(v.Kind, v))
			default:
				data.Events = append(data.Events, v)
			}
		}
		if q := page.GetRun().GetQuestion(); q != nil && q.GetId() != asked && !page.GetMore() && c.Format() == app.Text {
			asked = q.GetId()
			t.line(app.Yellow, "", "It waits for `meshctl agent reply "+id+when(q.GetApproval(), " --allow` or `--deny`")+when(!q.GetApproval(), " TEXT` "+strings.Join(q.GetOptions(), " | ")))
		}
		data.Cursor = page.GetCursor()
		return err
	}
	run, err := c.client.FollowRun(ctx, id, c.Uint64("cursor"), follow, take)
	switch data.runView = viewRun(run); {
	case ctx.Err() != nil:
		c.Warn("it goes on; `meshctl agent output %s --follow` comes back to it, and `meshctl agent cancel %[1]s` ends it", id)
		return result{}, app.Exit{Error: fault.From(ctx.Err()), Code: exitInterrupted, Quiet: true}.Err()
	case err != nil:
		return result{}, err
	case c.Format() != app.Text:
	case run.Ended():
		t.ending(run)
		t.line(app.Dim, "", run.GetUsage().Words()+when(run.GetSummary() != "", "; `meshctl diff --run "+id+"` shows the changes"))
	default:
		t.line(app.Dim, "", "["+run.GetState().Word()+"]")
	}
	if follow && run.GetState() != api.Run_STATE_SUCCEEDED {
		failure := app.RemoteFailed("the run has ended as %s: %s", run.GetState().Word(), run.GetFailure())
		failure.Quiet = true
		return result{Data: data}, failure.Err()
	}
	return result{Data: data}, nil
}
