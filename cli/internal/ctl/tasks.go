package ctl

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

type taskView struct {
	TaskId, Kind, State, Member, Command string
	StartedAt                            *time.Time
	ExitCode                             *int32
}

func exitCode(t *api.Task) *int32 {
	if t.GetExit() == nil {
		return nil
	}
	return new(t.GetExit().GetCode())
}

func viewTask(t *api.Task) taskView {
	return taskView{t.GetId(), t.Kind(), t.State(), t.GetMember(), t.GetCommand(), moment(t.GetStartedAt()), exitCode(t)}
}

func listTasks(c *call) (result, error) {
	list, err := c.inside().Tasks.List(c.Ctx(), client.Empty)
	return app.Table(views(list.GetItems(), viewTask), "no tasks or terminals", "TASK KIND STATE MEMBER STARTED COMMAND", func(t taskView) []string {
		if t.ExitCode != nil {
			t.State += " (" + strconv.Itoa(int(*t.ExitCode)) + ")"
		}
		return []string{t.TaskId, t.Kind, t.State, t.Member, ago(t.StartedAt), fmt.Sprintf("%.60s", t.Command)}
	}), err
}

func taskOutput(c *call) (result, error) {
	c.shield()
	w, p := c.inside(), c.newPrinter()
	read := w.SoFar
	if c.Bool("follow") {
		read = w.Attach
	}
	out, err := read(c.Ctx(), c.Arg(0), p.streams())
	if err != nil {
		return result{}, err
	}
	return p.finish(out, c.Bool("follow"))
}

func (c *call) source() (string, error) {
	if c.IsSet("code") == c.IsSet("file") || !c.IsSet("language") {
		return "", fault.New(fault.Usage, "a language and the code are needed").Fix("write `meshctl code run -l LANG` with -c CODE or -f FILE")
	}
	if c.IsSet("code") {
		return c.String("code"), nil
	}
	file := os.Stdin
	if c.String("file") != "-" {
		var err error
		if file, err = os.Open(c.String("file")); err != nil {
			return "", err
		}
		defer file.Close()
	}
	data, err := io.ReadAll(io.LimitReader(app.TextOf(file), api.MaxCommand+1))
	return string(data), err
}

func runCode(c *call) (result, error) {
	source, err := c.source()
	if err != nil {
		return result{}, err
	}
	c.shield()
	r := c.startRequest()
	r.Code = &api.Code{Language: c.String("language"), Source: source, Fresh: c.Bool("reset")}
	res, err := c.attend(c.inside(), r, nil)
	if v, ok := res.Data.(outputView); ok {
		if failure := c.saveFigures(v.Figures); failure != nil {
			return res, failure
		}
		if err != nil {
			// The interface gives code that failed one exit code, whatever its own.
			exit := app.RemoteFailed("%s", fault.From(err).Message)
			exit.Quiet = v.Error != nil || v.Cause == ""
			return res, exit.Err()
		}
	}
	return res, err
}

func (c *call) saveFigures(figures [][]byte) error {
	dir := c.String("figures")
	if dir == "" || len(figures) == 0 {
		if len(figures) > 0 && c.Format() == app.Text {
			c.Warn("the code drew %d figures; --figures DIR saves them", len(figures))
		}
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for i, png := range figures {
		path := filepath.Join(dir, fmt.Sprintf("figure-%s-%d.png", time.Now().Format("20060102-150405.000"), i+1))
		if err := os.WriteFile(path, png, 0o644); err != nil {
			return err
		}
		c.Progress("saved " + path)
	}
	return nil
}
