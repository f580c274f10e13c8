// Package filetree sends and receives a file or a tree as a stream of
// batches: in flat memory, checked by hash, and resumable. Both ends of a
// transfer use it, whichever way the files go.
package filetree

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	batchBytes  = 500 << 10
	batchPieces = 512
)

// Describe converts what the operating system says of a file.
func Describe(name string, info fs.FileInfo) *api.FileInfo {
	d := &api.FileInfo{Path: []byte(name), Mode: uint32(info.Mode().Perm()), ModifiedUnixNano: info.ModTime().UnixNano(), Type: api.FileInfo_TYPE_OTHER}
	switch info.Mode().Type() {
	case 0:
		d.Type, d.Size = api.FileInfo_TYPE_FILE, info.Size()
	case fs.ModeDir:
		d.Type = api.FileInfo_TYPE_DIRECTORY
	case fs.ModeSymlink:
		d.Type = api.FileInfo_TYPE_SYMLINK
	}
	return d
}

type sender struct {
	// from is the components of the path to resume at, until it is reached.
	from    []string
	offset  int64
	emit    func(*api.Batch) error
	pieces  []*api.Batch_Piece
	buffer  []byte
	skipped uint64
	filter  Filter
}

// Filter is asked about each entry of a tree, parents first. It says whether to send it and, if not as it is, with what content.
type Filter func(dir *os.Root, rel string, info fs.FileInfo) (send bool, content []byte, _ error)

// Send emits what is at name in dir, from a position on. It follows a symlink at
// name, within dir, and none beneath. A batch is valid only during the call to emit.
func Send(dir *os.Root, name string, from *api.Position, emit func(*api.Batch) error) error {
	return SendSome(dir, name, nil, from, emit)
}

// SendSome is Send for the part of a tree that a filter chooses.
func SendSome(dir *os.Root, name string, filter Filter, from *api.Position, emit func(*api.Batch) error) error {
	info, err := dir.Stat(name)
	if err != nil {
		return err
	}
	s := &sender{filter: filter, emit: emit, buffer: make([]byte, 0, batchBytes), offset: from.GetOffset()}
	if len(from.GetPath()) > 0 {
		s.from = strings.Split(string(from.GetPath()), "/")
	}
	if err := s.entry(dir, name, ".", info); err != nil {
		return err
	}
	return emit(&api.Batch{Pieces: s.pieces, Last: true, Skipped: s.skipped})
}

func (s *sender) add(piece *api.Batch_Piece) error {
	s.pieces = append(s.pieces, piece)
	if len(s.pieces) < batchPieces && len(s.buffer) < batchBytes {
		return nil
	}
	err := s.emit(&api.Batch{Pieces: s.pieces})
	s.pieces, s.buffer = nil, s.buffer[:0]
	return err
}

func (s *sender) entry(dir *os.Root, name, rel string, info fs.FileInfo) error {
	described, content := Describe(rel, info), []byte(nil)
	if s.filter != nil && rel != "." {
		send, replaced, err := s.filter(dir, rel, info)
		if !send || err != nil {
			return err
		}
		if content = replaced; content != nil {
			described.Size = int64(len(content))
		}
	}
	switch described.GetType() {
	case api.FileInfo_TYPE_DIRECTORY:
		return s.directory(dir, name, described)
	case api.FileInfo_TYPE_OTHER:
		if rel == "." {
			return &fs.PathError{Op: "copy", Path: name, Err: errors.New("not a regular file or a directory")}
		}
		s.skipped++
		return nil
	}
	var offset int64
	if s.from != nil {
		switch order := slices.Compare(strings.Split(rel, "/"), s.from); {
		case order < 0:
			return nil
		case order == 0:
			offset = min(s.offset, described.GetSize())
		}
		s.from = nil
	}
	if content != nil {
		return s.file(bytes.NewReader(content), described, offset)
	}
	if described.GetType() == api.FileInfo_TYPE_FILE {
		f, err := dir.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		return s.file(f, described, offset)
	}
	target, err := dir.Readlink(name)
	if err != nil {
		return err
	}
	described.LinkTarget = []byte(target)
	return s.add(&api.Batch_Piece{Info: described})
}

func (s *sender) directory(parent *os.Root, name string, described *api.FileInfo) error {
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return err
	}
	defer dir.Close()
	entries, err := fs.ReadDir(dir.FS(), ".")
	if err != nil {
		return err
	}
	if err := s.add(&api.Batch_Piece{Info: described}); err != nil {
		return err
	}
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), partialPrefix) {
			continue
		}
		info, err := e.Info()
		if err == nil {
			err = s.entry(dir, e.Name(), path.Join(string(described.GetPath()), e.Name()), info)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) file(f io.Reader, described *api.FileInfo, offset int64) error {
	hash := xxhash.New()
	if offset > 0 {
		if _, err := io.CopyN(hash, f, offset); err != nil {
			return err
		}
	}
	// A file that grows meanwhile is sent as it was. One with no size, as in /proc, is read to its end.
	content := f
	if described.GetSize() > 0 {
		content = io.LimitReader(f, described.GetSize()-offset)
	}
	for piece := (&api.Batch_Piece{Info: described, Offset: offset}); ; piece = new(api.Batch_Piece) {
		room := s.buffer[len(s.buffer):batchBytes]
		n, err := io.ReadFull(content, room)
		ended := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
		if err != nil && !ended {
			return err
		}
		piece.Data, s.buffer = room[:n], s.buffer[:len(s.buffer)+n]
		_, _ = hash.Write(piece.GetData())
		if ended {
			piece.Checksum = hash.Sum(nil)
		}
		if err := s.add(piece); err != nil || ended {
			return err
		}
	}
}
