// Package output captures what processes write, in logs of bounded size.
package output

import (
	"bytes"

	"github.com/meshd-project/meshd/mesh/api"
)

// Log keeps the beginning and the end of a stream, and counts what is between.
// It is not safe for concurrent use.
type Log struct {
	headLimit, tailLimit int
	// head is empty until the tail is about to lose its first byte.
	head []byte
	// tail holds the byte at offset n at index n % tailLimit.
	tail        []byte
	size, lines uint64
}

// NewLog returns a log that keeps the first head and the last tail bytes. Head must not exceed tail.
func NewLog(head, tail int) *Log { return &Log{headLimit: head, tailLimit: tail} }

// Size is how many bytes have been written.
func (l *Log) Size() uint64 { return l.size }

// Held is how many bytes of memory the log takes.
func (l *Log) Held() int { return cap(l.head) + cap(l.tail) }

// Append adds to the stream.
func (l *Log) Append(data []byte) {
	l.lines += uint64(bytes.Count(data, []byte{'\n'}))
	if room := l.tailLimit - len(l.tail); room > 0 {
		n := min(room, len(data))
		if need := len(l.tail) + n; need > cap(l.tail) {
			l.tail = append(make([]byte, 0, min(l.tailLimit, max(need, 2*cap(l.tail)))), l.tail...)
		}
		l.tail, data, l.size = append(l.tail, data[:n]...), data[n:], l.size+uint64(n)
	}
	if len(data) > 0 && l.head == nil {
		l.head = bytes.Clone(l.tail[:l.headLimit])
	}
	for len(data) > 0 {
		n := copy(l.tail[l.size%uint64(l.tailLimit):], data)
		data, l.size = data[n:], l.size+uint64(n)
	}
}

// Read returns up to limit bytes with no gap in them, from offset or from the first that is kept after it.
func (l *Log) Read(offset uint64, limit int) *api.Span {
	oldest := l.size - uint64(len(l.tail))
	if offset < oldest && offset < uint64(len(l.head)) {
		return &api.Span{Offset: offset, Data: bytes.Clone(l.head[offset:min(len(l.head), int(offset)+limit)])}
	}
	offset = min(max(offset, oldest), l.size)
	span := &api.Span{Offset: offset, Data: make([]byte, min(uint64(limit), l.size-offset))}
	if len(span.GetData()) > 0 {
		n := copy(span.GetData(), l.tail[offset%uint64(l.tailLimit):])
		copy(span.GetData()[n:], l.tail)
	}
	return span
}

// Page returns up to head bytes from an offset and, if more follow, up to tail bytes of the end.
func (l *Log) Page(offset uint64, head, tail int) *api.Stream {
	s := &api.Stream{Size: l.size, Lines: l.lines, Head: l.Read(offset, head)}
	if last := l.Read(l.size-min(l.size, 1), 1).GetData(); len(last) == 1 && last[0] != '\n' {
		s.Lines++
	}
	end := s.GetHead().End()
	if tail > 0 && end < l.size {
		s.Tail = l.Read(max(end, l.size-uint64(min(tail, len(l.tail)))), tail)
	}
	return s
}
