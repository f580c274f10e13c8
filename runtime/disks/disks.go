//go:build linux

// Package disks keeps the writable part of each workspace's root: one
// directory, with the overlay's upper and work directories in it. On btrfs the
// directory is a subvolume with a quota.
package disks

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/dustin/go-humanize"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
)

// The kinds of storage.
const (
	Auto  = "auto"
	Btrfs = "btrfs"
	Dir   = "dir"
)

// backend is what differs between the kinds. Paths are disks' directories.
type backend interface {
	create(path string) error
	remove(path string) error
	setQuota(path string, bytes int64) error
	usage(path string) (int64, error)
	// close stops background work and, with release, leaves no mount or loop device.
	close(release bool) error
}

// Store is one host's disks.
type Store struct {
	Kind    string
	root    string
	backend backend
	// discarding is shared by the removals that Discard has under way.
	discarding sync.RWMutex
}

// Open opens the disks under dir. The kind is settled at the first use.
func Open(dir, kind string) (*Store, error) {
	s := &Store{root: filepath.Join(dir, "disks")}
	if err := os.MkdirAll(s.root, 0o700); err != nil {
		return nil, err
	}
	marker := filepath.Join(dir, "storage")
	settled, err := os.ReadFile(marker)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	switch s.Kind = strings.TrimSpace(string(settled)); {
	case s.Kind != "" && kind != Auto && kind != s.Kind:
		return nil, fault.New(fault.Setup, "this node keeps its workspaces on %s storage, which cannot be changed", s.Kind).
			Fix("start it with --storage %s", s.Kind)
	case s.Kind != "":
	case kind == Auto && checkBtrfs(s.root) == nil, kind == Btrfs:
		s.Kind = Btrfs
	default:
		s.Kind = Dir
	}
	if s.Kind == Btrfs {
		s.backend, err = openBtrfs(s.root, filepath.Join(dir, "pool.img"))
	} else {
		s.backend, err = plain{}, checkPlain(s.root)
	}
	if err == nil && len(settled) == 0 {
		err = renameio.WriteFile(marker, []byte(s.Kind+"\n"), 0o600)
	}
	return s, err
}

// Close ends background work. With release, nothing stays mounted.
func (s *Store) Close(release bool) error {
	s.AwaitDiscarded()
	return s.backend.close(release)
}

func (s *Store) path(id string) string { return filepath.Join(s.root, id) }

// Upper is the directory that holds a disk's files.
func (s *Store) Upper(id string) string { return filepath.Join(s.path(id), "upper") }

// Work is the overlay's scratch directory.
func (s *Store) Work(id string) string { return filepath.Join(s.path(id), "work") }

// Create makes an empty disk, durably.
func (s *Store) Create(id string) error {
	if err := s.backend.create(s.path(id)); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(s.unused(id), nil, 0o600),
		os.Mkdir(s.Work(id), 0o700), os.Mkdir(s.Upper(id), 0o755),
		// These become the owner and mode of the workspace's root directory.
		os.Chown(s.Upper(id), layout.FirstID, layout.FirstID), os.Chmod(s.Upper(id), 0o755),
		layout.SyncDir(s.Upper(id)), layout.SyncDir(s.path(id)))
}

func (s *Store) unused(id string) string { return filepath.Join(s.path(id), "unused") }

// Claim marks a disk as one that may hold someone's files.
func (s *Store) Claim(id string) error {
	if err := os.Remove(s.unused(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Claimed reports whether a disk exists and may hold someone's files.
func (s *Store) Claimed(id string) bool {
	_, upper := os.Lstat(s.Upper(id))
	_, unused := os.Lstat(s.unused(id))
	return upper == nil && unused != nil
}

// Remove destroys a disk, if it exists.
func (s *Store) Remove(id string) error {
	if _, err := os.Lstat(s.path(id)); id == "" || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return s.backend.remove(s.path(id))
}

// NoQuota lifts the bound.
const NoQuota = -1

// SetQuota bounds what a disk may hold.
func (s *Store) SetQuota(id string, bytes int64) error { return s.backend.setQuota(s.path(id), bytes) }

// Usage is how many bytes a disk holds.
func (s *Store) Usage(id string) (int64, error) { return s.backend.usage(s.path(id)) }

// List returns every disk's id.
func (s *Store) List() ([]string, error) {
	entries, err := os.ReadDir(s.root)
	ids := make([]string, len(entries))
	for i, e := range entries {
		ids[i] = e.Name()
	}
	return ids, err
}

func statfs(path string) (s unix.Statfs_t) {
	_ = unix.Statfs(path, &s)
	return s
}

func run(program string, args ...string) (string, error) {
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		return "", fault.New(fault.IO, "%s %s: %v: %s", program, strings.Join(args, " "), err, strings.TrimSpace(string(out)))
	}
	return string(out), nil
}

// Checks examines the storage under dir, or what it would be.
func Checks(dir string) []fault.Finding {
	settled, _ := os.ReadFile(filepath.Join(dir, "storage"))
	for statfs(dir).Blocks == 0 && dir != "/" {
		dir = filepath.Dir(dir)
	}
	storage := fault.Found("storage", "btrfs can be used", checkBtrfs(dir))
	switch kind := strings.TrimSpace(string(settled)); {
	case kind == Dir:
		storage = fault.Found("storage", "", fault.New(fault.Setup, "plain directories, so checkpoints are copies and quotas are checked only now and then").
			Fix("for btrfs, drain this host and join it again with btrfs-progs installed")).Warning()
	case kind == "":
		storage = storage.Warning()
	case storage.Status == fault.OK:
		storage.Detail = Btrfs
	}
	room := humanize.IBytes(uint64(free(dir))) + " free on " + dir
	space := fault.Found("space", room, nil)
	if free(dir) < hostReserve+headroom {
		space = fault.Found("space", "", fault.New(fault.DiskFull, "only %s", room).Fix("free some, as with `meshctl env delete --purge` or `meshctl image remove`"))
	}
	if free(dir) > hostReserve+minPool {
		space = space.Warning()
	}
	return []fault.Finding{storage, space}
}
