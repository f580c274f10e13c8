//go:build linux

// Package vault stores one workspace's chunks by their hashes, compressed, in
// pack files. What is in it is inert: only package trees makes files of it.
//
// A pack is its chunks, then for each a hash and a length, then their number. It
// gets its name once it is whole and on disk, so a crash costs at most the one being written.
package vault

import (
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	// MaxChunk bounds a chunk, before compression.
	MaxChunk   = 4 << 20
	packSize   = 64 << 20
	packSuffix = ".pack"
	indexEntry = sha256.Size + 4
)

// Hash names a chunk.
type Hash [sha256.Size]byte

// HashOf reads a hash as the API has it. One of another length matches no chunk.
func HashOf(raw []byte) (h Hash) {
	if len(raw) == len(h) {
		copy(h[:], raw)
	}
	return h
}

var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false), zstd.WithWindowSize(1<<20), zstd.WithEncoderConcurrency(2))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxChunk))
		return d
	})
)

// Compress is how chunks are stored and sent.
func Compress(data []byte) []byte { return encoder().EncodeAll(data, make([]byte, 0, len(data)+32)) }

// Expand undoes Compress, for up to MaxChunk bytes.
func Expand(packed []byte) ([]byte, error) { return decoder().DecodeAll(packed, nil) }

// Check expands a chunk, which has to match its hash.
func Check(h Hash, packed []byte) ([]byte, error) {
	data, err := Expand(packed)
	if err != nil || sha256.Sum256(data) != h {
		return nil, fault.New(fault.Corrupt, "a piece of a checkpoint does not match its hash").Fix("try again, or use another checkpoint")
	}
	return data, nil
}

type place struct {
	pack   *pack
	offset int64
	size   uint32
}

type pack struct {
	path string
	// file is open from its first read until Close.
	file   *os.File
	hashes []Hash
}

// Vault is a directory of packs, as it was when it was opened plus what has been put in since. It is for one goroutine, or for several that only read.
type Vault struct {
	dir string
	// room fails when the host cannot spare another pack.
	room   func() error
	places map[Hash]place
	packs  []*pack
	// Added is how many bytes have been put in.
	Added int64

	// opening is held while a pack is made ready to read.
	opening sync.Mutex
	open    *pack
	writer  *bufio.Writer
	written int64
}

// Open reads the packs' indexes. Nothing may run Sweep on the directory until Close.
func Open(dir string, room func() error) (*Vault, error) {
	v := &Vault{dir: dir, room: room, places: map[Hash]place{}}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if strings.HasSuffix(e.Name(), packSuffix) {
			if err := v.index(&pack{path: filepath.Join(dir, e.Name())}); err != nil {
				return nil, err
			}
		}
	}
	return v, nil
}

// index takes a damaged pack for an empty one, so that it costs only the checkpoints that need it.
func (v *Vault) index(p *pack) error {
	f, err := os.Open(p.path)
	if err != nil {
		return err
	}
	defer f.Close()
	end, _ := f.Seek(-4, io.SeekEnd)
	var count uint32
	if binary.Read(f, binary.LittleEndian, &count) != nil || int64(count)*indexEntry > end {
		count = 0
	}
	index := make([]byte, int(count)*indexEntry)
	if _, err := f.ReadAt(index, end-int64(len(index))); err != nil {
		return err
	}
	for offset := int64(0); len(index) > 0; index = index[indexEntry:] {
		h, size := Hash(index), binary.LittleEndian.Uint32(index[sha256.Size:])
		v.places[h], p.hashes = place{p, offset, size}, append(p.hashes, h)
		offset += int64(size)
	}
	v.packs = append(v.packs, p)
	return nil
}

// Has reports whether a chunk is there.
func (v *Vault) Has(h Hash) bool { return v.places[h].pack != nil }

// Packed returns a chunk as it is stored.
func (v *Vault) Packed(h Hash) (packed []byte, err error) {
	at := v.places[h]
	if at.pack == nil || at.size > 2*MaxChunk {
		return nil, fault.New(fault.Corrupt, "a piece of a checkpoint is missing").Fix("use another checkpoint")
	}
	if err = v.ready(at.pack); err == nil {
		packed = make([]byte, at.size)
		_, err = at.pack.file.ReadAt(packed, at.offset)
	}
	return packed, err
}

func (v *Vault) ready(p *pack) (err error) {
	v.opening.Lock()
	defer v.opening.Unlock()
	if p == v.open {
		return v.writer.Flush()
	} else if p.file == nil {
		p.file, err = os.Open(p.path)
	}
	return err
}

// Get returns a chunk, checked against its hash.
func (v *Vault) Get(h Hash) ([]byte, error) {
	packed, err := v.Packed(h)
	if err != nil {
		return nil, err
	}
	return Check(h, packed)
}

// Put stores a chunk, unless it is there.
func (v *Vault) Put(data []byte) (Hash, error) {
	h := Hash(sha256.Sum256(data))
	if v.Has(h) {
		return h, nil
	}
	return h, v.PutPacked(h, Compress(data))
}

// PutPacked stores a chunk that has been checked.
func (v *Vault) PutPacked(h Hash, packed []byte) error {
	if v.open == nil {
		if err := v.room(); err != nil {
			return err
		}
		f, err := os.Create(filepath.Join(v.dir, rand.Text()))
		if err != nil {
			return err
		}
		v.open, v.writer, v.written = &pack{path: f.Name(), file: f}, bufio.NewWriterSize(f, 1<<20), 0
		v.packs = append(v.packs, v.open)
	}
	if _, err := v.writer.Write(packed); err != nil {
		return err
	}
	v.places[h], v.open.hashes = place{v.open, v.written, uint32(len(packed))}, append(v.open.hashes, h)
	v.Added += int64(len(packed))
	if v.written += int64(len(packed)); v.written >= packSize {
		return v.Flush()
	}
	return nil
}

// Flush returns once all that was put in is on disk.
func (v *Vault) Flush() error {
	p := v.open
	if p == nil {
		return nil
	}
	v.open = nil
	for _, h := range p.hashes {
		_, _ = v.writer.Write(binary.LittleEndian.AppendUint32(h[:], v.places[h].size))
	}
	if err := errors.Join(binary.Write(v.writer, binary.LittleEndian, uint32(len(p.hashes))), v.writer.Flush(), p.file.Sync()); err != nil {
		return errors.Join(err, os.Remove(p.path))
	}
	if err := os.Rename(p.path, p.path+packSuffix); err != nil {
		return err
	}
	p.path += packSuffix
	return layout.SyncDir(v.dir)
}

// Close flushes, so that what an interrupted transfer has brought serves the next.
func (v *Vault) Close() error {
	err := v.Flush()
	for _, p := range v.packs {
		_ = p.file.Close()
	}
	return err
}

// Sweep gives back the space of the chunks that are not wanted. No other Vault may have the directory open.
func (v *Vault) Sweep(wanted map[Hash]bool) error {
	entries, _ := os.ReadDir(v.dir)
	for _, e := range entries {
		if !strings.HasSuffix(e.Name(), packSuffix) {
			_ = os.Remove(filepath.Join(v.dir, e.Name()))
		}
	}
	// Wholly dead packs go first, which needs no room.
	for _, rewrite := range []bool{false, true} {
		for _, p := range v.packs {
			var live []Hash
			var liveBytes int64
			for _, h := range p.hashes {
				if wanted[h] && v.places[h].pack == p {
					live, liveBytes = append(live, h), liveBytes+int64(v.places[h].size)
				}
			}
			if info, err := os.Stat(p.path); err == nil && (len(live) == 0 || rewrite && liveBytes+int64(len(live)*indexEntry) < info.Size()*3/4) {
				if err := v.replace(p, live); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (v *Vault) replace(p *pack, live []Hash) error {
	for _, h := range live {
		packed, err := v.Packed(h)
		if err == nil {
			err = v.PutPacked(h, packed)
		}
		if err != nil {
			return err
		}
	}
	if err := v.Flush(); err != nil {
		return err
	}
	return os.Remove(p.path)
}
