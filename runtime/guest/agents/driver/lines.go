package driver

import (
	"bufio"
	"io"
)

const (
	// maxString is how much of each JSON string is kept, and maxLine how long a line may be after that.
	maxString = 512 << 10
	maxLine   = 8 << 20
)

// eachLine calls take for every line of JSON until the output ends, in bounded memory. What makes a line
// huge is nearly always one string, such as a command's output, so that is cut short and the rest kept.
func eachLine(output io.Reader, take func(line []byte, trimmed bool)) {
	r := bufio.NewReaderSize(output, 64<<10)
	var line []byte
	// inString counts the bytes of the string so far, from one. escape counts those that remain of an escape.
	inString, escape, cut, trimmed := 0, 0, false, false
	for {
		b, err := r.ReadByte()
		if b == '\n' || err != nil {
			if len(line) > 0 && len(line) < maxLine {
				take(line, trimmed)
			}
			if err != nil {
				return
			}
			line, inString, escape, cut, trimmed = nil, 0, 0, false, false
			continue
		}
		if escape == 0 && inString > maxString && !cut {
			line, cut, trimmed = append(line, "…"...), true, true
		}
		switch {
		case escape == 1 && b == 'u':
			escape = -4
		case escape != 0:
			escape = min(0, escape+1)
		case b == '"' && inString > 0:
			inString, cut = 0, false
		case b == '"':
			inString = 1
		case b == '\\' && inString > 0:
			escape = 1
		}
		if inString > 0 {
			inString++
		}
		if !cut && len(line) < maxLine {
			line = append(line, b)
		}
	}
}
