//go:build linux

package agents

import (
	"bufio"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	recordSuffix, eventsSuffix = ".run", ".events"
	// maxEvent is how much of an event's text is kept, and maxEvents how much of all a run's.
	maxEvent  = 16 << 10
	maxEvents = 16 << 20
	maxText   = 256 << 10
	maxPage   = 1 << 20
)

// journal is a run's two files: its record, replaced at each change of state, and its events, each behind its length.
type journal string

func journalOf(id string) journal { return journal(filepath.Join(layout.Runs, id)) }

func storedRuns() (runs []*api.Run) {
	paths, _ := filepath.Glob(filepath.Join(layout.Runs, "*"+recordSuffix))
	for _, path := range paths {
		r := &api.Run{}
		if data, err := os.ReadFile(path); err == nil && proto.Unmarshal(data, r) == nil && r.GetId()+recordSuffix == filepath.Base(path) && r.GetRequest() != nil {
			runs = append(runs, r)
		}
	}
	return runs
}

// save returns once the record and the events so far are on disk.
func (j journal) save(r *api.Run) error {
	data, err := proto.Marshal(r)
	if err := errors.Join(err, os.MkdirAll(layout.Runs, 0o700), renameio.WriteFile(string(j)+recordSuffix, data, 0o600, renameio.WithTempDir(layout.Runs))); err != nil {
		return err
	}
	for _, path := range []string{string(j) + eventsSuffix, layout.Runs} {
		if f, missing := os.Open(path); missing == nil {
			err = errors.Join(err, f.Sync(), f.Close())
		}
	}
	return err
}

func (j journal) remove() {
	_, _ = os.Remove(string(j)+recordSuffix), os.Remove(string(j)+eventsSuffix)
}

// trim keeps both ends of a text, which is where a command says what it does and how that went.
func trim(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit/2] + "\n[… trimmed …]\n" + text[len(text)-limit/2:]
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

// append returns the journal's new size. An event that does not fit on the disk is lost, and the run goes on.
func (j journal) append(size uint64, e *api.RunEvent) uint64 {
	f, err := os.OpenFile(string(j)+eventsSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return size
	}
	defer f.Close()
	e.Time, e.Text = timestamppb.Now(), trim(e.GetText(), maxEvent)
	n, err := protodelim.MarshalTo(io.NewOffsetWriter(f, int64(size)), e)
	if err != nil {
		return size
	}
	return size + uint64(n)
}

// read returns the whole events from one offset to another, up to about limit bytes, and the offset after them.
func (j journal) read(from, to uint64, limit int) (events []*api.RunEvent, next uint64) {
	f, err := os.Open(string(j) + eventsSuffix)
	if err != nil {
		return nil, from
	}
	defer f.Close()
	r := bufio.NewReader(io.NewSectionReader(f, int64(from), int64(to-min(from, to))))
	for next = from; limit > 0; {
		e := &api.RunEvent{}
		if protodelim.UnmarshalFrom(r, e) != nil {
			break
		}
		framing := 16
		if e.GetKind() == api.RunEvent_KIND_TEXT {
			framing = 1
		}
		events, next, limit = append(events, e), next+uint64(protowire.SizeBytes(proto.Size(e))), limit-len(e.GetText())-framing
	}
	return events, next
}

// size is where the last whole event ends. A power cut may have left half of another.
func (j journal) size() uint64 {
	for at := uint64(0); ; {
		_, next := j.read(at, math.MaxInt64, maxPage)
		if next == at {
			return at
		}
		at = next
	}
}
