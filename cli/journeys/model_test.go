//go:build linux

package journeys

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"
)

const dummyKey = "sk-ant-dummy-key-for-tests"

// scriptedModel serves Anthropic's and OpenAI's APIs. It does what the newest marker in the conversation
// says, such as <<run sleep 1>>, and once a tool has answered, says "done" and lists every marker so far.
type scriptedModel struct {
	serial atomic.Int32
	// tools has the names of those that the latest request has offered.
	tools atomic.Value
}

type step struct{ text, tool, input string }

var marker = regexp.MustCompile(`(?:<<|\\u003c\\u003c)(run|write|question|meshd|say) (.*?)(?:>>|\\u003e\\u003e)`)

func quoted(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

func (m *scriptedModel) next(history string, tools []string) step {
	found := marker.FindAllStringSubmatchIndex(history, -1)
	if len(found) == 0 || len(tools) == 0 {
		return step{text: "a title"}
	}
	m.tools.Store(tools)
	last := found[len(found)-1]
	verb, subject, after := history[last[2]:last[3]], history[last[4]:last[5]], history[last[1]:]
	has := func(tool string) bool { return slices.Contains(tools, tool) }
	switch {
	case verb == "say" || strings.Contains(after, `"tool_result"`) || strings.Contains(after, `_call_output"`):
		var verbs []string
		for _, at := range found {
			verbs = append(verbs, history[at[2]:at[3]])
		}
		return step{text: "done after " + strings.Join(verbs, " ") + regexp.MustCompile(` ?echoed-\w+`).FindString(strings.ReplaceAll(after, "echoed-", " echoed-"))}
	case verb == "meshd":
		return step{tool: "mcp__meshd__shell_exec", input: `{"command":"` + subject + `"}`}
	case verb == "question":
		return step{tool: "AskUserQuestion", input: `{"questions":[{"question":"` + subject + `","header":"Colour","multiSelect":false,"options":[{"label":"red","description":"r"},{"label":"blue","description":"b"}]}]}`}
	case verb == "write" && has("Write"):
		return step{tool: "Write", input: `{"file_path":"` + subject + `","content":"edited\n"}`}
	case verb == "write" && has("write"):
		return step{tool: "write", input: `{"filePath":"` + subject + `","content":"edited\n"}`}
	case verb == "write":
		subject = `apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: ` + subject + `\n+edited\n*** End Patch\nEOF\n`
	}
	for _, tool := range []string{"Bash", "bash"} {
		if has(tool) {
			return step{tool: tool, input: `{"command":"` + subject + `","description":"a command"}`}
		}
	}
	return step{tool: "exec_command", input: `{"cmd":"` + subject + `","yield_time_ms":30000}`}
}

func (m *scriptedModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Messages, Input json.RawMessage
		Tools           []struct{ Name string }
	}
	body := io.Reader(r.Body)
	if r.Header.Get("Content-Encoding") == "zstd" {
		decoder, _ := zstd.NewReader(body)
		defer decoder.Close()
		body = decoder
	}
	switch {
	case r.Header.Get("Upgrade") != "":
		w.WriteHeader(http.StatusUpgradeRequired)
		return
	case r.URL.Path != "/v1/messages" && r.URL.Path != "/v1/responses" || json.NewDecoder(body).Decode(&request) != nil:
		w.WriteHeader(http.StatusNotFound)
		return
	case r.Header.Get("X-Api-Key") != dummyKey && r.Header.Get("Authorization") != "Bearer "+dummyKey:
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	var tools []string
	for _, tool := range request.Tools {
		tools = append(tools, tool.Name)
	}
	s, id := m.next(string(request.Messages)+string(request.Input), tools), m.serial.Add(1)
	w.Header().Set("Content-Type", "text/event-stream")
	send := func(kind, fields string, args ...any) {
		fmt.Fprintf(w, "event: %s\ndata: {\"type\":%[1]q%s}\n\n", kind, fmt.Sprintf(fields, args...))
	}
	if request.Input != nil {
		item := fmt.Sprintf(`{"type":"function_call","call_id":"call_%d","name":%q,"arguments":%s}`, id, s.tool, quoted(s.input))
		send("response.created", `,"response":{"id":"resp_%d"}`, id)
		if s.tool == "" {
			item = fmt.Sprintf(`{"type":"message","id":"msg_%d","role":"assistant","content":[{"type":"output_text","text":%q}]}`, id, s.text)
			send("response.output_item.added", `,"item":{"type":"message","id":"msg_%d","role":"assistant","content":[]}`, id)
			send("response.output_text.delta", `,"delta":%q`, s.text)
		}
		send("response.output_item.done", `,"item":%s`, item)
		send("response.completed", `,"response":{"id":"resp_%d","usage":{"input_tokens":100,"output_tokens":10,"total_tokens":110}}`, id)
		return
	}
	block, delta, reason := `{"type":"text","text":""}`, `{"type":"text_delta","text":`+quoted(s.text)+`}`, "end_turn"
	if s.tool != "" {
		block, delta, reason = fmt.Sprintf(`{"type":"tool_use","id":"toolu_%d","name":%q,"input":{}}`, id, s.tool), `{"type":"input_json_delta","partial_json":`+quoted(s.input)+`}`, "tool_use"
	}
	send("message_start", `,"message":{"id":"msg_%d","type":"message","role":"assistant","model":"claude-sonnet-4-5","content":[],"usage":{"input_tokens":100,"output_tokens":1}}`, id)
	send("content_block_start", `,"index":0,"content_block":%s`, block)
	send("content_block_delta", `,"index":0,"delta":%s`, delta)
	send("content_block_stop", `,"index":0`)
	send("message_delta", `,"delta":{"stop_reason":%q,"stop_sequence":null},"usage":{"output_tokens":10}`, reason)
	send("message_stop", "")
}
