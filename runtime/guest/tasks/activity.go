//go:build linux

package tasks

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"unicode"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/guest/output"
)

const activityBytes = 1 << 20

// activity is all that happens in the workspace, as one stream for watchers.
// It drops what they have not read, so they never slow a program.
type activity struct {
	mu      sync.Mutex
	log     *output.Log
	changed output.Signal
	midLine bool
}

func (a *activity) append(data []byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.log.Append(data)
	a.midLine = data[len(data)-1] != '\n'
	a.changed.Raise()
}

// announce shows a command as if it had been typed at a prompt.
func (a *activity) announce(member, command string) {
	a.mu.Lock()
	gap := ""
	if a.midLine {
		gap = "\n"
	}
	a.mu.Unlock()
	command = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return '\uFFFD'
		}
		return r
	}, command)
	a.append(fmt.Appendf(nil, "%s\x1b[0;1m%s$ %s%s%s\x1b[0m\n", gap, member, api.MarkCommand, command, api.MarkOutput))
}

func (a *activity) read(ctx context.Context, offset uint64) *api.Span {
	for {
		a.mu.Lock()
		span, changed := a.log.Read(offset, activityBytes), a.changed.Next()
		a.mu.Unlock()
		if len(span.GetData()) > 0 || span.GetOffset() < offset {
			return span
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return span
		}
	}
}
