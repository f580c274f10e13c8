package ctl

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func fileCommands() []*command {
	copying := func() flags {
		return flags{
			envFlag(), toggle("recursive", "copy a directory", "r"), toggle("create-dirs", "create the destination's missing parents"),
			text("mode", "give a single file the permissions `OCTAL`"),
		}
	}
	searching := func() flags { return flags{envFlag(), toggle("all", "include .git and what .gitignore excludes", "a")} }
	return []*command{
		{
			Name: "cp", Args: "SRC DST", Usage: "copy to, from or between workspaces; ENV:PATH is in one, and :PATH in the selected one",
			Example: "meshctl cp -r src api:project/\nmeshctl cp api:report.pdf .", Flags: copying(),
			Run: online(func(c *call) (result, error) { return c.copy(c.place(c.Arg(0)), c.place(c.Arg(1))) }),
		},
		{Name: "file", Usage: "work with a workspace's files", Sub: []*command{
			{
				Name: "get", Args: "REMOTE [LOCAL]", Usage: "download a file, into the current directory by default", Example: "meshctl file get out/report.pdf", Flags: copying(),
				Run: online(func(c *call) (result, error) {
					return c.copy(place{c.inside(), c.Arg(0)}, place{nil, cmp.Or(c.Arg(1), ".")})
				}),
			},
			{
				Name: "put", Args: "LOCAL [REMOTE]", Usage: "upload a file, by default into the project's directory, else the user's home", Example: "meshctl file put data.csv in/ --create-dirs", Flags: copying(),
				Run: online(func(c *call) (result, error) { return c.copy(place{nil, c.Arg(0)}, place{c.inside(), c.Arg(1)}) }),
			},
			{
				Name: "move", Args: "SOURCE DESTINATION", Usage: "move or rename a file inside the workspace", Example: "meshctl file move a.txt b.txt", Flags: flags{envFlag()},
				Run: online(func(c *call) (result, error) {
					m, err := c.inside().Files.Move(c.Ctx(), &api.MoveRequest{Source: c.Arg(0), Destination: c.Arg(1)})
					return app.Say(struct{ Source, Destination string }{m.GetSource(), m.GetDestination()}, "moved %s -> %s", m.GetSource(), m.GetDestination()), err
				}),
			},
			{
				Name: "read", Args: "PATH", Usage: "print lines of a text file", Example: "meshctl file read main.py --from 40 --lines 20", Run: online(readFile),
				Flags: flags{envFlag(), count("from", "start at line `N`", "1"), count("lines", "print `N` lines", "all")},
			},
			{
				Name: "edit", Args: "PATH OLD-TEXT NEW-TEXT", Usage: "replace exact text in a file", Example: "meshctl file edit main.py 'port = 80' 'port = 8080'",
				Flags: flags{envFlag(), toggle("all", "replace every occurrence")},
				Run: online(func(c *call) (result, error) {
					w, err := c.inside().Files.Edit(c.Ctx(), &api.EditFileRequest{Path: c.Arg(0), Old: []byte(c.Arg(1)), New: []byte(c.Arg(2)), All: c.Bool("all")})
					return app.Say(viewWritten(w), "edited %s (%d replaced)", w.GetPath(), w.GetReplacements()), err
				}),
			},
			{Name: "list", Args: "[PATH]", Usage: "list a directory or a glob", Example: "meshctl file list 'src/**/*.go'", Flags: searching(), Run: online(listFiles)},
			{
				Name: "grep", Args: "PATTERN [PATH]", Usage: "search text files", Example: "meshctl file grep 'func main' src --glob '*.go'", Run: online(grepFiles),
				Flags: append(searching(), text("glob", "only in files that match `GLOB`"), toggle("ignore-case", "match letters in either case", "i")),
			},
		}},
	}
}

// place is one side of a copy. With no workspace it is on this machine.
type place struct {
	workspace *client.Workspace
	path      string
}

func (c *call) place(arg string) place {
	ref, path, found := strings.Cut(arg, ":")
	switch {
	case found && ref == "":
		return place{c.inside(), path}
	// Not a drive's letter, and not a path with a colon further in.
	case found && len(ref) > 1 && ref[0] != '/' && strings.Count(ref, "/") <= 1 && !strings.ContainsAny(ref, `.\ ~`):
		return place{c.client.Workspace(ref), path}
	}
	return place{nil, arg}
}

// openLocal opens the volume that a path is on, since a person at the command line may name any.
func openLocal(path string) (*os.Root, string, error) {
	abs, err := filepath.Abs(path)
	if err != nil {
		return nil, "", err
	}
	dir, name := abs, "."
	for {
		if resolved, err := filepath.EvalSymlinks(dir); err == nil {
			abs = filepath.Join(resolved, name)
			break
		} else if filepath.Dir(dir) == dir {
			return nil, "", err
		}
		dir, name = filepath.Dir(dir), filepath.Join(filepath.Base(dir), name)
	}
	// The nearest directory that exists above it: those further up may not be readable.
	for dir = filepath.Dir(abs); ; dir = filepath.Dir(dir) {
		root, err := os.OpenRoot(dir)
		if err == nil || filepath.Dir(dir) == dir {
			name, _ = filepath.Rel(dir, abs)
			return root, name + when(os.IsPathSeparator(path[len(path)-1]), string(filepath.Separator)), err
		}
	}
}

func (c *call) open(from place) (source *client.Source, closeIt func() error, err error) {
	if from.workspace != nil {
		source, err = from.workspace.Remote(c.Ctx(), from.path)
		return source, func() error { return nil }, err
	}
	// This names the path as it was typed, if it is wrong.
	if _, err := os.Stat(from.path); err != nil {
		return nil, nil, err
	}
	root, name, err := openLocal(from.path)
	if err != nil {
		return nil, nil, err
	}
	if source, err = client.Local(root, name); err == nil {
		// As with cp, a link gives its own name, and dir/. means what is in it.
		source.Rename(filepath.Base(from.path))
	}
	return source, root.Close, err
}

func (c *call) copy(from, to place) (result, error) {
	mode, err := client.ParseMode(c.String("mode"))
	if err != nil {
		return result{}, err
	}
	if from.workspace == nil && to.workspace == nil {
		return result{}, fault.New(fault.Usage, "neither side is in a workspace").Fix("write one as ENV:PATH, or :PATH for the selected workspace")
	}
	if to.workspace == nil {
		if err := userfile.CheckKind(to.path, fs.ModeDir); err != nil {
			return result{}, err
		}
	}
	source, closeSource, err := c.open(from)
	if err != nil {
		return result{}, err
	}
	defer func() { _ = closeSource() }()
	total := source.Info.GetSize()
	if source.IsTree() {
		if total = -1; !c.Bool("recursive") {
			return result{}, fault.New(fault.Usage, "%s is a directory", source.Path).Fix("add -r")
		}
	}
	bar := newBar(total)
	defer bar.Exit()
	ctx, stop := c.interruptible()
	defer stop()
	transfer := client.Transfer{Mode: mode, Digest: c.Format() != app.Text, CreateDirs: c.Bool("create-dirs"), Progress: func(n int) { _ = bar.Add(n) }}
	var written *api.Written
	if to.workspace != nil {
		written, err = to.workspace.Upload(ctx, source, to.path, transfer)
	} else if root, name, openErr := openLocal(to.path); openErr != nil {
		err = openErr
	} else {
		defer root.Close()
		written, err = client.Download(ctx, source, root, name, transfer)
	}
	if _ = bar.Clear(); written.GetSkipped() > 0 {
		c.Warn("skipped %d sockets, pipes or devices", written.GetSkipped())
	}
	files := when(source.IsTree(), fmt.Sprintf(" in %d files", written.GetFiles()))
	return app.Say(viewWritten(written), "copied %s to %s (%s%s)", source.Path, written.GetPath(), size(written.GetSize()), files), err
}

// newBar shows progress if stderr is a terminal. A negative total is unknown.
func newBar(total int64) *progressbar.ProgressBar {
	if !app.IsTerminal(os.Stderr) || total == 0 {
		return progressbar.NewOptions64(-1, progressbar.OptionSetWriter(io.Discard), progressbar.OptionSetVisibility(false))
	}
	return progressbar.NewOptions64(total, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionShowBytes(true), progressbar.OptionShowCount(),
		progressbar.OptionUseIECUnits(true), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish(), progressbar.OptionSetWidth(20))
}

type writtenView struct {
	Path   string
	Bytes  int64
	Files  uint64
	Sha256 string `json:",omitempty"`
}

func viewWritten(w *api.Written) writtenView {
	return writtenView{w.GetPath(), w.GetSize(), w.GetFiles(), hex.EncodeToString(w.GetSha256())}
}

func readFile(c *call) (result, error) {
	c.shield()
	content, err := c.inside().Files.Read(c.Ctx(), &api.ReadFileRequest{Path: c.Arg(0), FirstLine: uint64(c.Uint("from")), Lines: uint64(c.Uint("lines"))})
	switch shown := uint(strings.Count(string(content.GetData()), "\n")); {
	case err != nil:
		return result{}, err
	case content.GetKind() != api.FileContent_KIND_TEXT:
		return result{}, fault.New(fault.Invalid, "%s is not UTF-8 text", content.GetPath()).Fix("download it with `meshctl file get`")
	case content.GetNextLine() != 0 && (c.Uint("lines") == 0 || shown < c.Uint("lines")):
		return result{}, fault.New(fault.TooLarge, "that is over the limit of %d MiB for one read", api.MaxInline>>20).Fix("give --lines, or use `meshctl file get`")
	}
	return result{Data: struct{ Path, Content string }{content.GetPath(), string(content.GetData())}, Text: string(content.GetData())}, nil
}

func (c *call) warnIfMore(more bool, shown int) {
	if more {
		c.Warn("only the first %d are shown; narrow the search", shown)
	}
}

func listFiles(c *call) (result, error) {
	type view struct {
		Path, Type, Mode string
		Bytes            int64
		ModifiedAt       time.Time
		Target           string `json:",omitempty"`
	}
	list, err := c.inside().Files.List(c.Ctx(), &api.ListFilesRequest{Path: c.Arg(0), IncludeIgnored: c.Bool("all")})
	c.warnIfMore(list.GetMore(), len(list.GetItems()))
	items := views(list.GetItems(), func(f *api.FileInfo) view {
		kind := strings.ToLower(strings.TrimPrefix(f.GetType().String(), "TYPE_"))
		return view{string(f.GetPath()), kind, fmt.Sprintf("%04o", fs.FileMode(f.GetMode())), f.GetSize(), time.Unix(0, f.GetModifiedUnixNano()), string(f.GetLinkTarget())}
	})
	return app.Table(items, "no files", "MODE SIZE MODIFIED PATH", func(f view) []string {
		return []string{f.Mode, when(f.Type == "file", size(f.Bytes)), ago(&f.ModifiedAt), f.Path + when(f.Type == "directory", "/") + when(f.Target != "", " -> "+f.Target)}
	}), err
}

func grepFiles(c *call) (result, error) {
	type view struct {
		Path string
		Line uint64
		Text string
	}
	found, err := c.inside().Files.Grep(c.Ctx(), &api.GrepRequest{
		Pattern: c.Arg(0), Path: c.Arg(1), Glob: c.String("glob"), IgnoreCase: c.Bool("ignore-case"), IncludeIgnored: c.Bool("all"),
	})
	c.warnIfMore(found.GetMore(), len(found.GetMatches()))
	items := views(found.GetMatches(), func(m *api.GrepReply_Match) view { return view{string(m.GetPath()), m.GetLine(), string(m.GetText())} })
	var text strings.Builder
	for _, m := range items {
		text.WriteString(app.Say(nil, "%s:%d:%s", m.Path, m.Line, strings.ReplaceAll(m.Text, "\t", "    ")).Text)
	}
	return result{Data: app.List[view]{Items: items}, Text: text.String()}, err
}
