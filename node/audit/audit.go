// Package audit is a host's record of who did what, where and when. It holds
// no file contents, terminal input or command arguments.
package audit

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/node/caller"
)

const (
	// The log is at most this many files of this size, oldest out first.
	files   = 8
	fileMiB = 8
	// MaxRecords bounds one answer.
	MaxRecords = 10000
	// typingTime is how long input to one terminal counts as one record.
	typingTime  = time.Minute
	inputAction = "tasks.input"
)

// Log is one host's records, a JSON object a line.
type Log struct {
	api.UnimplementedAuditingServer
	dir   string
	state *state.State

	mu     sync.Mutex
	file   *lumberjack.Logger
	typing map[string]time.Time
}

// Open returns the log in a directory.
func Open(dir string, s *state.State) *Log {
	file := &lumberjack.Logger{Filename: filepath.Join(dir, "audit.jsonl"), MaxSize: fileMiB, MaxBackups: files - 1}
	return &Log{dir: dir, state: s, file: file, typing: map[string]time.Time{}}
}

// Close closes the file.
func (l *Log) Close() error { return l.file.Close() }

// Record appends one. A failure is logged, and stops no call.
func (l *Log) Record(r *api.AuditRecord) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.GetAction() == inputAction && r.GetFailure() == "" {
		key := r.GetMember() + " " + r.GetEnvId() + " " + r.GetSubject()
		if time.Since(l.typing[key]) < typingTime {
			return
		}
		if len(l.typing) > MaxRecords {
			clear(l.typing)
		}
		l.typing[key] = time.Now()
	}
	line, err := protojson.Marshal(r)
	if err == nil {
		_, err = l.file.Write(append(line, '\n'))
	}
	if err != nil {
		slog.Warn("cannot write to the audit log", "error", err)
	}
}

// Records implements api.AuditingServer. An admin sees every record. Other
// members see their own, and those of the workspaces that they may use.
func (l *Log) Records(ctx context.Context, q *api.AuditRequest) (*api.AuditList, error) {
	member, roster := caller.From(ctx).Member(), l.state.Roster()
	wanted := func(r *api.AuditRecord) bool {
		env := &api.Env{Id: r.GetEnvId(), Name: r.GetEnvName(), Owner: r.GetEnvOwner()}
		// The owner in the record is only a name, which may be another's by now.
		now := l.state.Env(r.GetEnvId())
		return (roster.IsAdmin(member) || r.GetMember() == member || now != nil && roster.MayUse(member, now)) &&
			(q.GetMember() == "" || r.GetMember() == q.GetMember()) && (q.GetEnv() == "" || state.Refers(q.GetEnv(), env)) &&
			!r.GetTime().AsTime().Before(q.GetSince().AsTime())
	}
	// Older files have a date after "audit-", and so sort before "audit.".
	paths, err := filepath.Glob(filepath.Join(l.dir, "audit*.jsonl"))
	list := &api.AuditList{}
	for _, path := range slices.Backward(paths) {
		data, _ := os.ReadFile(path)
		for _, line := range slices.Backward(bytes.Split(data, []byte{'\n'})) {
			if len(list.Items) == int(min(q.GetLimit(), MaxRecords)) || ctx.Err() != nil {
				return list, ctx.Err()
			}
			// A line that a power cut has torn is passed over.
			if r := new(api.AuditRecord); bytes.Contains(line, []byte(q.GetMember())) && protojson.Unmarshal(line, r) == nil && wanted(r) {
				list.Items = append(list.Items, r)
			}
		}
	}
	return list, err
}
