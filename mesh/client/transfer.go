package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
)

// Source is a file or a tree that can be sent from any position.
type Source struct {
	// Info's path is the name that it takes inside a destination directory.
	Info *api.FileInfo
	// Path is where it is, for messages.
	Path string
	send func(ctx context.Context, from *api.Position, emit func(*api.Batch) error) error
}

// IsTree reports whether the source is a directory.
func (s *Source) IsTree() bool { return s.Info.GetType() == api.FileInfo_TYPE_DIRECTORY }

// Rename sets the name that the source takes inside a destination directory.
// With one that is no name, such as . or .., its contents go there directly.
func (s *Source) Rename(name string) {
	if name == "~" || !filepath.IsLocal(name) {
		name = "."
	}
	s.Info.Path = []byte(name)
}

// Transfer is how to copy.
type Transfer struct {
	// Mode is that of a single file. Unset, it keeps the mode of the one it replaces, else takes the source's.
	Mode       *uint32
	CreateDirs bool
	// Digest asks for the SHA-256 of a single file, which takes a tenth longer.
	Digest bool
	// Progress, if set, is told how many more bytes have gone.
	Progress func(bytes int)
}

// ParseMode reads permissions in octal. The empty string is none.
func ParseMode(text string) (*uint32, error) {
	if text == "" {
		return nil, nil
	}
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
	if err != nil {
		return nil, fault.New(fault.Invalid, "%.16q is not a file mode", text).Fix("write it in octal, such as 0644")
	}
	return new(uint32(mode)), nil
}

// Local is the source at a path within root. No symlink leads it out of there.
func Local(root *os.Root, name string) (*Source, error) {
	info, err := root.Stat(name)
	if err != nil {
		return nil, err
	}
	full := filepath.Join(root.Name(), name)
	return &Source{
		Info: filetree.Describe(filepath.Base(full), info), Path: full,
		send: func(_ context.Context, from *api.Position, emit func(*api.Batch) error) error {
			return filetree.Send(root, name, from, emit)
		},
	}, nil
}

// Remote is the source at a path in the workspace.
func (w *Workspace) Remote(ctx context.Context, remote string) (*Source, error) {
	info, err := w.Files.Stat(ctx, &api.StatRequest{Path: remote})
	if err != nil {
		return nil, err
	}
	source := &Source{Info: info, Path: string(info.GetPath())}
	// The name is the one that was asked for: a workspace must not choose which local file gets written.
	source.Rename(path.Base(remote))
	source.send = func(ctx context.Context, from *api.Position, emit func(*api.Batch) error) error {
		batches, err := w.Files.Download(ctx, &api.DownloadRequest{Path: remote, Position: from})
		if err != nil {
			return err
		}
		var last *api.Batch
		err = api.Each(batches, func(batch *api.Batch) error {
			if root := batch.GetPieces(); last == nil && (len(root) == 0 || root[0].GetInfo().GetType() != info.GetType()) {
				return fault.New(fault.Conflict, "%s changed as it was being copied", remote).Fix("try again")
			}
			last = batch
			return emit(batch)
		})
		if err == nil && !last.GetLast() {
			err = fault.New(fault.Corrupt, "the download of %s was cut short", remote).Fix("try again")
		}
		return err
	}
	return source, nil
}

func (t Transfer) counting(emit func(*api.Batch) error) func(*api.Batch) error {
	return func(batch *api.Batch) error {
		err := emit(batch)
		for _, piece := range batch.GetPieces() {
			if t.Progress != nil {
				t.Progress(len(piece.GetData()) + int(piece.GetOffset()))
			}
		}
		return err
	}
}

// resuming repeats an attempt that is cut off, and once more if what an earlier one left was no good.
func resuming(ctx context.Context, attempt func(context.Context) error) error {
	try := func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		return attempt(ctx)
	}
	err := persist(ctx, try)
	if fault.Is(err, fault.Corrupt) {
		err = persist(ctx, try)
	}
	return err
}

// Upload copies a source into the workspace: into remote if that is a directory, else to remote itself.
func (w *Workspace) Upload(ctx context.Context, source *Source, remote string, t Transfer) (written *api.Written, err error) {
	// This settles which workspace is meant, and waits for it to wake.
	if _, err := w.Files.Stat(ctx, &api.StatRequest{Path: "/"}); err != nil {
		return nil, err
	}
	open := &api.UploadMessage_Open{Path: remote, Source: source.Info, Mode: t.Mode, CreateDirs: t.CreateDirs, Digest: t.Digest}
	err = resuming(ctx, func(ctx context.Context) error {
		stream, err := w.Files.Upload(ctx)
		if err != nil {
			return err
		}
		// When a send fails, the reason comes by Recv.
		_ = stream.Send(&api.UploadMessage{Open: open})
		reply, err := stream.Recv()
		if err != nil {
			return err
		}
		open.Path, open.Resume = reply.GetPath(), reply.GetResume()
		err = source.send(ctx, reply.GetPosition(), t.counting(func(batch *api.Batch) error {
			return stream.Send(&api.UploadMessage{Batch: batch})
		}))
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if reply, err = stream.Recv(); err != nil {
			return err
		}
		written = cmp.Or(reply.GetWritten(), &api.Written{})
		written.Path = reply.GetPath()
		return nil
	})
	return written, err
}

// Download copies a source to a path within root: into it if that is a
// directory, else to the path itself. It writes nothing outside that destination.
func Download(ctx context.Context, source *Source, root *os.Root, name string, t Transfer) (*api.Written, error) {
	if info, err := root.Stat(name); err == nil && info.IsDir() || strings.HasSuffix(filepath.ToSlash(name), "/") {
		name = filepath.Join(name, string(source.Info.GetPath()))
	}
	if t.CreateDirs {
		if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return nil, err
		}
	}
	dir, err := root.OpenRoot(filepath.Dir(name))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	receiver := &filetree.Receiver{Dir: dir, Name: filepath.Base(name), Mode: t.Mode, Digest: t.Digest}
	written := receiver.Summary()
	written.Path = filepath.Join(root.Name(), name)
	return written, resuming(ctx, func(ctx context.Context) error {
		defer receiver.Pause()
		return source.send(ctx, receiver.Position(source.Info), t.counting(receiver.Write))
	})
}
