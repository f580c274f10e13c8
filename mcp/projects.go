package mcp

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

// Briefing tells an agent where a project's work belongs.
func Briefing(name, dir string) string {
	where := ""
	if dir != "" {
		where = fmt.Sprintf(", in %q", dir)
	}
	return fmt.Sprintf("This project is worked on in the meshd workspace %q%s, and not on this computer.\n"+
		"Read, edit, build and test it there, with meshd's file_ and shell_ tools. The local files are not kept in step:\n"+
		"the user reviews your work with `meshctl diff` and brings it here with `meshctl pull`.", name, where)
}

type diffArgs struct {
	where
	Since text   `json:"since" help:"A checkpoint's name. Default: the project's start."`
	RunID text   `json:"run_id" help:"Show what this agent run has changed instead."`
	Stat  flag   `json:"stat" help:"Only count the changed lines of each file."`
	Path  text   `json:"path" help:"Only this file or directory of the project."`
	Dir   text   `json:"dir" help:"The repository's directory. Default: the project's."`
	Skip  number `json:"skip" help:"How many lines to pass over, to read a long diff."`
}

// pager keeps one page of lines, and counts them all.
type pager struct {
	skip, lines int
	page        []byte
}

func (p *pager) Write(data []byte) (int, error) {
	for line := range bytes.Lines(data) {
		if p.lines >= p.skip && len(p.page) <= pageBytes {
			p.page = append(p.page, line...)
		}
		p.lines += bytes.Count(line, []byte{'\n'})
	}
	return len(data), nil
}

func (b *bridge) showDiff(ctx context.Context, w *client.Workspace, a *diffArgs) (*reply, error) {
	if a.RunID != "" {
		w = b.client.OfRun(string(a.RunID))
	}
	r, p := &api.DiffRequest{Dir: string(a.Dir), Checkpoint: string(a.Since), Run: string(a.RunID), Stat: bool(a.Stat)}, &pager{skip: int(a.Skip.small())}
	if a.Path != "" {
		r.Paths = []string{string(a.Path)}
	}
	if err := w.Diff(ctx, r, p); err != nil || p.lines == 0 {
		return say("no changes"), err
	}
	page := first(p.page, pageBytes, pageLines)
	result := new(reply).block("", valid(page))
	if next := p.skip + int(countLines(page)); next < p.lines {
		result.line("truncated: showing lines %d to %d of %d", p.skip+1, next, p.lines).line("next: call again with skip %d, or with stat or path", next)
	}
	return result, nil
}

func (b *bridge) listFolders(ctx context.Context) (*reply, error) {
	list, err := b.client.Folders.List(ctx, client.Empty)
	r := &reply{}
	for _, f := range list.GetItems() {
		r.line("%q  path=%q", f.GetNodeName()+"/"+f.GetName(), f.GetPath())
	}
	if len(r.text) == 0 {
		r.line("no projects; the user approves a folder with `meshctl folder add`")
	}
	r.text = []byte(clipText(string(r.text), pageBytes))
	return r, err
}

// others lists the agents besides this one that have changed a workspace from this machine. With a name, this one becomes one of them.
func others(ctx context.Context, w *client.Workspace, name string) []*api.Visitor {
	list, _ := w.Envs.Join(ctx, &api.Visitor{Name: name})
	return list.GetItems()
}

// meet tells an agent, at its first change to a workspace, of those that were there before it.
func (b *bridge) meet(ctx context.Context, w *client.Workspace, r *reply) {
	if _, met := b.met.LoadOrStore(w.Ref(), true); met {
		return
	}
	name := "an agent"
	for session := range b.server.Sessions() {
		if params := session.InitializeParams(); params != nil && params.ClientInfo != nil {
			name = fmt.Sprintf("%.40s", params.ClientInfo.Name)
		}
	}
	for _, v := range others(ctx, w, name) {
		r.line("note: another agent on this computer (%q) has been changing this workspace since %s; env_fork gives you one of your own", v.GetName(), v.GetSince().AsTime().Format(time.RFC3339))
	}
}
