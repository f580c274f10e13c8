package ctl

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mcp"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func projectCommands() []*command {
	dir := func() cli.Flag {
		return text("dir", "the repository is in the workspace's `DIR`, instead of the project's")
	}
	return []*command{
		{
			Name: "init", Args: "[ENV]", Usage: "tie this repository to a workspace, which is made from it if need be", Example: "meshctl init --write AGENTS.md", Run: online(bind),
			Flags: append(placementFlags(), text("team", "a new one belongs to `TEAM`"), text("write", "add a few lines for agents to `FILE`, such as CLAUDE.md or AGENTS.md"), toggle("remove", "untie it")),
		},
		{
			Name: "diff", Args: "[PATH...]", Usage: "show what has changed in the project, committed or not", Example: "meshctl diff --stat\nmeshctl diff --since before-upgrade src", Run: online(showDiff),
			Flags: flags{envFlag(), dir(), text("since", "since the checkpoint `NAME`, instead of the start"), text("run", "what the agent's run `ID` has changed"), toggle("stat", "only count the lines of each file")},
		},
		{
			Name: "pull", Usage: "bring all of that to a local branch, leaving your files alone", Example: "meshctl pull && git merge meshd/api", Run: online(pull),
			Flags: flags{envFlag(), dir(), text("branch", "to `BRANCH` instead of meshd/ENV", "b")},
		},
		{Name: "folder", Usage: "let your other machines and agents start workspaces from folders on this one", Sub: []*command{
			{
				Name: "add", Args: "DIR", Usage: "approve a folder of yours as a project", Example: "meshctl folder add ~/src --children", Run: online(addFolder),
				Flags: flags{toggle("children", "approve each directory in it instead"), text("name", "call it `NAME`")},
			},
			{Name: "list", Usage: "list the projects on all your machines", Example: "meshctl folder list", Run: online(func(c *call) (result, error) {
				list, err := c.client.Folders.List(c.Ctx(), client.Empty)
				if len(list.GetMissing()) > 0 {
					c.Warn("no answer from %s", strings.Join(list.GetMissing(), ", "))
				}
				return folderTable(list), err
			})},
			{Name: "remove", Args: "DIR", Usage: "take an approval back, by its path or name", Example: "meshctl folder remove ~/src", Run: online(func(c *call) (result, error) {
				path, _ := filepath.Abs(c.Arg(0))
				_, err := c.client.Folders.Remove(c.Ctx(), &api.Folder{Name: c.Arg(0), Path: path})
				return app.Say(none{}, "%s is no longer approved", c.Arg(0)), err
			})},
		}},
	}
}

func seedFlags() flags {
	return flags{
		text("repo", "clone `URL` into it, with your secret for that host"), text("ref", "check out the branch, tag or commit `REF`"),
		text("from", "copy the local project `DIR` into it"), text("folder", "copy the approved folder `NAME` into it"), toggle("no-devcontainer", "leave the project's devcontainer.json aside"),
	}
}

func (c *call) seed() client.Seed {
	return client.Seed{Repo: c.String("repo"), Ref: c.String("ref"), Dir: c.String("from"), Folder: c.String("folder"), Plain: c.Bool("no-devcontainer")}
}

func folderTable(list *api.FolderList) result {
	type folder struct{ Name, Node, Path string }
	items := views(list.GetItems(), func(f *api.Folder) folder { return folder{f.GetName(), f.GetNodeName(), f.GetPath()} })
	return app.Table(items, "no projects; `meshctl folder add DIR` approves one", "NAME NODE PATH", func(f folder) []string { return []string{f.Name, f.Node, f.Path} })
}

func addFolder(c *call) (result, error) {
	path, err := filepath.Abs(c.Arg(0))
	if err != nil {
		return result{}, err
	}
	list, err := c.client.Folders.Add(c.Ctx(), &api.Folder{Path: path, Name: c.String("name"), Children: c.Bool("children")})
	return folderTable(list), err
}

func bind(c *call) (result, error) {
	top, file := client.FindBinding(".")
	switch {
	case file == "":
		return result{}, fault.New(fault.Usage, "this directory is not in a git repository").Fix("run `git init`, or use `meshctl env create --from .`")
	case c.Bool("remove"):
		return app.Say(none{}, "%s follows the selected workspace again", top), os.RemoveAll(file)
	}
	name := cmp.Or(c.Arg(0), client.Bound(top).Id, fault.Slug(filepath.Base(top)))
	w := c.client.Workspace(name)
	s, err := w.Envs.Resolve(c.Ctx(), client.Empty)
	if fault.Is(err, fault.EnvNotFound) {
		s, _, err = c.createProject(&api.CreateRequest{Name: cmp.Or(c.Arg(0), fault.Slug(filepath.Base(top))), Team: c.String("team")}, client.Seed{Dir: top})
	}
	if err != nil {
		return result{}, err
	}
	project, err := c.client.Workspace(s.GetEnv().GetId()).Projects.Get(c.Ctx(), client.Empty)
	if err != nil {
		return result{}, err
	}
	c.client.Introduce(c.Ctx())
	b := client.Binding{Id: s.GetEnv().GetId(), Name: s.GetEnv().GetName(), Dir: project.GetDir()}
	stored, _ := json.Marshal(b)
	if err := userfile.Write(file, stored); err != nil {
		return result{}, err
	}
	notes := "## Workspace\n\n" + mcp.Briefing(b.Name, b.Dir) + "\n"
	said := app.Say(b, "commands and agents in %s now use the workspace %s", top, b.Name)
	if path := c.String("write"); path != "" {
		return said, appendOnce(path, notes)
	}
	said.Text += "\nThese lines suit CLAUDE.md or AGENTS.md, and --write FILE adds them:\n\n" + notes
	return said, nil
}

func appendOnce(path, lines string) error {
	before, err := userfile.Read(path)
	if lines = when(len(before) > 0, "\n") + lines; bytes.Contains(before, []byte("\r\n")) {
		lines = strings.ReplaceAll(lines, "\n", "\r\n")
	}
	if err != nil || bytes.Contains(before, []byte(strings.TrimSpace(lines))) {
		return err
	}
	if len(before) == 0 {
		return os.WriteFile(path, []byte(lines), 0o644)
	}
	return userfile.Write(path, append(before, lines...))
}

func showDiff(c *call) (result, error) {
	r, w := &api.DiffRequest{Dir: c.String("dir"), Checkpoint: c.String("since"), Run: c.String("run"), Stat: c.Bool("stat"), Paths: c.Args().Slice()}, c.ofRun(c.String("run"))
	switch {
	case r.GetRun() != "" && r.GetCheckpoint() != "":
		return result{}, fault.New(fault.Usage, "--since and --run conflict").Fix("give one of them")
	case c.Format() != app.Text:
		var diff strings.Builder
		err := w.Diff(c.Ctx(), r, &diff)
		return result{Data: struct{ Diff string }{diff.String()}}, err
	case !app.IsTerminal(os.Stdout):
		return result{}, w.Diff(c.Ctx(), r, c.Stdout)
	}
	plain, writer := io.Pipe()
	defer plain.Close()
	go func() { writer.CloseWithError(w.Diff(c.Ctx(), r, writer)) }()
	return result{}, paintDiff(c.Stdout, bufio.NewReader(plain), r.GetStat())
}

// paintDiff colours a diff here, so that the only escape sequences in it are these.
func paintDiff(to io.Writer, diff *bufio.Reader, stat bool) error {
	out := bufio.NewWriter(to)
	for inHunk := false; ; {
		raw, err := diff.ReadString('\n')
		line := cleanLines(strings.TrimSuffix(raw, "\n"))
		inHunk = strings.HasPrefix(line, "@@") || inHunk && !strings.HasPrefix(line, "diff ")
		switch counts := strings.TrimRight(line, "+-"); {
		case raw == "":
			if errors.Is(err, io.EOF) {
				err = nil
			}
			return cmp.Or(err, out.Flush())
		case stat:
			added := strings.TrimRight(line[len(counts):], "-")
			line = counts + app.Paint(app.Green, added) + app.Paint(app.Red, line[len(counts)+len(added):])
		case !inHunk:
			line = app.Paint(app.Bold, line)
		case line != "":
			line = app.Paint(map[byte]app.Style{'+': app.Green, '-': app.Red, '@': app.Cyan}[line[0]], line)
		}
		fmt.Fprintln(out, line)
	}
}

func pull(c *call) (result, error) {
	w := c.inside()
	s, err := w.Envs.Resolve(c.Ctx(), client.Empty)
	if err != nil {
		return result{}, err
	}
	pulled, err := w.Pull(c.Ctx(), c.String("dir"), ".", cmp.Or(c.String("branch"), "meshd/"+s.GetEnv().GetName()))
	if err != nil {
		return result{}, err
	}
	if len(pulled.LeftOut) > 0 {
		c.Warn("the changes inside %s stay in the workspace; run `meshctl pull --dir PATH` in your copy of each", strings.Join(pulled.LeftOut, ", "))
	}
	return app.Say(pulled, "%s is at %.10s%s", pulled.Branch, pulled.Commit, when(pulled.Uncommitted, ", whose last commit has what was not committed")), nil
}
