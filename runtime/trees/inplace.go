//go:build linux

package trees

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/vault"
)

// Chunks is where the content of a manifest's files can be had. Several goroutines may call Get at once.
type Chunks interface {
	Get(vault.Hash) ([]byte, error)
}

// InPlace reads chunks from the unchanging tree that a manifest was made of.
type InPlace struct {
	root   *os.Root
	places map[vault.Hash]chunkPlace

	mu sync.Mutex
	// file is that of the entry last read, and dir is the directory that it is in.
	file, dir *os.File
	entry     *api.TreeEntry
	dirPath   []byte
}

type chunkPlace struct {
	entry        *api.TreeEntry
	offset, size int64
}

// OpenInPlace returns the chunks of a directory. The caller must Close it.
func OpenInPlace(dir string, m Manifest) (*InPlace, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	p := &InPlace{root: root, places: map[vault.Hash]chunkPlace{}}
	m.Chunks(func(h vault.Hash, e *api.TreeEntry, offset, size int64) { p.places[h] = chunkPlace{e, offset, size} })
	return p, nil
}

// Get implements Chunks.
func (p *InPlace) Get(h vault.Hash) ([]byte, error) {
	at, ok := p.places[h]
	if !ok {
		return nil, io.ErrUnexpectedEOF
	}
	data := make([]byte, at.size)
	p.mu.Lock()
	defer p.mu.Unlock()
	if at.entry != p.entry {
		if err := p.open(at.entry); err != nil {
			return nil, err
		}
	}
	_, err := p.file.ReadAt(data, at.offset)
	return data, err
}

func (p *InPlace) open(e *api.TreeEntry) (err error) {
	_, p.entry = p.file.Close(), nil
	parent, name := split(e.GetPath())
	if p.dir == nil || !bytes.Equal(parent, p.dirPath) {
		_, p.dirPath = p.dir.Close(), parent
		if p.dir, err = p.root.Open("./" + string(parent)); err != nil {
			return err
		}
	}
	fd, err := unix.Openat(int(p.dir.Fd()), string(name), unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "read", Path: "/" + string(e.GetPath()), Err: err}
	}
	p.file, p.entry = os.NewFile(uintptr(fd), string(name)), e
	return nil
}

// Close releases the tree.
func (p *InPlace) Close() error {
	_, _ = p.file.Close(), p.dir.Close()
	return p.root.Close()
}
