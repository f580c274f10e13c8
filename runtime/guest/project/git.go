//go:build linux

package project

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	// objectsDir keeps the trees that changes are shown from, apart from any repository.
	objectsDir = layout.Dir + "/objects"
	// maxCompared bounds an untracked file whose content goes there, so that a data set is not stored twice.
	maxCompared = 16 << 20
)

// workTree is git, run on a directory with an index and an object store that are not the repository's.
type workTree struct {
	*session
	dir, index string
	// gitDir is a scratch repository, for a directory that is in none.
	gitDir string
}

// session is one look at a directory, and the repositories inside it.
type session struct {
	ctx      context.Context
	accounts *proc.Accounts
	user     *proc.User
	scratch  string
	// objects is where new ones go, and borrowed where the others are.
	objects  string
	borrowed []string
}

// locate finds the directory that is meant: the one given, the project's, or the only repository in the home.
func (s *Service) locate(dir string) (string, error) {
	u, err := s.accounts.User("")
	if err != nil {
		return "", err
	}
	if dir != "" || s.accounts.Project.Load().GetDir() != "" {
		return filepath.Clean(s.accounts.Abs(u, dir)), nil
	}
	found, _ := filepath.Glob(filepath.Join(s.accounts.StartDir(u), "[^.]*", ".git"))
	if len(found) > 1 {
		return "", fault.New(fault.Ambiguous, "the workspace has no project, and %d repositories", len(found)).Fix("name the directory, such as %s", filepath.Dir(found[0]))
	} else if len(found) == 1 {
		return filepath.Dir(found[0]), nil
	}
	return s.accounts.StartDir(u), nil
}

// open begins a session, which the caller must end. With keep, the objects that it makes stay.
func (s *Service) open(ctx context.Context, dir string, keep bool) (_ *workTree, err error) {
	n := &session{ctx: ctx, accounts: s.accounts, objects: objectsDir, borrowed: []string{objectsDir}}
	if n.user, err = s.accounts.User(""); err != nil {
		return nil, err
	}
	if _, err := s.accounts.Env(n.user).LookPath("git", "/"); err != nil {
		return nil, err
	}
	if n.scratch, err = os.MkdirTemp(layout.Dir, "git-"); err != nil {
		return nil, err
	}
	if !keep {
		n.objects = filepath.Join(n.scratch, "objects")
	}
	for _, path := range []string{n.scratch, objectsDir, n.objects} {
		err = errors.Join(err, os.MkdirAll(path, 0o755), os.Chown(path, n.user.UID, n.user.GID))
	}
	var w *workTree
	if err == nil {
		w, err = n.enter(dir)
	}
	if err != nil {
		n.end()
	}
	return w, err
}

func (n *session) end() { _ = os.RemoveAll(n.scratch) }

func (n *session) enter(dir string) (*workTree, error) {
	w := &workTree{session: n, dir: dir}
	index := filepath.Join(n.scratch, "index"+strconv.Itoa(len(n.borrowed)))
	places, err := w.text("rev-parse", "--path-format=absolute", "--show-toplevel", "--git-path", "objects", "--git-path", "index")
	if lines := strings.Split(places, "\n"); err == nil && len(lines) == 3 {
		w.dir, w.index, n.borrowed = lines[0], index, append(n.borrowed, lines[1])
		// The copy spares hashing what has not changed. Git tells that by the index's own time too.
		if info, missing := os.Stat(lines[2]); missing == nil {
			data, err := os.ReadFile(lines[2])
			return w, errors.Join(err, os.WriteFile(index, data, 0o644), os.Chtimes(index, info.ModTime(), info.ModTime()))
		}
		return w, nil
	}
	gitDir := index + ".git"
	if _, err := w.text("init", "--quiet", "--bare", "--template=", gitDir); err != nil {
		return nil, err
	}
	ignored := "node_modules/\n__pycache__/\n.venv/\n"
	if dir == n.user.Home {
		// There, the hidden files are programs' own.
		ignored += "/.*\n"
	}
	w.gitDir, w.index, n.borrowed = gitDir, index, append(n.borrowed, filepath.Join(gitDir, "objects"))
	return w, errors.Join(os.Mkdir(filepath.Join(gitDir, "info"), 0o755), os.WriteFile(filepath.Join(gitDir, "info/exclude"), []byte(ignored), 0o644))
}

func (w *workTree) run(stdin io.Reader, stdout io.Writer, args ...string) error {
	env := w.accounts.Env(w.user).With(GitVariable, "GIT_OPTIONAL_LOCKS=0", "GIT_LITERAL_PATHSPECS=1")
	if w.index != "" {
		var borrowed []string
		for _, dir := range w.borrowed {
			borrowed = append(borrowed, `"`+strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(dir)+`"`)
		}
		env = env.With("GIT_INDEX_FILE="+w.index, "GIT_OBJECT_DIRECTORY="+w.objects, "GIT_ALTERNATE_OBJECT_DIRECTORIES="+strings.Join(borrowed, ":"))
	}
	if w.gitDir != "" {
		env = env.With("GIT_DIR="+w.gitDir, "GIT_WORK_TREE="+w.dir)
	}
	argv := append([]string{"git", "-c", "safe.directory=*", "-c", "core.splitIndex=false", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false", "-c", "core.hooksPath=/dev/null"}, args...)
	return w.accounts.Spawner.Run(w.ctx, proc.Command{Argv: argv, Env: env, Dir: w.dir, User: w.user}, stdin, stdout)
}

func (w *workTree) text(args ...string) (string, error) {
	var out bytes.Buffer
	err := w.run(nil, &out, args...)
	return strings.TrimSuffix(out.String(), "\n"), err
}

// addUntracked returns the repositories among what is not tracked that have no commit, and so cannot be added.
// A file over the limit is added as a line that describes it.
func (w *workTree) addUntracked(limit int64) (unborn []string, _ error) {
	others, err := w.text("ls-files", "--others", "--exclude-standard", "-z")
	var added strings.Builder
	for path := range strings.SplitSeq(others, "\x00") {
		path, isRepository := strings.CutSuffix(path, "/")
		info, missing := os.Lstat(filepath.Join(w.dir, path))
		switch {
		case err != nil || path == "" || missing != nil:
		case isRepository && !(&workTree{session: w.session, dir: filepath.Join(w.dir, path)}).hasCommit():
			unborn = append(unborn, path)
		case info.Size() > limit:
			var blob bytes.Buffer
			about := fmt.Sprintf("(a file of %d bytes, changed at %s)\n", info.Size(), info.ModTime().UTC().Format(time.RFC3339Nano))
			if err = w.run(strings.NewReader(about), &blob, "hash-object", "-w", "--stdin"); err == nil {
				_, err = w.text("update-index", "--add", "--cacheinfo", "100644", strings.TrimSpace(blob.String()), path)
			}
		default:
			added.WriteString(path + "\x00")
		}
	}
	if err != nil || added.Len() == 0 {
		return unborn, err
	}
	return unborn, w.run(strings.NewReader(added.String()), io.Discard, "update-index", "--add", "--remove", "-z", "--stdin")
}

func (w *workTree) hasCommit() bool {
	_, err := w.text("rev-parse", "--quiet", "--verify", "HEAD")
	return err == nil
}

// stage returns the tree of the files as they are, with those that are not tracked, and the repositories inside that are checked out.
func (w *workTree) stage(limit int64) (tree string, inner []string, err error) {
	if _, err := w.text("add", "--update"); err != nil {
		return "", nil, err
	}
	if inner, err = w.addUntracked(limit); err != nil {
		return "", nil, err
	}
	entries, err := w.text("ls-files", "--stage", "-z")
	for entry := range strings.SplitSeq(entries, "\x00") {
		if _, path, _ := strings.Cut(entry, "\t"); strings.HasPrefix(entry, "160000 ") {
			if _, missing := os.Lstat(filepath.Join(w.dir, path, ".git")); missing == nil {
				inner = append(inner, path)
			}
		}
	}
	tree, writeErr := w.text("write-tree")
	return tree, inner, cmp.Or(err, writeErr)
}

// files is the tree of stage, with each inner repository's files in place of its commit.
func (w *workTree) files() (string, error) {
	tree, inner, err := w.stage(maxCompared)
	if err != nil || len(inner) == 0 {
		return tree, err
	}
	for _, path := range inner {
		sub, err := w.enter(filepath.Join(w.dir, path))
		if err != nil || sub.dir == w.dir {
			return "", cmp.Or(err, error(fault.New(fault.Conflict, "the submodule %s is broken", path).Fix("run `git submodule update`")))
		}
		if tree, err = sub.files(); err != nil {
			return "", err
		}
		for _, args := range [][]string{{"update-index", "--force-remove", "--", path}, {"read-tree", "-i", "--prefix=" + path + "/", tree}} {
			if _, err := w.text(args...); err != nil {
				return "", err
			}
		}
	}
	return w.text("write-tree")
}

// has leaves of some object names those that are there.
func (w *workTree) has(names ...string) []string {
	var out bytes.Buffer
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name == "" || strings.Trim(name, "0123456789abcdef") != "" })
	_ = w.run(strings.NewReader(strings.Join(names, "\n")+"\n"), &out, "cat-file", "--batch-check=%(objectname)")
	return slices.DeleteFunc(strings.Split(out.String(), "\n"), func(line string) bool { return line == "" || strings.Contains(line, " ") })
}
