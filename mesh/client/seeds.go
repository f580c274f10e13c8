package client

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
)

// origin is a seed that has been checked, as far as that can be done without a workspace.
type origin struct {
	// name is the project's directory in the home, and host its git server.
	name, host string
	put        func(context.Context, *setup) error
	close      func()
}

func (c *Client) openSeed(ctx context.Context, seed Seed) (*origin, error) {
	switch given := slices.DeleteFunc([]string{seed.Repo, seed.Dir, seed.Folder}, func(s string) bool { return s == "" }); {
	case len(given) != 1 || seed.Ref != "" && seed.Repo == "":
		return nil, fault.New(fault.Invalid, "a project comes from one of a repository, a directory and a folder, and only a repository has a ref")
	case seed.Repo != "":
		return openRepo(seed)
	case seed.Dir != "":
		return openDir(seed.Dir)
	}
	return c.openFolder(ctx, seed.Folder)
}

// httpsURL reads a repository's address in any of git's forms.
func httpsURL(given string) (*url.URL, error) {
	text := strings.TrimSpace(given)
	if host, rest, scp := strings.Cut(text, ":"); scp && !strings.HasPrefix(rest, "//") && strings.Contains(host, "@") {
		text = "ssh://" + host + "/" + strings.TrimPrefix(rest, "/")
	} else if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	if err != nil || !strings.Contains(u.Host, ".") || strings.Trim(u.Host, ".") == "" || strings.Trim(u.Path, "/") == "" || !slices.Contains([]string{"https", "http", "ssh", "git"}, u.Scheme) {
		return nil, fault.New(fault.Invalid, "that is not a repository's URL").Fix("write it as https://HOST/PATH or git@HOST:PATH, or copy a local one with --from")
	}
	if _, hasPassword := u.User.Password(); hasPassword {
		return nil, fault.New(fault.Invalid, "the URL has a password in it, which the workspace would keep").Fix("store it with `meshctl secret set GIT_TOKEN --host %s`", u.Host)
	}
	if u.User = nil; u.Scheme == "ssh" {
		u.Scheme, u.Host = "https", u.Hostname()
	}
	return u, nil
}

func openRepo(seed Seed) (*origin, error) {
	u, err := httpsURL(seed.Repo)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(seed.Ref, "-") {
		return nil, fault.New(fault.Invalid, "%.64q is not a branch, a tag or a commit", seed.Ref)
	}
	// A ref that no clone brings, such as a pull request's, is fetched by name.
	const clone = `git clone --quiet -- "$1" "$2"; cd "$2"
if [ -n "$3" ]; then git checkout --quiet "$3" -- 2>/dev/null || { git fetch --quiet origin "$3" && git checkout --quiet FETCH_HEAD; }; fi`
	o := &origin{name: strings.TrimSuffix(path.Base(u.Path), ".git"), host: u.Host, close: func() {}}
	o.put = func(ctx context.Context, s *setup) error {
		s.say("cloning " + u.String())
		err := s.w.quietly(ctx, &api.StartRequest{Argv: []string{"sh", "-ec", clone, "clone", u.String(), s.project.GetDir(), seed.Ref}})
		if fault.Is(err, fault.RemoteFailed) {
			flags := ""
			if team := s.request.GetTeam(); team != "" {
				flags = " --team " + team + " --mine"
			}
			return fault.New(fault.NotFound, "cannot clone %s: %s", u, fault.From(err).Message).
				Fix("check the URL and the ref; a private repository needs `meshctl secret set GIT_TOKEN --host %s%s`", u.Host, flags)
		} else if err != nil {
			return err
		}
		if err = s.w.quietly(ctx, &api.StartRequest{Shell: "git submodule update --quiet --init --recursive --jobs 4"}); fault.Is(err, fault.RemoteFailed) {
			s.warn("not all submodules could be cloned: %v", err)
			return nil
		}
		return err
	}
	return o, nil
}

type sendFunc func(ctx context.Context, from *api.Position, emit func(*api.Batch) error) (*api.Skipped, error)

// copying returns the origin of a project that is sent file by file.
func copying(name string, send sendFunc) *origin {
	return &origin{name: name, close: func() {}, put: func(ctx context.Context, s *setup) error {
		var skipped *api.Skipped
		source := &Source{Info: &api.FileInfo{Path: []byte(name), Type: api.FileInfo_TYPE_DIRECTORY, Mode: 0o755}}
		source.send = func(ctx context.Context, from *api.Position, emit func(*api.Batch) error) (err error) {
			skipped, err = send(ctx, from, emit)
			return err
		}
		s.say("copying " + name)
		if _, err := s.w.Upload(ctx, source, path.Dir(s.project.GetDir())+"/", Transfer{}); err != nil {
			return err
		}
		if list := skipped.GetIgnored(); len(list) > 0 {
			s.warn("skipped as ignored: %s", some(list))
		}
		if list := skipped.GetCredentials(); len(list) > 0 {
			s.warn("skipped as credentials: %s", some(list))
		}
		// Without them, the project would seem to have deleted them.
		for _, file := range skipped.GetTracked() {
			if err := s.w.quietly(ctx, &api.StartRequest{Cwd: path.Dir(file), Argv: []string{"git", "--literal-pathspecs", "checkout", "--quiet", "--", path.Base(file)}}); err != nil {
				s.warn("%s is missing: %v", file, err)
			}
		}
		if list := skipped.GetTracked(); len(list) > 0 {
			s.warn("these are in the repository, so the workspace has git's version of them: %s", some(list))
		}
		return nil
	}}
}

func some(names []string) string {
	const shown = 20
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}

func openDir(dir string) (*origin, error) {
	abs, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	home, _ := os.UserHomeDir()
	if abs == home || abs == filepath.Dir(abs) {
		return nil, fault.New(fault.Invalid, "%s is far more than a project", abs).Fix("give the project's own directory")
	}
	root, err := os.OpenRoot(abs)
	if err != nil {
		return nil, err
	}
	o := copying(filepath.Base(abs), func(_ context.Context, from *api.Position, emit func(*api.Batch) error) (*api.Skipped, error) {
		return filetree.Project{Root: root, Ignore: filetree.UserIgnore(home)}.Send(from, emit)
	})
	o.close = func() { _ = root.Close() }
	return o, nil
}

func (c *Client) openFolder(ctx context.Context, name string) (*origin, error) {
	list, err := c.Folders.List(ctx, Empty)
	if err != nil {
		return nil, err
	}
	var all, found []string
	for _, f := range list.GetItems() {
		full := f.GetNodeName() + "/" + f.GetName()
		if all = append(all, f.GetName()); name == f.GetName() || name == full {
			found = append(found, full)
		}
	}
	switch {
	case len(found) > 1:
		return nil, fault.New(fault.Ambiguous, "more than one project is called %s", name).Fix("write %s", strings.Join(found, " or "))
	case len(found) == 0 && len(list.GetMissing()) > 0:
		return nil, fault.Unknown(fault.NotFound, "project", name, all, "it may be on "+strings.Join(list.GetMissing(), " or ")+", which did not answer")
	case len(found) == 0:
		return nil, fault.Unknown(fault.NotFound, "project", name, all, "the user approves one with `meshctl folder add`")
	}
	return copying(path.Base(found[0]), func(ctx context.Context, from *api.Position, emit func(*api.Batch) error) (skipped *api.Skipped, err error) {
		pieces, err := c.Folders.Read(ctx, &api.FolderRequest{Name: found[0], Position: from})
		if err != nil {
			return nil, err
		}
		err = api.Each(pieces, func(piece *api.FolderPiece) error {
			if skipped = piece.GetSkipped(); piece.GetBatch() == nil {
				return nil
			}
			return emit(piece.GetBatch())
		})
		return skipped, err
	}), nil
}

// Introduce gives the mesh this user's git name and email address, if it has none for the member. It is a courtesy, and never fails.
func (c *Client) Introduce(ctx context.Context) {
	status, err := c.Mesh.Status(ctx, Empty)
	if err != nil || status.GetStale() || slices.ContainsFunc(status.GetMembers(), func(m *api.Member) bool { return m.GetName() == status.GetSelf().GetMember() && m.GetAuthor() != nil }) {
		return
	}
	setting := func(key string) string {
		out, _ := exec.CommandContext(ctx, "git", "config", "--get", key).Output()
		return strings.TrimSpace(string(out))
	}
	if author := (&api.Author{Name: setting("user.name"), Email: setting("user.email")}); author.GetName() != "" && author.GetEmail() != "" {
		_, _ = c.Mesh.SetAuthor(ctx, author)
	}
}
