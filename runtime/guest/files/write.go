//go:build linux

package files

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/layout"
)

// maxEdit bounds a file that is edited, since that happens in memory.
const maxEdit = api.MaxInline

// change runs one write to a path: once, and with the path to itself.
func (s *Service) change(ctx context.Context, path string, createDirs bool, write func(u *proc.User, file string) (*api.Written, error)) (*api.Written, error) {
	return calls.Once(ctx, s.Ledger, func() (*api.Written, error) {
		u, abs, err := s.locate(path)
		if err != nil {
			return nil, err
		}
		if strings.HasSuffix(abs, "/") {
			return nil, fault.New(fault.Invalid, "%s names a directory", abs).Fix("name a file in it")
		}
		file, err := target(abs, u, createDirs)
		if err != nil {
			return nil, err
		}
		unlock, err := s.lock(calls.Lease(ctx), file)
		if err != nil {
			return nil, err
		}
		defer unlock()
		written, err := write(u, file)
		if err == nil {
			written.Path = printable(filepath.Clean(abs))
		}
		return written, err
	})
}

// Write implements api.FilesServer.
func (s *Service) Write(ctx context.Context, r *api.WriteFileRequest) (*api.Written, error) {
	if len(r.GetData()) > api.MaxInline {
		return nil, fault.New(fault.TooLarge, "the content is over the limit of %d MiB", api.MaxInline>>20).Fix("upload it as a file")
	}
	return s.change(ctx, r.GetPath(), r.GetCreateDirs(), func(u *proc.User, file string) (*api.Written, error) {
		return replace(file, r.GetData(), r.Mode, u)
	})
}

// replace gives a file new content, all at once and durably.
func replace(path string, data []byte, mode *uint32, u *proc.User) (*api.Written, error) {
	stat := syscall.Stat_t{Mode: 0o644, Uid: uint32(u.UID), Gid: uint32(u.GID)}
	if info, err := os.Lstat(path); err == nil {
		if err := checkRegular(path, info); err != nil {
			return nil, err
		}
		stat = *info.Sys().(*syscall.Stat_t)
	}
	if mode != nil {
		stat.Mode = *mode
	}
	dir := filepath.Dir(path)
	f, err := os.CreateTemp(dir, ".meshd-write-")
	if err != nil {
		return nil, err
	}
	_, err = f.Write(data)
	if err == nil {
		// The owner first: changing it clears the set-id bits.
		err = errors.Join(f.Chown(int(stat.Uid), int(stat.Gid)), unix.Fchmod(int(f.Fd()), stat.Mode&0o7777), f.Sync())
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
		if cause, ok := errors.AsType[syscall.Errno](err); ok {
			err = &fs.PathError{Op: "write", Path: path, Err: cause}
		}
		return nil, err
	}
	sum := sha256.Sum256(data)
	return &api.Written{Size: int64(len(data)), Sha256: sum[:], Files: 1}, layout.SyncDir(dir)
}

// Edit implements api.FilesServer.
func (s *Service) Edit(ctx context.Context, r *api.EditFileRequest) (*api.Written, error) {
	return s.change(ctx, r.GetPath(), false, func(u *proc.User, file string) (*api.Written, error) {
		f, info, err := openRegular(file)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		if info.Size() > maxEdit {
			return nil, tooLargeToEdit(file)
		}
		content, err := io.ReadAll(f)
		if err != nil {
			return nil, err
		}
		content, count, err := substitute(file, content, r)
		if err != nil {
			return nil, err
		}
		written, err := replace(file, content, nil, u)
		if err == nil {
			written.Replacements = uint32(count)
		}
		return written, err
	})
}

func tooLargeToEdit(path string) error {
	return fault.New(fault.TooLarge, "%s is or would be over the limit of %d MiB for an edit", path, maxEdit>>20).Fix("use a command such as sed")
}

func substitute(path string, content []byte, r *api.EditFileRequest) ([]byte, int, error) {
	old, replacement := r.GetOld(), r.GetNew()
	if len(old) == 0 {
		return nil, 0, fault.New(fault.Invalid, "the text to replace is empty").Fix("give some of the file's text, or write the whole file")
	}
	lf, crlf := []byte("\n"), []byte("\r\n")
	if !bytes.Contains(content, old) && !bytes.Contains(old, crlf) && !bytes.Contains(replacement, crlf) {
		// People and agents do not see that lines end in CRLF, and so cannot type it.
		old, replacement = bytes.ReplaceAll(old, lf, crlf), bytes.ReplaceAll(replacement, lf, crlf)
	}
	count := bytes.Count(content, old)
	switch {
	case count == 0:
		return nil, 0, fault.New(fault.Conflict, "the text to replace is not in %s", path).Fix("read the file again and copy the text exactly, white space too")
	case !r.GetAll() && bytes.Index(content, old) != bytes.LastIndex(content, old):
		return nil, 0, fault.New(fault.Ambiguous, "the text to replace is in %s %d times", path, max(count, 2)).
			Fix("add the lines around it, or set replace_all")
	case len(content)+count*(len(replacement)-len(old)) > maxEdit:
		return nil, 0, tooLargeToEdit(path)
	}
	return bytes.ReplaceAll(content, old, replacement), count, nil
}

// Move implements api.FilesServer, as mv does.
func (s *Service) Move(ctx context.Context, r *api.MoveRequest) (*api.MoveRequest, error) {
	return calls.Once(ctx, s.Ledger, func() (*api.MoveRequest, error) {
		u, from, err := s.locate(r.GetSource())
		if err != nil {
			return nil, err
		}
		_, to, err := s.locate(r.GetDestination())
		if err != nil {
			return nil, err
		}
		if r.GetSource() == "" || r.GetDestination() == "" {
			return nil, fault.New(fault.Invalid, "a move needs a source and a destination")
		}
		if info, err := os.Stat(to); err == nil && info.IsDir() {
			to += "/" + filepath.Base(from)
		}
		if err = os.Rename(from, to); errors.Is(err, unix.EXDEV) {
			// Another file system, or a directory of the image, which an overlay cannot rename.
			err = s.runMv(u, from, to)
		}
		if err != nil {
			return nil, err
		}
		from, to = filepath.Clean(from), filepath.Clean(to)
		return &api.MoveRequest{Source: printable(from), Destination: printable(to)}, errors.Join(layout.SyncDir(filepath.Dir(to)), layout.SyncDir(filepath.Dir(from)))
	})
}

func (s *Service) runMv(u *proc.User, from, to string) error {
	mv := proc.Command{Argv: []string{"mv", "-f", "--", from, to}, Env: s.Accounts.Env(u), Dir: "/", User: &proc.User{}}
	if err := s.Accounts.Spawner.Run(context.Background(), mv, nil, io.Discard); err != nil {
		return fault.New(fault.IO, "%s", fault.From(err).Message)
	}
	return SyncAll()
}
