//go:build linux

package files

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"regexp/syntax"
	"runtime"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"
	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	// shownBytes is how much of a matching line is returned, around the match.
	shownBytes = 400
	// maxGrepLine is where a line with no end is cut in two.
	maxGrepLine = 16 << 20
	// grepBatch is how many files a worker takes at a time.
	grepBatch = 64
)

// Grep implements api.FilesServer.
func (s *Service) Grep(ctx context.Context, r *api.GrepRequest) (*api.GrepReply, error) {
	_, root, err := s.locate(r.GetPath())
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(root)
	if err != nil {
		return nil, err
	}
	m, err := newMatcher(r.GetPattern(), r.GetIgnoreCase())
	if err := errors.Join(err, checkGlob(r.GetGlob())); err != nil {
		return nil, err
	}
	searching, stop := context.WithCancel(ctx)
	defer stop()
	root = filepath.Clean(root)
	names := candidates(walker{searching, root, r.GetIncludeIgnored(), func(string) bool { return true }}, r.GetGlob())
	if !info.IsDir() {
		root, names = filepath.Dir(root), func(yield func(string) bool) { yield(info.Name()) }
	}
	reply, skip := &api.GrepReply{Directory: printable(root)}, int(r.GetSkip())
	for batch := range m.searchAll(searching, root, names, skip+pageSize(r.GetLimit())+1) {
		for _, match := range <-batch {
			if skip > 0 {
				skip--
			} else if reply.More = len(reply.Matches) == pageSize(r.GetLimit()); reply.More {
				return reply, nil
			} else {
				reply.Matches = append(reply.Matches, match)
			}
		}
	}
	return reply, ctx.Err()
}

// candidates yields the regular files that match a glob. One with no slash is matched against names alone.
func candidates(w walker, glob string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for rel, entry := range w.entries() {
			subject := rel
			if !strings.Contains(glob, "/") {
				subject = path.Base(rel)
			}
			if entry.Type().IsRegular() && (glob == "" || doublestar.MatchUnvalidated(glob, subject)) && !yield(rel) {
				return
			}
		}
	}
}

type matches = []*api.GrepReply_Match

// searchAll searches batches of files at once, and delivers their results in order.
func (m *matcher) searchAll(ctx context.Context, root string, names iter.Seq[string], limit int) <-chan chan matches {
	batches := make(chan chan matches, 2*runtime.GOMAXPROCS(0))
	go func() {
		defer close(batches)
		var batch []string
		dispatch := func() {
			result, files := make(chan matches, 1), batch
			batch = nil
			select {
			case batches <- result:
				go func() { result <- m.search(ctx, root, files, limit) }()
			case <-ctx.Done():
			}
		}
		for name := range names {
			if batch = append(batch, name); len(batch) == grepBatch {
				dispatch()
			}
		}
		dispatch()
	}()
	return batches
}

// matcher is a pattern, and a piece of text that every match contains.
// Looking for that is many times faster than running the pattern.
type matcher struct {
	pattern *regexp.Regexp
	literal []byte
	fold    bool
}

func newMatcher(pattern string, ignoreCase bool) (*matcher, error) {
	if ignoreCase {
		pattern = "(?i)" + pattern
	}
	compiled, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fault.New(fault.Invalid, "%.300v", err).Fix(`write it in RE2 syntax, with \ before a literal ( [ { . * + ? or |`)
	}
	m := &matcher{pattern: compiled}
	if tree, err := syntax.Parse(pattern, syntax.Perl); err == nil {
		m.findLiteral(tree)
	}
	return m, nil
}

func (m *matcher) findLiteral(tree *syntax.Regexp) {
	switch tree.Op { //nolint:exhaustive // No other operator requires its operand.
	case syntax.OpConcat, syntax.OpCapture, syntax.OpPlus:
		for _, sub := range tree.Sub {
			m.findLiteral(sub)
		}
	case syntax.OpLiteral:
		fold := tree.Flags&syntax.FoldCase != 0
		// U+FFFD matches any bad byte, and K and S fold to letters outside ASCII.
		for piece := range strings.FieldsFuncSeq(string(tree.Rune), func(r rune) bool {
			return r == utf8.RuneError || fold && (r >= utf8.RuneSelf || strings.ContainsRune("KkSs", r))
		}) {
			if len(piece) > len(m.literal) {
				if m.literal, m.fold = []byte(piece), fold; fold {
					m.literal = bytes.ToLower(m.literal)
				}
			}
		}
	}
}

// searcher is one worker's buffers and results.
type searcher struct {
	*matcher
	buffer, lowered []byte
	found           matches
	limit           int
}

func (m *matcher) search(ctx context.Context, root string, files []string, limit int) matches {
	s := &searcher{matcher: m, buffer: make([]byte, 64<<10), limit: limit}
	for _, name := range files {
		// Raw descriptors: an os.File costs several more system calls, for each of very many small files.
		if fd, err := unix.Open(filepath.Join(root, name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0); err == nil {
			s.file(ctx, fd, name)
			_ = unix.Close(fd)
		}
	}
	return s.found
}

func (s *searcher) file(ctx context.Context, fd int, name string) {
	held, line := 0, uint64(1)
	for first := true; ctx.Err() == nil && len(s.found) < s.limit; first = false {
		n, err := unix.Read(fd, s.buffer[held:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			s.lines(name, s.buffer[:held], line)
			return
		}
		if held += n; first && isBinary(s.buffer[:held]) {
			return
		}
		end := bytes.LastIndexByte(s.buffer[:held], '\n') + 1
		if end == 0 && held >= maxGrepLine {
			end = held
		}
		line = s.lines(name, s.buffer[:end], line)
		if held = copy(s.buffer, s.buffer[end:held]); held == len(s.buffer) {
			s.buffer = append(s.buffer, make([]byte, held)...)
		}
	}
}

// lines searches whole lines, given the number of the first, and returns that of the next.
func (s *searcher) lines(name string, text []byte, line uint64) uint64 {
	haystack := text
	if s.fold {
		s.lowered = append(s.lowered[:0], text...)
		for i, b := range s.lowered {
			if b-'A' < 26 {
				s.lowered[i] = b | 0x20
			}
		}
		haystack = s.lowered
	}
	at := 0
	for at < len(text) && len(s.found) < s.limit {
		hit := bytes.Index(haystack[at:], s.literal)
		if hit < 0 {
			break
		}
		start := at + bytes.LastIndexByte(text[at:at+hit], '\n') + 1
		line += uint64(bytes.Count(text[at:start], []byte{'\n'}))
		candidate, _, ended := bytes.Cut(text[start:], []byte{'\n'})
		at = min(len(text), start+len(candidate)+1)
		if candidate = bytes.TrimSuffix(candidate, []byte{'\r'}); line == 1 {
			candidate = bytes.TrimPrefix(candidate, []byte("\uFEFF"))
		}
		if span := s.pattern.FindIndex(candidate); span != nil {
			s.found = append(s.found, &api.GrepReply_Match{Path: []byte(name), Line: line, Text: excerpt(candidate, span[0])})
		}
		if ended {
			line++
		}
	}
	return line + uint64(bytes.Count(text[at:], []byte{'\n'}))
}

func excerpt(line []byte, at int) []byte {
	if len(line) <= shownBytes {
		return bytes.Clone(line)
	}
	from := max(0, at-shownBytes/4)
	to := min(len(line), from+shownBytes)
	text := bytes.ToValidUTF8(line[from:to], nil)
	if from > 0 {
		text = append([]byte("…"), text...)
	}
	if to < len(line) {
		text = append(text, "…"...)
	}
	return text
}
