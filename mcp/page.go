package mcp

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

const (
	// A result's body stays under both of these by default: some clients cut the middle out of a larger one.
	pageBytes = 9000
	pageLines = 220
	// askedBytes bounds each end of the output when the caller asks for a number of lines.
	askedBytes = 64 << 10
)

// valid marks the bytes that are not UTF-8.
func valid(data []byte) string { return string(bytes.ToValidUTF8(data, []byte("\uFFFD"))) }

// window is how much of the start and of the end of an output to show.
type window struct{ headBytes, headLines, tailBytes, tailLines int }

func share(bytes, lines int) window {
	return window{bytes / 3, lines / 3, bytes - bytes/3, lines - lines/3}
}

// first returns the start of data: whole lines, unless the first alone is too long.
func first(data []byte, maxBytes, maxLines int) []byte {
	end := 0
	for line := range bytes.Lines(data) {
		if maxLines--; maxLines < 0 {
			break
		}
		if end+len(line) > maxBytes {
			if end == 0 {
				return client.WholeRunes(data[:maxBytes])
			}
			break
		}
		end += len(line)
	}
	return data[:end]
}

// last is first from the other end.
func last(data []byte, maxBytes, maxLines int) []byte {
	start := len(data)
	for ; start > 0 && maxLines > 0; maxLines-- {
		line := bytes.LastIndexByte(data[:start-1], '\n') + 1
		if len(data)-line <= maxBytes {
			start = line
			continue
		}
		if start == len(data) {
			for start -= maxBytes; start < len(data) && len(data)-start > maxBytes-utf8.UTFMax && !utf8.RuneStart(data[start]); {
				start++
			}
		}
		break
	}
	return data[start:]
}

func countLines(data []byte) uint64 {
	n := bytes.Count(data, []byte{'\n'})
	if len(data) > 0 && data[len(data)-1] != '\n' {
		n++
	}
	return uint64(n)
}

// clipped is what is shown of one stream.
type clipped struct {
	text  string
	lines uint64
	// resume is where the part that is left out begins, or the stream's size if none is.
	resume uint64
}

// clip needs a stream that was read from its start, with more at each end than the window shows.
func clip(s *api.Stream, w window) clipped {
	start, end := s.GetHead().GetData(), s.GetTail().GetData()
	joined := s.Complete() || s.GetTail().GetOffset() == s.GetHead().End()
	if joined {
		start = slices.Concat(start, end)
	}
	head := first(start, w.headBytes, w.headLines)
	if joined {
		end = start[len(head):]
		if w.headLines > 0 && w.tailLines > 0 && len(start) <= w.headBytes+w.tailBytes && s.GetLines() <= uint64(w.headLines+w.tailLines) {
			head, end = start, nil
		}
	}
	tail := last(end, w.tailBytes, w.tailLines)
	omitted := s.GetSize() - uint64(len(head)+len(tail))
	if omitted == 0 {
		return clipped{valid(start), s.GetLines(), s.GetSize()}
	}
	shown := new(reply).block("", valid(head))
	if len(head) > 0 && len(tail) > 0 {
		shown.line("[… %d bytes left out …]", omitted)
	}
	return clipped{string(shown.block("", valid(tail)).text), min(countLines(head)+countLines(tail), s.GetLines()), uint64(len(head))}
}

// clipText is clip for text that is all there.
func clipText(text string, maxBytes int) string {
	data := []byte(text)
	return clip(&api.Stream{Head: &api.Span{Data: data}, Size: uint64(len(data)), Lines: countLines(data)}, share(maxBytes, pageLines)).text
}

// split divides a budget between two needs: each gets half, and what the other leaves.
func split(budget int, a, b uint64) (forA, forB int) {
	forB = int(min(b, max(uint64(budget)/2, uint64(budget)-min(a, uint64(budget)))))
	return budget - forB, forB
}

// cursor is a position in both of a task's streams.
type cursor struct{ stdout, stderr uint64 }

func (c cursor) String() string { return fmt.Sprintf("%d:%d", c.stdout, c.stderr) }

func parseCursor(given text) (c cursor, err error) {
	s := strings.TrimSpace(string(given))
	if !strings.Contains(s, ":") {
		s += ":0"
	}
	if _, err := fmt.Sscanf(s, "%d:%d", &c.stdout, &c.stderr); err != nil {
		return c, fault.New(fault.Invalid, "%.32q is not a cursor", given).Fix("pass the cursor of an earlier result, or 0 for the start")
	}
	return c, nil
}

// overview adds the two ends of a task's output, and returns what says how to read the rest, if anything.
func (r *reply) overview(out *api.TaskOutput, asked window, budget int) (truncated string) {
	stdout, stderr := out.GetStdout(), out.GetStderr()
	outWindow, errWindow := asked, asked
	if asked == (window{}) {
		outBytes, errBytes := split(budget, stdout.GetSize(), stderr.GetSize())
		outLines, errLines := split(pageLines, stdout.GetLines(), stderr.GetLines())
		outWindow, errWindow = share(outBytes, outLines), share(errBytes+utf8.UTFMax, errLines+3)
	}
	o, e := clip(stdout, outWindow), clip(stderr, errWindow)
	r.block("", o.text).block("stderr: ", e.text)
	if o.resume == stdout.GetSize() && e.resume == stderr.GetSize() {
		return ""
	}
	return fmt.Sprintf("truncated: showing %d of %d lines\nnext: for the rest, call shell_task_output with task_id %s and cursor %s",
		o.lines+e.lines, stdout.GetLines()+stderr.GetLines(), out.GetTask().GetId(), cursor{o.resume, e.resume})
}

// onward adds the next page of a task's output after a cursor, and returns the cursor after that.
func (r *reply) onward(out *api.TaskOutput, from cursor) (next cursor, more bool) {
	stdout, stderr := out.GetStdout(), out.GetStderr()
	outBytes, errBytes := split(pageBytes, stdout.GetSize()-stdout.GetHead().GetOffset(), stderr.GetSize()-stderr.GetHead().GetOffset())
	page := func(label string, s *api.Stream, from uint64, budget, lines int) uint64 {
		head := s.GetHead()
		data := first(head.GetData(), budget, lines)
		if whole := client.WholeRunes(data); out.GetTask().GetExit() == nil && head.GetOffset()+uint64(len(data)) == s.GetSize() {
			// The rest of the character is yet to be written.
			data = whole
		}
		if head.GetOffset() > from {
			r.line("%s[… %d bytes were dropped from the log …]", label, head.GetOffset()-from)
		}
		r.block(label, valid(data))
		end := head.GetOffset() + uint64(len(data))
		more = more || s.GetSize()-end >= utf8.UTFMax || end < s.GetSize() && out.GetTask().GetExit() != nil
		return end
	}
	outLines, errLines := split(pageLines, countLines(stdout.GetHead().GetData()), countLines(stderr.GetHead().GetData()))
	next.stdout = page("", stdout, from.stdout, outBytes, outLines)
	next.stderr = page("stderr: ", stderr, from.stderr, errBytes, errLines)
	return next, more
}
