package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Diff writes what has changed, as git shows it.
func (w *Workspace) Diff(ctx context.Context, r *api.DiffRequest, to io.Writer) error {
	return pursue(ctx, func() error {
		blobs, err := api.NewChangesClient(bound{w}).Diff(ctx, r)
		if err != nil {
			return err
		}
		return writeBlobs(blobs, to)
	})
}

// Repository is a directory in a git repository on this machine.
type Repository string

func (r Repository) git(ctx context.Context, stdin io.Reader, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "git", args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr = string(r), stdin, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fault.New(fault.Conflict, "git %s failed on this machine: %s", args[0], cmp.Or(strings.TrimSpace(stderr.String()), err.Error()))
	}
	return strings.TrimSpace(string(out)), nil
}

// Pulled is what Pull has brought.
type Pulled struct {
	Branch, Commit string
	// Uncommitted means that the last commit is one of Pull's own, with what the workspace had not committed.
	Uncommitted bool
	// LeftOut are the submodules whose own changes stay in the workspace.
	LeftOut []string
}

// Pull brings the commits and the other changes in a directory of the workspace to a local branch. It changes
// no file, and no branch that has commits which are neither the workspace's nor from an earlier Pull.
func (w *Workspace) Pull(ctx context.Context, dir string, to Repository, branch string) (*Pulled, error) {
	ref, mark := "refs/heads/"+branch, "refs/meshd/pulled/"+branch
	// Further down, index-pack would take that directory for the top.
	top, err := to.git(ctx, nil, "rev-parse", "--show-toplevel")
	if err != nil {
		return nil, fault.From(err).Fix("run this inside your clone of the project")
	}
	to = Repository(top)
	haves, _ := to.git(ctx, nil, "rev-list", "--all", "--max-count=5000")
	if _, err := to.git(ctx, nil, "check-ref-format", "--branch", branch); err != nil {
		return nil, fault.New(fault.Invalid, "%.100q cannot be a branch's name", branch)
	}
	if trees, _ := to.git(ctx, nil, "worktree", "list", "--porcelain"); slices.Contains(strings.Split(trees, "\n"), "branch "+ref) {
		return nil, fault.New(fault.Conflict, "the branch %s is checked out, and pulling changes no working tree", branch).Fix("switch to another, or give --branch")
	}
	head, err := w.fetch(ctx, &api.PackRequest{Dir: dir, Haves: strings.Fields(haves)}, to)
	if err != nil {
		return nil, err
	}
	old, _ := to.git(ctx, nil, "rev-parse", "--quiet", "--verify", ref)
	if pulled, _ := to.git(ctx, nil, "rev-parse", "--quiet", "--verify", mark); old != "" && old != pulled {
		if _, err := to.git(ctx, nil, "merge-base", "--is-ancestor", old, head.GetTip()); err != nil {
			return nil, fault.New(fault.Conflict, "the branch %s has commits that the workspace does not", branch).Fix("pull to another with --branch, and merge the two")
		}
	}
	update := "update " + ref + " " + head.GetTip() + " " + old + "\nupdate " + mark + " " + head.GetTip() + "\n"
	_, err = to.git(ctx, strings.NewReader(update), "update-ref", "--stdin", "--create-reflog", "-m", "meshctl pull")
	return &Pulled{branch, head.GetTip(), head.GetUncommitted(), append([]string{}, head.GetLeftOut()...)}, err
}

// fetch has git check what the workspace sends, as it would a stranger's.
func (w *Workspace) fetch(ctx context.Context, r *api.PackRequest, to Repository) (*api.PackPiece, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pieces, err := w.Projects.Pack(ctx, r)
	if err != nil {
		return nil, err
	}
	head, err := pieces.Recv()
	if err != nil {
		return nil, err
	}
	if len(head.GetTip()) < 40 || strings.Trim(head.GetTip(), "0123456789abcdef") != "" {
		return nil, fault.New(fault.Corrupt, "the workspace has named no commit")
	}
	pack, writer := io.Pipe()
	defer pack.Close()
	go func() {
		writer.CloseWithError(api.Each(pieces, func(piece *api.PackPiece) error {
			_, err := writer.Write(piece.GetData())
			return err
		}))
	}()
	if _, err := to.git(ctx, pack, "index-pack", "--stdin", "--strict"); err != nil {
		return nil, err
	}
	_, err = to.git(ctx, nil, "rev-list", "--quiet", "--objects", head.GetTip()+"^{commit}", "--not", "--all")
	return head, err
}

// Binding ties a repository on this machine to a workspace. It is kept in .git, where no clone can bring one.
type Binding struct {
	Id, Name string
	// Dir is the project's directory in the workspace.
	Dir string
}

// FindBinding returns where the repository around a directory is, and the file of its binding, or empty strings.
func FindBinding(dir string) (top, file string) {
	for dir, _ = filepath.Abs(dir); ; dir = filepath.Dir(dir) {
		gitDir := filepath.Join(dir, ".git")
		if info, err := os.Stat(gitDir); err == nil {
			if pointer, _ := os.ReadFile(gitDir); !info.IsDir() {
				if gitDir = strings.TrimSpace(strings.TrimPrefix(string(pointer), "gitdir:")); !filepath.IsAbs(gitDir) {
					gitDir = filepath.Join(dir, gitDir)
				}
			}
			return dir, filepath.Join(gitDir, "meshd.json")
		}
		if dir == filepath.Dir(dir) {
			return "", ""
		}
	}
}

// Bound returns the binding of the repository around a directory, or for a submodule with none its parent's. It is the zero value if there is none.
func Bound(dir string) (b Binding) {
	top, file := FindBinding(dir)
	data, _ := os.ReadFile(file)
	if json.Unmarshal(data, &b) != nil && filepath.Dir(file) != filepath.Join(top, ".git") && top != "" && top != filepath.Dir(top) {
		return Bound(filepath.Dir(top))
	}
	return b
}
