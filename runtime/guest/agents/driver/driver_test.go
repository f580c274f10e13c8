package driver

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/providers"
)

type indifferent struct{}

func (indifferent) Session(string)                                        {}
func (indifferent) Event(api.RunEvent_Kind, string)                       {}
func (indifferent) Used(*api.Usage)                                       {}
func (indifferent) Permit(context.Context, Effect, string) (bool, string) { return true, "" }
func (indifferent) Ask(context.Context, string, []string) string          { return "" }

// turnstile passes on an agent's output a line at a time, as the driver writes, so that replies find their requests.
type turnstile struct {
	lines   [][]byte
	written chan struct{}
}

func (t *turnstile) Write(data []byte) (int, error) {
	select {
	case t.written <- struct{}{}:
	default:
	}
	return len(data), nil
}

func (t *turnstile) Read(buffer []byte) (int, error) {
	if len(t.lines) == 0 {
		return 0, io.EOF
	}
	if bytes.Contains(t.lines[0], []byte(`"result"`)) {
		select {
		case <-t.written:
		case <-time.After(2 * time.Millisecond):
		}
	}
	n := copy(buffer, t.lines[0])
	if t.lines[0] = t.lines[0][n:]; len(t.lines[0]) == 0 {
		t.lines = t.lines[1:]
	}
	return n, nil
}

func TestAnAgentThatExitsBeforeItsFirstMessageHasEnded(t *testing.T) {
	for _, protocol := range []providers.Protocol{providers.Claude, providers.Codex, providers.ACP} {
		unread, stdin := io.Pipe()
		require.NoError(t, unread.Close())
		stdout, output := io.Pipe()
		time.AfterFunc(50*time.Millisecond, func() { _ = output.Close() })
		_, err := New(Options{Provider: providers.Provider{Protocol: protocol}}, stdin, stdout, indifferent{}).Open(t.Context())
		assert.ErrorIs(t, err, ErrEnded, protocol)
	}
}

// A panic in a driver's reader would end the guest, and with it every process of the workspace.
func FuzzEventStreams(f *testing.F) {
	f.Add([]byte(`{"type":"control_response","response":{"response":{"models":[{"value":"m"}]}}}
{"type":"assistant","message":{"content":[{"type":"tool_use","name":"Bash","input":{"command":"ls"}},{"type":"tool_result","content":[{"text":"a"}]}]}}
{"type":"control_request","request_id":"1","request":{"subtype":"can_use_tool","tool_name":"AskUserQuestion","input":{"questions":[{"options":[{}]}]}}}
{"type":"result","result":"done","usage":{"output_tokens":1}}`))
	f.Add([]byte(`{"id":1,"result":{}}
{"id":2,"result":{"thread":{"id":"t"},"sessionId":"s","configOptions":[{"type":"select","id":"m","category":"model","options":[{"value":"a"}]}]}}
{"id":3,"result":{"data":[{"model":"m"}],"stopReason":"end_turn"}}
{"method":"item/started","params":{"item":{"type":"fileChange","changes":[{"path":"f"}]}}}
{"id":"a","method":"item/tool/requestUserInput","params":{"questions":[{"id":"q"}]}}
{"id":"b","method":"session/request_permission","params":{"toolCall":{"toolCallId":"c","locations":[{"path":"f"}]},"options":[{"kind":"allow_once"}]}}
{"method":"session/update","params":{"update":{"sessionUpdate":"tool_call","toolCallId":"c","title":"t","status":"completed","content":[{"type":"content","content":{"type":"text","text":"a"}}]}}}
{"method":"turn/completed","params":{"threadId":"t","turn":{"status":"completed"}}}`))
	f.Fuzz(func(t *testing.T, output []byte) {
		for _, protocol := range []providers.Protocol{providers.Claude, providers.Codex, providers.ACP} {
			ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
			pipes := &turnstile{slices.Collect(bytes.Lines(bytes.Clone(output))), make(chan struct{}, 1)}
			agent := New(Options{Provider: providers.Provider{Protocol: protocol}}, pipes, pipes, indifferent{})
			_, _ = agent.Open(ctx)
			_, _ = agent.Turn(ctx, "prompt")
			require.NoError(t, ctx.Err(), "the driver waits for an agent that has ended")
			cancel()
		}
	})
}

func FuzzALongStringIsCutAndItsLineStaysJSON(f *testing.F) {
	f.Add("\"\\\x00é😀", uint8(0))
	f.Add("\u2028\\u", uint8(3))
	f.Fuzz(func(t *testing.T, text string, shift uint8) {
		line, _ := json.Marshal([]string{strings.Repeat("x", maxString-int(shift)) + text + strings.Repeat("y", 300), "after"})
		var got []string
		eachLine(bytes.NewReader(line), func(line []byte, trimmed bool) {
			assert.True(t, trimmed)
			require.NoError(t, json.Unmarshal(line, &got))
		})
		require.Len(t, got, 2)
		assert.Less(t, len(got[0]), maxString+300*3)
		assert.Equal(t, "after", got[1])
	})
}
