package replica

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

const (
	// Each record has blocks of its own, so a torn write spoils no other.
	blockSize   = 4 << 10
	journalSize = 256 * blockSize
)

var saltKey = []byte("JournalSalt")

// journal is Raft's log. The newest entries are in a file that is overwritten in place, which takes
// one sync where bbolt takes two, and about four times the processor time. They move to bbolt when it is full.
//
// The file is a row of records, one for each write: a recordHeader, then an entryHeader, the data and the extensions of
// each entry, then padding. The row ends at the first record that is torn or lacks the salt, which changes whenever the entries have moved.
//
// Raft stores an entry before it sends it. So that the two overlap, a leader that needs a follower to commit returns from
// storing commands while they are being written. Its transport holds back the followers' answers until settle returns.
type journal struct {
	bolt *raftboltdb.BoltStore
	file interface {
		io.WriterAt
		io.Closer
	}
	// overlaps reports whether this host is such a leader.
	overlaps func() bool
	// stumbled is called when a write has failed that Raft takes for done.
	stumbled func()

	// writing is held across each change, and guards salt and used.
	writing sync.Mutex
	salt    [16]byte
	used    int
	// unwritten is the first index of a write that is under way or has failed, or zero.
	unwritten atomic.Uint64

	mu sync.RWMutex
	// tail is what the file has. Its indexes are consecutive.
	tail []*raft.Log
}

type recordHeader struct {
	Salt      [16]byte
	Size, Sum uint32
}

type entryHeader struct {
	Index, Term      uint64
	AppendedAt       int64
	Type             raft.LogType
	Data, Extensions uint32
}

// openJournal moves what the file has to bbolt, and makes the file if there is none.
func openJournal(path string, bolt *raftboltdb.BoltStore) (*journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syncData, 0o600)
	if err != nil {
		return nil, err
	}
	j := &journal{bolt: bolt, file: file, overlaps: func() bool { return false }}
	if err := j.recover(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return j, nil
}

func (j *journal) recover(file *os.File) error {
	content, err := io.ReadAll(file)
	if err != nil {
		return err
	}
	if salt, err := j.bolt.Get(saltKey); err == nil {
		j.tail = decodeRecords(content, salt)
	} else if !errors.Is(err, raftboltdb.ErrKeyNotFound) {
		return err
	}
	if len(content) < journalSize {
		dir, err := os.Open(filepath.Dir(file.Name()))
		if err != nil {
			return err
		}
		_, err = file.Write(make([]byte, journalSize-len(content)))
		if err := errors.Join(err, dir.Sync(), dir.Close()); err != nil {
			return err
		}
	}
	return j.drain()
}

func encodeRecord(salt [16]byte, entries []*raft.Log) []byte {
	var body []byte
	for _, e := range entries {
		body, _ = binary.Append(body, binary.BigEndian, entryHeader{e.Index, e.Term, e.AppendedAt.UnixMicro(), e.Type, uint32(len(e.Data)), uint32(len(e.Extensions))})
		body = append(append(body, e.Data...), e.Extensions...)
	}
	record, _ := binary.Append(nil, binary.BigEndian, recordHeader{salt, uint32(len(body)), crc32.ChecksumIEEE(body)})
	record = append(record, body...)
	return append(record, make([]byte, padding(len(record)))...)
}

func padding(length int) int { return -length & (blockSize - 1) }

func decodeRecords(content, salt []byte) (entries []*raft.Log) {
	for file, r := bytes.NewBuffer(content), (recordHeader{}); binary.Read(file, binary.BigEndian, &r) == nil && bytes.Equal(r.Salt[:], salt); {
		body := bytes.NewBuffer(file.Next(int(r.Size)))
		if crc32.ChecksumIEEE(body.Bytes()) != r.Sum {
			break
		}
		file.Next(padding(len(content) - file.Len()))
		for e := (entryHeader{}); binary.Read(body, binary.BigEndian, &e) == nil; {
			entries = append(entries, &raft.Log{
				Index: e.Index, Term: e.Term, AppendedAt: time.UnixMicro(e.AppendedAt), Type: e.Type, Data: body.Next(int(e.Data)), Extensions: body.Next(int(e.Extensions)),
			})
		}
	}
	return entries
}

// drain moves the entries to bbolt. If it is cut short, doing it again does no harm. The caller holds writing.
func (j *journal) drain() error {
	var salt [16]byte
	_, _ = rand.Read(salt[:])
	if err := j.bolt.StoreLogs(j.tail); err != nil {
		return err
	}
	// After a failure either salt may be the stored one, so the file counts as full.
	j.used = journalSize
	if err := j.bolt.Set(saltKey, salt[:]); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.salt, j.used, j.tail = salt, 0, nil
	j.unwritten.Store(0)
	return nil
}

func (j *journal) StoreLog(entry *raft.Log) error { return j.StoreLogs([]*raft.Log{entry}) }

func (j *journal) StoreLogs(entries []*raft.Log) error {
	j.writing.Lock()
	record, at := encodeRecord(j.salt, entries), j.used
	if j.unwritten.Load() != 0 || at+len(record) > journalSize || len(j.tail) > 0 && entries[0].Index != j.tail[len(j.tail)-1].Index+1 {
		defer j.writing.Unlock()
		return j.bypass(entries)
	}
	// A change of voters may leave the leader as the only one.
	if j.overlaps() && !slices.ContainsFunc(entries, func(e *raft.Log) bool { return e.Type != raft.LogCommand }) {
		j.unwritten.Store(entries[0].Index)
		j.add(record, entries)
		go func() {
			defer j.writing.Unlock()
			if j.write(record, at) {
				j.unwritten.Store(0)
			} else {
				go j.stumbled()
			}
		}()
		return nil
	}
	defer j.writing.Unlock()
	if !j.write(record, at) {
		return j.bypass(entries)
	}
	j.add(record, entries)
	return nil
}

func (j *journal) write(record []byte, at int) bool {
	_, err := j.file.WriteAt(record, int64(at))
	if err != nil {
		slog.Error("cannot write to the Raft log's journal", "error", err)
	}
	return err == nil
}

// bypass stores entries straight in bbolt.
func (j *journal) bypass(entries []*raft.Log) error {
	if err := j.drain(); err != nil {
		return err
	}
	return j.bolt.StoreLogs(entries)
}

func (j *journal) add(record []byte, entries []*raft.Log) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.used, j.tail = j.used+len(record), append(j.tail, entries...)
}

// settle returns nil once the entries up to an index would survive a power cut.
func (j *journal) settle(index uint64) error {
	if first := j.unwritten.Load(); first == 0 || first > index {
		return nil
	}
	j.writing.Lock()
	defer j.writing.Unlock()
	if j.unwritten.Load() != 0 {
		return j.drain()
	}
	return nil
}

func (j *journal) DeleteRange(from, to uint64) error {
	j.writing.Lock()
	defer j.writing.Unlock()
	if err := j.drain(); err != nil {
		return err
	}
	return j.bolt.DeleteRange(from, to)
}

// recent is to be called before bbolt is read, since entries move from the one to the other.
func (j *journal) recent() []*raft.Log {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.tail
}

func (j *journal) GetLog(index uint64, entry *raft.Log) error {
	// A former leader tells the new one that it has what it finds here.
	if j.unwritten.Load() != 0 && !j.overlaps() {
		if err := j.settle(index); err != nil {
			return err
		}
	}
	if tail := j.recent(); len(tail) > 0 && index-tail[0].Index < uint64(len(tail)) {
		*entry = *tail[index-tail[0].Index]
		return nil
	}
	return j.bolt.GetLog(index, entry)
}

func (j *journal) FirstIndex() (uint64, error) {
	tail := j.recent()
	first, err := j.bolt.FirstIndex()
	if first == 0 && len(tail) > 0 {
		first = tail[0].Index
	}
	return first, err
}

func (j *journal) LastIndex() (uint64, error) {
	if tail := j.recent(); len(tail) > 0 {
		return tail[len(tail)-1].Index, nil
	}
	return j.bolt.LastIndex()
}

// IsMonotonic tells Raft to discard the whole log when it installs a snapshot. So the log has no
// gap, and keeps nothing from before a recovery, which belongs to another history.
func (*journal) IsMonotonic() bool { return true }
