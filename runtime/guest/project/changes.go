//go:build linux

package project

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Record returns the tree of a directory's files, and keeps it for later comparisons.
func (s *Service) Record(ctx context.Context, dir string) (string, error) {
	w, err := s.open(ctx, dir, true)
	if err != nil {
		return "", err
	}
	defer w.end()
	return w.files()
}

// Summarize records a directory again, and says in a few lines what has changed since an earlier tree.
func (s *Service) Summarize(ctx context.Context, dir, before string) (after, summary string, _ error) {
	w, err := s.open(ctx, dir, true)
	if err != nil {
		return "", "", err
	}
	defer w.end()
	if after, err = w.files(); err != nil {
		return "", "", err
	}
	summary, err = w.text("diff", "--stat=100,80,40", "--no-color", before, after)
	return after, strings.ToValidUTF8(summary, "\uFFFD"), err
}

// start is the tree of Begin or, for a repository that was cloned by hand, the commit that it was cloned at.
func (s *Service) start(w *workTree) string {
	if p := s.accounts.Project.Load(); p.GetStartTree() != "" && (p.GetDir() == w.dir || strings.HasPrefix(p.GetDir(), w.dir+"/")) {
		return p.GetStartTree()
	}
	log, _ := w.text("log", "--walk-reflogs", "--format=%T %gs", "HEAD")
	if tree, cause, _ := strings.Cut(log[strings.LastIndexByte(log, '\n')+1:], " "); strings.HasPrefix(cause, "clone") {
		return tree
	}
	empty, _ := w.text("hash-object", "-t", "tree", "/dev/null")
	return empty
}

// Compare implements api.ProjectsServer.
func (s *Service) Compare(stream grpc.BidiStreamingServer[api.CompareRequest, api.Blob]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	r, before, after := first.GetDiff(), "", ""
	dir, err := s.locate(r.GetDir())
	if r.GetRun() != "" {
		dir, before, after, err = s.RunTrees(r.GetRun())
	}
	if err != nil {
		return err
	}
	w, err := s.open(stream.Context(), dir, false)
	if err != nil {
		return err
	}
	defer w.end()
	// This also finds the objects of the repositories inside.
	now, err := w.files()
	if err := cmp.Or(err, stream.Send(&api.Blob{Data: []byte(w.dir)})); err != nil {
		return err
	}
	if r.GetCheckpoint() != "" {
		if before, err = w.receive(stream); err != nil {
			return err
		}
	}
	args := []string{"diff", "--no-color", "--no-ext-diff", "--no-textconv", "--find-renames", "--src-prefix=a/", "--dst-prefix=b/"}
	if r.GetStat() {
		args = append(args, "--stat=100,80")
	}
	out := bufio.NewWriterSize(api.BlobWriter(stream.Send), 256<<10)
	err = w.run(nil, out, append(append(args, cmp.Or(before, s.start(w)), cmp.Or(after, now), "--"), r.GetPaths()...)...)
	return cmp.Or(err, out.Flush())
}

// receive takes a pack into the session's objects, and returns its tree.
func (w *workTree) receive(stream grpc.BidiStreamingServer[api.CompareRequest, api.Blob]) (string, error) {
	head, err := stream.Recv()
	if err != nil {
		return "", err
	}
	if head.GetEarlier().GetTip() == "" {
		return w.text("hash-object", "-t", "tree", "/dev/null")
	}
	r, pack := io.Pipe()
	defer r.Close()
	go func() {
		pack.CloseWithError(api.Each(stream, func(piece *api.CompareRequest) error {
			_, err := pack.Write(piece.GetEarlier().GetData())
			return err
		}))
	}()
	if err := w.run(r, io.Discard, "index-pack", "--stdin"); err != nil {
		return "", err
	}
	return strings.Join(w.has(head.GetEarlier().GetTip()), ""), nil
}

// Pack implements api.ProjectsServer.
func (s *Service) Pack(r *api.PackRequest, stream grpc.ServerStreamingServer[api.PackPiece]) error {
	dir, err := s.locate(r.GetDir())
	if _, missing := os.Stat(dir); r.GetFilesOnly() && missing != nil {
		return stream.Send(&api.PackPiece{})
	} else if err != nil {
		return err
	}
	w, err := s.open(stream.Context(), dir, false)
	if err != nil {
		return err
	}
	defer w.end()
	head, haves := &api.PackPiece{}, r.GetHaves()
	if r.GetFilesOnly() {
		head.Tip, err = w.files()
		haves = []string{s.start(w)}
	} else {
		head, err = w.commit()
	}
	if err := cmp.Or(err, stream.Send(head)); err != nil {
		return err
	}
	wanted := bytes.NewBufferString(head.GetTip() + "\n")
	for _, have := range w.has(haves...) {
		wanted.WriteString("^" + have + "\n")
	}
	out := bufio.NewWriterSize(api.BlobWriter(func(b *api.Blob) error { return stream.Send(&api.PackPiece{Data: b.GetData()}) }), 256<<10)
	return cmp.Or(w.run(wanted, out, "pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"), out.Flush())
}

// commit returns HEAD, with what is not committed as one more commit on top.
func (w *workTree) commit() (*api.PackPiece, error) {
	if w.gitDir != "" {
		return nil, fault.New(fault.Invalid, "%s is not in a git repository", w.dir).Fix("name one, or copy the files with `meshctl cp -r`")
	}
	tree, inner, err := w.stage(math.MaxInt64)
	if err != nil {
		return nil, err
	}
	head := &api.PackPiece{}
	for _, path := range inner {
		sub := &workTree{session: w.session, dir: filepath.Join(w.dir, path)}
		changed, _ := sub.text("status", "--porcelain")
		if unpushed, _ := sub.text("rev-list", "-1", "HEAD", "--not", "--remotes", "--tags"); changed+unpushed != "" {
			head.LeftOut = append(head.LeftOut, strings.ToValidUTF8(path, "\uFFFD"))
		}
	}
	args := []string{"-c", "user.name=meshd", "-c", "user.email=meshd@meshd.invalid", "commit-tree", "--no-gpg-sign", "-m", "Changes that were not committed in the workspace", tree}
	if email, _ := w.text("config", "user.email"); email != "" {
		args = args[4:]
	}
	if head.Tip, _ = w.text("rev-parse", "--quiet", "--verify", "HEAD"); head.GetTip() != "" {
		if committed, _ := w.text("rev-parse", "HEAD^{tree}"); committed == tree {
			return head, nil
		}
		args = append(args, "-p", head.GetTip())
	}
	head.Uncommitted = true
	head.Tip, err = w.text(args...)
	return head, err
}
