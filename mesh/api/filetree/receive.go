package filetree

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sync/errgroup"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	partialPrefix = ".meshd-partial-"
	// A partial file smaller than this is not worth keeping for a resume.
	keepPartial = 1 << 20
	// A large file goes to the disk in steps of this, rather than all at the end.
	writeBehind = 16 << 20
)

// Receiver writes a stream of batches to Name in Dir. Whatever the batches
// say, it writes nowhere else and through no symlink. Each file takes its
// place whole, once its hash is checked, and keeps the mode of one it replaces.
type Receiver struct {
	Dir  *os.Root
	Name string
	// Mode, if set, is the mode of a single file.
	Mode *uint32
	// Digest puts the SHA-256 of a single file in the summary.
	Digest bool
	// Owner, if set, says whom an entry belongs to, given what it replaces or nil. It is for root on Linux.
	Owner func(replaced fs.FileInfo) (uid, gid int)

	// open holds the directories from the root of the tree down to the current one.
	open []*directory
	file *incoming
	// placing is the small files of one batch that are being written.
	placing  *errgroup.Group
	position api.Position
	summary  api.Written
}

type directory struct {
	*os.Root
	rel string
	// fresh directories hold nothing that could be replaced.
	fresh bool
	// small are files that have arrived whole, and are yet to be written.
	small []*api.Batch_Piece
}

type incoming struct {
	*os.File
	dir           *directory
	name, partial string
	info          *api.FileInfo
	// seen takes the content for checksum and, if that is wanted, digest.
	seen             io.Writer
	checksum, digest hash.Hash
	size             int64
}

func partialName(name string, info *api.FileInfo) string {
	sum := sha256.Sum256(fmt.Append(nil, name, "/", info.GetSize(), "/", info.GetModifiedUnixNano()))
	return fmt.Sprintf("%s%x", partialPrefix, sum[:8])
}

// Position is where the sender is to go on from. For a single file that
// includes what an earlier, interrupted transfer of it left behind.
func (r *Receiver) Position(source *api.FileInfo) *api.Position {
	if source.GetType() != api.FileInfo_TYPE_FILE {
		return &api.Position{Path: r.position.GetPath(), Offset: r.position.GetOffset()}
	}
	if left, err := r.Dir.Lstat(partialName(r.Name, source)); err == nil {
		return &api.Position{Path: []byte("."), Offset: left.Size()}
	}
	return nil
}

// Summary describes what has been received.
func (r *Receiver) Summary() *api.Written { return &r.summary }

// Write takes the next batch. After an error, call Pause.
func (r *Receiver) Write(batch *api.Batch) (err error) {
	r.placing = &errgroup.Group{}
	r.placing.SetLimit(runtime.GOMAXPROCS(0))
	defer func() {
		for _, dir := range r.open {
			r.place(dir, false)
		}
		err = cmp.Or(r.placing.Wait(), err)
	}()
	for _, piece := range batch.GetPieces() {
		if r.takeSmall(piece) {
			continue
		}
		if piece.GetInfo() != nil {
			if err := r.begin(piece.GetInfo(), piece.GetOffset()); err != nil {
				return err
			}
		}
		if len(piece.GetData()) == 0 && piece.GetChecksum() == nil {
			continue
		}
		if err := r.content(piece); err != nil {
			return err
		}
	}
	r.summary.Skipped = batch.GetSkipped()
	if batch.GetLast() && r.file != nil {
		return malformed("it ends inside a file")
	}
	return nil
}

func malformed(format string, args ...any) error {
	return fault.New(fault.Invalid, "the transfer was refused: "+format, args...)
}

// Pause closes what is open. A new stream, from Position on, can follow.
func (r *Receiver) Pause() {
	if f := r.file; f != nil {
		_ = f.Close()
		if r.position.Offset = f.size; f.size < keepPartial {
			r.discard()
		}
		r.file = nil
	}
	for _, dir := range r.open {
		_ = dir.Close()
	}
	r.open = nil
}

func (r *Receiver) discard() {
	_ = r.file.Close()
	_ = r.file.dir.Remove(r.file.partial)
	r.file, r.position.Offset = nil, 0
}

func (r *Receiver) closeDown(depth int) {
	for _, dir := range r.open[depth:] {
		r.place(dir, true)
	}
	r.open = r.open[:depth]
}

// locate returns the open directory that an entry is in, and its name there.
func (r *Receiver) locate(rel string) (*directory, string, error) {
	if rel == "." && len(r.open) == 0 {
		return &directory{Root: r.Dir}, r.Name, nil
	}
	name := path.Base(rel)
	if path.Clean(rel) == rel && name != "." && filepath.IsLocal(name) && filepath.Base(name) == name && !strings.HasPrefix(name, partialPrefix) {
		for depth := len(r.open); depth > 0; depth-- {
			if dir := r.open[depth-1]; dir.rel == path.Dir(rel) {
				r.closeDown(depth)
				return dir, name, nil
			}
		}
	}
	return nil, "", malformed("%q is not a name inside the tree", rel)
}

func (r *Receiver) begin(info *api.FileInfo, offset int64) error {
	if r.file != nil {
		return malformed("a file has no end")
	}
	rel := string(info.GetPath())
	dir, name, err := r.locate(rel)
	if err != nil {
		return err
	}
	existing := dir.existing(name)
	if isDir := info.GetType() == api.FileInfo_TYPE_DIRECTORY; existing != nil && existing.IsDir() != isDir {
		return fault.New(fault.Conflict, "%s is a directory on one side only", path.Join(r.Name, rel)).Fix("move the one at the destination away")
	}
	if info.GetType() == api.FileInfo_TYPE_DIRECTORY {
		return r.directory(dir, name, info, existing == nil)
	}
	r.position.Path, r.position.Offset = info.GetPath(), 0
	switch {
	case info.GetType() == api.FileInfo_TYPE_FILE:
		return r.create(dir, name, info, offset, existing)
	case info.GetType() == api.FileInfo_TYPE_SYMLINK && rel != ".":
		partial := partialName(name, info)
		_ = dir.Remove(partial)
		if err := dir.Symlink(string(info.GetLinkTarget()), partial); err != nil {
			return err
		}
		r.summary.Files++
		return errors.Join(r.own(dir, partial), dir.Rename(partial, name))
	}
	return malformed("%q is of a kind that cannot be copied", rel)
}

func (d *directory) existing(name string) fs.FileInfo {
	if !d.fresh {
		if info, err := d.Lstat(name); err == nil {
			return info
		}
	}
	return nil
}

// create with O_EXCL replaces what has the name, and follows no symlink.
func (d *directory) create(name string, flags int, mode fs.FileMode) (*os.File, error) {
	f, err := d.OpenFile(name, flags, mode)
	if errors.Is(err, fs.ErrExist) && d.Remove(name) == nil {
		return d.OpenFile(name, flags, mode)
	}
	return f, err
}

func (r *Receiver) own(dir *directory, name string) error {
	if r.Owner == nil {
		return nil
	}
	uid, gid := r.Owner(nil)
	return dir.Lchown(name, uid, gid)
}

func (r *Receiver) directory(parent *directory, name string, info *api.FileInfo, fresh bool) error {
	if fresh {
		// Its owner can always write to it, or nothing could be put inside.
		if err := parent.Mkdir(name, fs.FileMode(info.GetMode()).Perm()|0o700); err != nil {
			return err
		}
		if err := r.own(parent, name); err != nil {
			return err
		}
	}
	root, err := parent.OpenRoot(name)
	if err == nil {
		r.open = append(r.open, &directory{Root: root, rel: string(info.GetPath()), fresh: fresh})
	}
	return err
}

func (r *Receiver) create(dir *directory, name string, info *api.FileInfo, offset int64, existing fs.FileInfo) (err error) {
	f := &incoming{dir: dir, name: name, partial: partialName(name, info), info: info, checksum: xxhash.New()}
	if f.seen = f.checksum; r.Digest && len(r.open) == 0 {
		f.digest = sha256.New()
		f.seen = io.MultiWriter(f.checksum, f.digest)
	}
	flags := os.O_RDWR | os.O_CREATE
	if offset == 0 {
		flags |= os.O_EXCL
	}
	if f.File, err = dir.create(f.partial, flags, 0o600); err != nil {
		return err
	}
	r.file = f
	if offset > 0 {
		// If less is there than the sender skipped, the hash says so at the end.
		f.size, _ = io.CopyN(f.seen, f, offset)
		if err := f.Truncate(f.size); err != nil {
			return err
		}
	}
	mode := fs.FileMode(info.GetMode())
	if existing != nil && !existing.Mode().IsRegular() {
		existing = nil
	}
	if r.Mode != nil && len(r.open) == 0 {
		mode = fs.FileMode(*r.Mode)
	} else if existing != nil {
		mode = existing.Mode()
	}
	f.info = &api.FileInfo{Mode: uint32(mode.Perm()), ModifiedUnixNano: info.GetModifiedUnixNano()}
	if r.Owner != nil {
		return f.Chown(r.Owner(existing))
	}
	return nil
}

func (r *Receiver) content(piece *api.Batch_Piece) error {
	f := r.file
	if f == nil {
		return malformed("data belongs to no file")
	}
	if _, err := f.Write(piece.GetData()); err != nil {
		// Most likely the disk is full, and the partial file would keep it so.
		r.discard()
		return err
	}
	_, _ = f.seen.Write(piece.GetData())
	before := f.size
	if f.size += int64(len(piece.GetData())); f.size/writeBehind > before/writeBehind {
		startWriting(f.File)
	}
	if piece.GetChecksum() == nil {
		return nil
	}
	if !bytes.Equal(f.checksum.Sum(nil), piece.GetChecksum()) {
		r.discard()
		return fault.New(fault.Corrupt, "%s did not arrive as it was sent", f.name).Fix("it may have changed meanwhile, so try again")
	}
	single := len(r.open) == 0
	err := f.Chmod(fs.FileMode(f.info.GetMode()))
	if single {
		err = errors.Join(err, f.Sync())
	}
	if f.digest != nil {
		r.summary.Sha256 = f.digest.Sum(nil)
	}
	if err = errors.Join(err, f.Close(), f.dir.Chtimes(f.partial, time.Time{}, time.Unix(0, f.info.GetModifiedUnixNano()))); err == nil {
		err = f.dir.Rename(f.partial, f.name)
	}
	if err != nil {
		r.discard()
		return err
	}
	r.file = nil
	r.passed(r.position.GetPath(), f.size)
	return nil
}

// passed counts a file, and moves the position beyond it.
func (r *Receiver) passed(rel []byte, size int64) {
	// No name sorts between a name and itself with a NUL after it.
	r.position.Path, r.position.Offset = append(bytes.Clone(rel), 0), 0
	r.summary.Files, r.summary.Size = r.summary.GetFiles()+1, r.summary.GetSize()+size
}
