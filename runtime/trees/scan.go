//go:build linux

package trees

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/layout"
	"github.com/meshd-project/meshd/runtime/vault"
)

// Scan reads a tree that a workspace may be changing, and so follows no link in it.
type Scan struct {
	// Into takes the files' chunks. With none they are only hashed.
	Into *vault.Vault
	// Before is an earlier manifest of the same disk, which spares reading what has not changed.
	Before Manifest
	// Settled is a time before the disk was last flushed. A file that has changed
	// since may change again with nothing to show for it, so it gets no stamp.
	Settled time.Time
	// Whole keeps what layout.IsPersonal names.
	Whole bool

	ctx    context.Context
	before map[string]*api.TreeEntry
	links  map[uint64][]byte
	buffer []byte
	found  Manifest
	// size is about how many bytes that takes.
	size int
}

// Run returns the manifest of a directory.
func (s Scan) Run(ctx context.Context, dir string) (Manifest, error) {
	s.ctx, s.before, s.links, s.buffer = ctx, s.Before.byPath(), map[uint64][]byte{}, make([]byte, 8*maxFileChunk)
	if err := s.entry(unix.AT_FDCWD, dir, nil, 0); err != nil {
		return nil, err
	}
	if len(s.found) == 0 {
		return nil, &fs.PathError{Op: "scan", Path: dir, Err: fs.ErrNotExist}
	}
	return s.found, nil
}

func (s *Scan) stamp(stat *unix.Stat_t) uint64 {
	// The kernel's clock for files moves in ticks, or on some file systems in seconds.
	tick := 20 * time.Millisecond
	if stat.Ctim.Nsec == 0 {
		tick = 2 * time.Second
	}
	if time.Unix(stat.Ctim.Unix()).After(s.Settled.Add(-tick)) {
		return 0
	}
	hash := fnv.New64a()
	_ = binary.Write(hash, binary.LittleEndian, []int64{int64(stat.Ino), stat.Ctim.Nano(), stat.Mtim.Nano(), stat.Size})
	return hash.Sum64()
}

// containerID takes an id that is not the workspace's for its root's.
func containerID(id uint32) uint32 {
	if id -= layout.FirstID; id < layout.IDCount {
		return id
	}
	return 0
}

// vanished is true of a file that was removed or replaced as it was being looked at.
func vanished(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.EINVAL)
}

func (s *Scan) entry(parent int, name string, path []byte, depth int) error {
	if depth > maxDepth || len(s.found) >= maxEntries || s.size > maxManifest/2 {
		return errTooMany
	}
	var stat unix.Stat_t
	err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	if err == nil && (s.Whole || !layout.IsPersonal(string(path))) {
		err = s.describe(parent, name, &stat, &api.TreeEntry{
			Path: path, Mode: stat.Mode & 0o7777, Uid: containerID(stat.Uid), Gid: containerID(stat.Gid), MtimeSeconds: stat.Mtim.Sec, MtimeNanos: uint32(stat.Mtim.Nsec),
		}, depth)
	}
	if _, bare := err.(unix.Errno); bare && vanished(err) { //nolint:errorlint // Only this entry's own failure is bare.
		return s.ctx.Err()
	} else if bare {
		return &fs.PathError{Op: "read", Path: "/" + string(path), Err: err}
	}
	return cmp.Or(err, s.ctx.Err())
}

func (s *Scan) describe(parent int, name string, stat *unix.Stat_t, e *api.TreeEntry, depth int) (err error) {
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFDIR:
		return s.directory(parent, name, e, depth)
	case kind == unix.S_IFCHR && stat.Rdev == 0:
		e = &api.TreeEntry{Path: e.GetPath(), Kind: api.TreeEntry_KIND_WHITEOUT}
	case s.links[stat.Ino] != nil:
		e = &api.TreeEntry{Path: e.GetPath(), Kind: api.TreeEntry_KIND_HARD_LINK, Target: s.links[stat.Ino]}
	case kind == unix.S_IFLNK:
		var n int
		n, err = unix.Readlinkat(parent, name, s.buffer)
		e.Kind, e.Target = api.TreeEntry_KIND_SYMLINK, slices.Clone(s.buffer[:max(n, 0)])
	case kind == unix.S_IFIFO:
		e.Kind = api.TreeEntry_KIND_FIFO
	case kind != unix.S_IFREG:
		// A socket means nothing without its process, and a workspace can use no device of its own.
		return nil
	default:
		if e.Stamp = s.stamp(stat); s.unchanged(e) {
			e = s.before[string(e.GetPath())]
		} else {
			err = s.file(parent, name, e)
		}
	}
	if err != nil {
		return err
	}
	if s.add(e); stat.Nlink > 1 && s.links[stat.Ino] == nil && e.GetKind() != api.TreeEntry_KIND_WHITEOUT {
		s.links[stat.Ino] = e.GetPath()
	}
	return nil
}

func (s *Scan) add(e *api.TreeEntry) { s.found, s.size = append(s.found, e), s.size+proto.Size(e) }

func (s *Scan) unchanged(e *api.TreeEntry) bool {
	before := s.before[string(e.GetPath())]
	return e.GetStamp() != 0 && before.GetStamp() == e.GetStamp() && !slices.ContainsFunc(before.GetExtents(), func(x *api.TreeEntry_Extent) bool {
		return s.Into != nil && len(x.GetHash()) > 0 && !s.Into.Has(vault.HashOf(x.GetHash()))
	})
}

func (s *Scan) directory(parent int, name string, e *api.TreeEntry, depth int) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), "/"+string(e.GetPath()))
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := cmp.Or(err, readAttributes(fd, e)); err != nil {
		return err
	}
	e.Kind = api.TreeEntry_KIND_DIRECTORY
	s.add(e)
	slices.Sort(names)
	for _, name := range names {
		path := []byte(name)
		if depth > 0 {
			path = slices.Concat(e.GetPath(), []byte("/"), path)
		}
		if err := s.entry(fd, name, path, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (s *Scan) file(parent int, name string, e *api.TreeEntry) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return cmp.Or(err, error(unix.ENOENT))
	}
	for at := int64(0); at < stat.Size; {
		data, hole := at, stat.Size
		if stat.Blocks*512 < stat.Size {
			if data, err = unix.Seek(fd, at, unix.SEEK_DATA); err != nil {
				data = stat.Size
			} else if hole, err = unix.Seek(fd, data, unix.SEEK_HOLE); err != nil {
				hole = stat.Size
			}
		}
		if data, hole = min(data, stat.Size), min(hole, stat.Size); data > at {
			e.Extents = append(e.Extents, &api.TreeEntry_Extent{Size: data - at})
		}
		if err := s.read(fd, e, data, hole); err != nil {
			return err
		}
		at = max(hole, at+1)
	}
	return readAttributes(fd, e)
}

// read adds the chunks of a stretch of a file. One that has shrunk meanwhile ends early, and its stamp is out of date.
func (s *Scan) read(fd int, e *api.TreeEntry, from, to int64) error {
	for held := 0; from < to || held > 0; {
		n, err := unix.Pread(fd, s.buffer[held:][:min(int64(len(s.buffer)-held), to-from)], from)
		if err != nil || s.ctx.Err() != nil {
			return cmp.Or(err, s.ctx.Err())
		}
		if from += int64(n); n == 0 {
			to = from
		}
		rest := s.buffer[:held+n]
		for len(rest) >= maxFileChunk || from == to && len(rest) > 0 {
			chunk := rest[:cut(rest, fileBits)]
			var h vault.Hash
			if s.Into == nil {
				h = sha256.Sum256(chunk)
			} else if h, err = s.Into.Put(chunk); err != nil {
				return err
			}
			e.Extents, rest = append(e.Extents, &api.TreeEntry_Extent{Hash: h[:], Size: int64(len(chunk))}), rest[len(chunk):]
		}
		held = copy(s.buffer, rest)
	}
	return nil
}
