package replica

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/stretchr/testify/require"
)

// testJournal is a journal beside a list of what it should hold.
type testJournal struct {
	*journal
	t    *testing.T
	path string
	want []*raft.Log
	next uint64
}

func newTestJournal(t *testing.T) *testJournal {
	dir := t.TempDir()
	bolt, err := raftboltdb.New(raftboltdb.Options{Path: filepath.Join(dir, "log.db"), NoSync: true})
	require.NoError(t, err)
	j := &testJournal{t: t, path: filepath.Join(dir, "journal"), next: 1}
	j.journal, err = openJournal(j.path, bolt)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = j.file.Close(), bolt.Close() })
	return j
}

func (j *testJournal) crash() {
	require.NoError(j.t, j.file.Close())
	var err error
	j.journal, err = openJournal(j.path, j.bolt)
	require.NoError(j.t, err)
}

func (j *testJournal) add(term uint64, sizes ...int) {
	var batch []*raft.Log
	for _, size := range sizes {
		batch = append(batch, &raft.Log{
			Index: j.next, Term: term, Type: raft.LogType(size % 3), AppendedAt: time.Unix(int64(size), 0),
			Data: bytes.Repeat([]byte{byte(term)}, size), Extensions: make([]byte, size%2),
		})
		j.next++
	}
	require.NoError(j.t, j.StoreLogs(batch))
	j.want = append(j.want, batch...)
}

func (j *testJournal) remove(from, to uint64) {
	require.NoError(j.t, j.DeleteRange(from, to))
	j.want = slices.DeleteFunc(j.want, func(e *raft.Log) bool { return from <= e.Index && e.Index <= to })
}

func (j *testJournal) check() {
	var ends [2]uint64
	if len(j.want) > 0 {
		ends = [2]uint64{j.want[0].Index, j.want[len(j.want)-1].Index}
	}
	first, _ := j.FirstIndex()
	last, _ := j.LastIndex()
	require.Equal(j.t, ends, [2]uint64{first, last})
	for _, absent := range []uint64{first - 1, last + 1} {
		require.ErrorIs(j.t, j.GetLog(absent, &raft.Log{}), raft.ErrLogNotFound)
	}
	for _, want := range j.want {
		var got raft.Log
		require.NoError(j.t, j.GetLog(want.Index, &got))
		require.True(j.t, got.Index == want.Index && got.Term == want.Term && got.Type == want.Type && got.AppendedAt.Equal(want.AppendedAt) &&
			bytes.Equal(got.Data, want.Data) && bytes.Equal(got.Extensions, want.Extensions), "entry %d", want.Index)
	}
}

func TestTheJournalKeepsWhatItAcknowledgesAndNothingElse(t *testing.T) {
	j, random := newTestJournal(t), rand.New(rand.NewPCG(1, 1))
	for term := range uint64(600) {
		back := j.next - min(j.next-1, random.Uint64N(20))
		switch random.IntN(40) {
		case 0:
			j.crash()
		case 1:
			j.remove(0, back)
		case 2:
			j.remove(back, j.next)
			j.next = back
		case 3:
			j.add(term, journalSize+1)
		case 4:
			for range journalSize / blockSize / (1 + random.IntN(30)) {
				j.add(term, 1)
			}
		case 5:
			j.next += 5
			fallthrough
		default:
			j.add(term, slices.Repeat([]int{random.IntN(3000)}, 1+random.IntN(3))...)
		}
		j.check()
	}
}

func TestEntriesThatWereReplacedDoNotComeBack(t *testing.T) {
	j := newTestJournal(t)
	j.add(1, 10)
	j.add(1, 10)
	j.remove(1, 2)
	j.next = 1
	// It ends just where the record of the old second entry begins.
	j.add(2, 10)
	j.crash()
	j.check()
}

func TestATornWriteLosesOnlyItself(t *testing.T) {
	j := newTestJournal(t)
	for torn := range binary.Size(recordHeader{}) + 2*binary.Size(entryHeader{}) + 10 {
		j.add(1, 20)
		at := j.used + torn
		j.add(1, 0, 10)
		content, err := os.ReadFile(j.path)
		require.NoError(t, err)
		content[at] ^= 0x40
		require.NoError(t, os.WriteFile(j.path, content, 0o600))
		j.want, j.next = j.want[:len(j.want)-2], j.next-2
		j.crash()
		j.check()
	}
}
