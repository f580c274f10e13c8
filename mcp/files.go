package mcp

import (
	"context"
	"fmt"
	"io/fs"
	"strconv"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/client"
)

type (
	writeArgs struct {
		where
		Path       text `json:"path" required:"true" help:"The file to write. A relative path starts at the project's directory, else at the user's home."`
		Content    text `json:"content" required:"true" help:"All of its text."`
		Mode       text `json:"mode" help:"Permissions in octal. Default: those that it has, or 0644 for a new file."`
		CreateDirs flag `json:"create_dirs" help:"Create missing parent directories."`
	}
	readArgs struct {
		where
		Path      text   `json:"path" required:"true" help:"The file to read."`
		StartLine number `json:"start_line" help:"The first line to show, counted from 1."`
		Lines     number `json:"lines" help:"How many lines. Default: about 10 KiB of them."`
		SkipBytes number `json:"skip_bytes" help:"Where to go on within a line that was cut."`
	}
	editArgs struct {
		where
		Path       text `json:"path" required:"true" help:"The file to change."`
		Old        text `json:"old_string" required:"true" help:"The exact text to replace. It has to occur once, unless replace_all is set."`
		New        text `json:"new_string" required:"true" help:"What to put in its place."`
		ReplaceAll flag `json:"replace_all" help:"Replace every occurrence."`
	}
	moveArgs struct {
		where
		Source      text `json:"source" required:"true" help:"The file or directory to move."`
		Destination text `json:"destination" required:"true" help:"Its new path, or a directory to move it into."`
	}
	searchArgs struct {
		where
		IncludeIgnored flag   `json:"include_ignored" help:"Also look at .git and what .gitignore excludes."`
		Skip           number `json:"skip" help:"How many results to pass over, to read a long list."`
	}
	listArgs struct {
		searchArgs
		Path text `json:"path" help:"A directory, or a glob such as src/**/*.go. Default: the project's directory, else the user's home."`
	}
	grepArgs struct {
		searchArgs
		Pattern    text `json:"pattern" required:"true" help:"A regular expression in RE2 syntax, matched against each line."`
		Path       text `json:"path" help:"The file or directory to search. Default: the project's directory, else the user's home."`
		Glob       text `json:"glob" help:"Search only the files that match this, such as *.py."`
		IgnoreCase flag `json:"ignore_case" help:"Match letters in either case."`
	}
)

func (b *bridge) addFileTools() {
	addIn(b, "file_write", destroys, "Write a text file in the workspace, atomically.", writeFile)
	addIn(b, "file_read", reads, "Read lines of a text file in the workspace, or look at an image.", readFile)
	addIn(b, "file_edit", destroys, "Replace exact text in a file, leaving every other byte as it is.", editFile)
	addIn(b, "file_move", destroys, "Move or rename a file or directory in the workspace.", moveFile)
	addIn(b, "file_list", reads, "List a directory or the matches of a glob, following .gitignore.", listFiles)
	addIn(b, "file_grep", reads, "Search text files for a pattern, following .gitignore.", grepFiles)
}

func writeFile(ctx context.Context, w *client.Workspace, a *writeArgs) (*reply, error) {
	mode, err := client.ParseMode(string(a.Mode))
	if err != nil {
		return nil, err
	}
	written, err := w.Files.Write(ctx, &api.WriteFileRequest{Path: string(a.Path), Data: []byte(a.Content), Mode: mode, CreateDirs: bool(a.CreateDirs)})
	return say("written %s (%d bytes, sha256: %x)", written.GetPath(), written.GetSize(), written.GetSha256()), err
}

func readFile(ctx context.Context, w *client.Workspace, a *readArgs) (*reply, error) {
	r := &api.ReadFileRequest{Path: string(a.Path), FirstLine: uint64(a.StartLine), SkipBytes: uint64(a.SkipBytes), Lines: pageLines, MaxBytes: pageBytes}
	if a.Lines > 0 {
		r.Lines, r.MaxBytes = uint64(a.Lines), 2*askedBytes
	}
	c, err := w.Files.Read(ctx, r)
	switch {
	case err != nil:
		return nil, err
	case c.GetKind() == api.FileContent_KIND_IMAGE:
		result := say("image: %s (%s, %d bytes), attached", c.GetPath(), c.GetMediaType(), c.GetSize())
		result.images = []*sdk.ImageContent{{MIMEType: c.GetMediaType(), Data: c.GetData()}}
		return result, nil
	case c.GetKind() == api.FileContent_KIND_BINARY:
		return say("binary: %s (%d bytes) is not UTF-8 text or an image of up to 3.6 MiB", c.GetPath(), c.GetSize()).block("type: ", c.GetMediaType()).
			line("next: convert or inspect it with shell_exec, or fetch it with file_download"), nil
	case c.GetSize() == 0 && len(c.GetData()) == 0:
		return say("empty: %s has no content", c.GetPath()), nil
	case len(c.GetData()) == 0:
		return say("empty: %s ends before that point", c.GetPath()), nil
	}
	result := say("%s", c.GetData())
	if !utf8.Valid(c.GetData()) {
		result.line("note: bytes that are not UTF-8 are shown as \uFFFD; file_edit keeps them, and file_write would not")
	}
	switch {
	case c.GetNextSkipBytes() > 0:
		result.line("truncated: the line goes on; call again with start_line %d and skip_bytes %d", c.GetNextLine(), c.GetNextSkipBytes())
	case c.GetNextLine() > 0:
		result.line("truncated: the file goes on; call again with start_line %d", c.GetNextLine())
	}
	return result, nil
}

func editFile(ctx context.Context, w *client.Workspace, a *editArgs) (*reply, error) {
	written, err := w.Files.Edit(ctx, &api.EditFileRequest{Path: string(a.Path), Old: []byte(a.Old), New: []byte(a.New), All: bool(a.ReplaceAll)})
	return say("edited %s (%d replaced, %d bytes, sha256: %x)", written.GetPath(), written.GetReplacements(), written.GetSize(), written.GetSha256()), err
}

func moveFile(ctx context.Context, w *client.Workspace, a *moveArgs) (*reply, error) {
	moved, err := w.Files.Move(ctx, &api.MoveRequest{Source: string(a.Source), Destination: string(a.Destination)})
	return say("moved %s -> %s", moved.GetSource(), moved.GetDestination()), err
}

// oneLine quotes a name that could pass for more than one.
func oneLine(name []byte) string {
	if quoted := strconv.Quote(string(name)); len(quoted) != len(name)+2 {
		return quoted
	}
	return string(name)
}

// results lists as many lines as fit, and says how to get the rest.
func results(directory, none string, lines []string, more bool, skip number) *reply {
	if len(lines) == 0 {
		return say("%s in %s", none, directory)
	}
	r := say("in %s:", directory)
	shown := 0
	for ; shown < len(lines) && (shown == 0 || len(r.text)+len(lines[shown]) < pageBytes); shown++ {
		r.line("%s", lines[shown])
	}
	if more || shown < len(lines) {
		r.line("truncated: there are more; call again with skip %d", int(skip)+shown)
	}
	return r
}

func listFiles(ctx context.Context, w *client.Workspace, a *listArgs) (*reply, error) {
	list, err := w.Files.List(ctx, &api.ListFilesRequest{Path: string(a.Path), IncludeIgnored: bool(a.IncludeIgnored), Skip: a.Skip.small(), Limit: pageLines})
	var lines []string
	for _, f := range list.GetItems() {
		switch name := oneLine(f.GetPath()); f.GetType() {
		case api.FileInfo_TYPE_DIRECTORY:
			lines = append(lines, name+"/")
		case api.FileInfo_TYPE_SYMLINK:
			lines = append(lines, name+" -> "+oneLine(f.GetLinkTarget()))
		default:
			lines = append(lines, fmt.Sprintf("%s  %d bytes  %04o", name, f.GetSize(), fs.FileMode(f.GetMode())))
		}
	}
	return results(list.GetDirectory(), "no files", lines, list.GetMore(), a.Skip), err
}

func grepFiles(ctx context.Context, w *client.Workspace, a *grepArgs) (*reply, error) {
	found, err := w.Files.Grep(ctx, &api.GrepRequest{
		Pattern: string(a.Pattern), Path: string(a.Path), Glob: string(a.Glob), IgnoreCase: bool(a.IgnoreCase),
		IncludeIgnored: bool(a.IncludeIgnored), Skip: a.Skip.small(), Limit: pageLines,
	})
	var lines []string
	for _, m := range found.GetMatches() {
		lines = append(lines, fmt.Sprintf("%s:%d:%s", oneLine(m.GetPath()), m.GetLine(), m.GetText()))
	}
	return results(found.GetDirectory(), "no matches", lines, found.GetMore(), a.Skip), err
}
