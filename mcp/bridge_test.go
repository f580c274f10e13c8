package mcp

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func TestToolsSuitEveryClient(t *testing.T) {
	ours, theirs := sdk.NewInMemoryTransports()
	_, err := NewServer(client.At(), Options{}).Connect(t.Context(), ours, nil)
	require.NoError(t, err)
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), theirs, nil)
	require.NoError(t, err)
	defer session.Close()
	list, err := session.ListTools(t.Context(), nil)
	require.NoError(t, err)
	assert.LessOrEqual(t, len(list.Tools), 40)
	for _, tool := range list.Tools {
		assert.LessOrEqual(t, len("mcp__meshd__"+tool.Name), 60)
		assert.Nil(t, tool.OutputSchema, tool.Name)
		assert.NotEmpty(t, tool.Description, tool.Name)
		assert.NotNil(t, tool.Annotations.DestructiveHint, tool.Name)
		// Decoding strictly refuses $ref, $schema, combinators and lists of types alike.
		encoded, err := json.Marshal(tool.InputSchema)
		require.NoError(t, err)
		decoder, flat := json.NewDecoder(strings.NewReader(string(encoded))), schema{}
		decoder.DisallowUnknownFields()
		require.NoError(t, decoder.Decode(&flat), tool.Name)
		for name, p := range flat.Properties {
			assert.Contains(t, []string{"string", "integer", "boolean"}, p.Type, "%s.%s", tool.Name, name)
			assert.NotEmpty(t, p.Description, "%s.%s", tool.Name, name)
		}
	}
	result, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: "list_environments"})
	require.NoError(t, err)
	assert.True(t, result.IsError)
	assert.Regexp(t, "^error: NODE_NOT_RUNNING: .*\nnext: start it", result.Content[0].(*sdk.TextContent).Text)
}

func TestArgumentsAreCoercedOnlyWithoutLoss(t *testing.T) {
	s := schemaOf[execArgs]()
	got, err := decode[execArgs](s, []byte(`{"command": 42, "timeout_ms": " 1500 ", "head_lines": 2.0, "interactive": "True", "cwd": null, "tail_lines": ""}`))
	require.NoError(t, err)
	assert.Equal(t, &execArgs{Command: "42", TimeoutMS: 1500, HeadLines: 2, Interactive: true}, got)
	for given, why := range map[string]string{
		`{}`:                                    "command is required",
		`{"command": ["ls"]}`:                   "give a string",
		`{"command": "x", "timeout_ms": 1.5}`:   "whole number",
		`{"command": "x", "timeout_ms": "NaN"}`: "whole number",
		`{"command": "x", "timeout_ms": -1}`:    "whole number",
		`{"command": "x", "interactive": "y"}`:  "true or false",
		`{"command": "x", "cdw": "/"}`:          `did you mean "cwd"?`,
	} {
		_, err := decode[execArgs](s, []byte(given))
		assert.ErrorContains(t, err, why, given)
	}
}

func TestClippedTextIsSmallAndKeepsItsEnds(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		var whole strings.Builder
		for range r.IntN(400) + 1 {
			whole.WriteString(strings.Repeat("€", r.IntN(1<<r.IntN(13))) + "x\n")
		}
		text := whole.String()
		clipped := clipText(text, pageBytes)
		require.Less(t, len(clipped), pageBytes+50)
		require.LessOrEqual(t, strings.Count(clipped, "\n"), pageLines+2)
		require.True(t, utf8.ValidString(clipped) && !strings.Contains(clipped, "\uFFFD"))
		head, rest, cut := strings.Cut(clipped, "\n[… ")
		if !cut {
			require.Equal(t, text, clipped)
			continue
		}
		_, tail, _ := strings.Cut(rest, "…]\n")
		require.True(t, strings.HasPrefix(text, head) && strings.HasSuffix(text, tail))
	}
}

func TestPagesNeverSplitACharacter(t *testing.T) {
	out := &api.TaskOutput{Stdout: &api.Stream{Head: &api.Span{Data: []byte("a\xe2\x82")}, Size: 3}}
	r := &reply{}
	next, more := r.onward(out, cursor{})
	assert.Equal(t, "a 1:0 false", fmt.Sprint(string(r.text), " ", next, " ", more))
}

func TestASlowCallAnswersWithATask(t *testing.T) {
	var all jobs
	release := make(chan struct{})
	ctx, hangUp := context.WithCancel(t.Context())
	first, err := all.run(ctx, time.Millisecond, func(ctx context.Context) (*reply, error) {
		<-release
		return say("uploaded"), ctx.Err()
	})
	hangUp()
	require.NoError(t, err)
	var id text
	_, err = fmt.Sscanf(string(first.text), "status: running\ntask_id: %s", &id)
	require.NoError(t, err)
	again, err := all.output(t.Context(), id, 0)
	require.NoError(t, err)
	assert.Equal(t, first, again)
	close(release)
	last, err := all.output(t.Context(), id, time.Minute)
	require.NoError(t, err)
	assert.Equal(t, "status: completed\nuploaded", string(last.text))
}

func FuzzArguments(f *testing.F) {
	for _, seed := range []string{``, `null`, `[]`, `{"command": 1e3, "timeout_ms": "9007199254740992", "interactive": "1"}`, `{"command": "\ud800", "head_lines": "NaN"}`, `{"cmd": ""}`} {
		f.Add([]byte(seed))
	}
	s := schemaOf[execArgs]()
	f.Fuzz(func(t *testing.T, raw []byte) {
		got, err := decode[execArgs](s, raw)
		if err != nil {
			require.True(t, fault.Is(err, fault.Invalid), err)
			return
		}
		assert.Positive(t, got.TimeoutMS.millis(time.Second))
		clean, err := json.Marshal(got)
		require.NoError(t, err)
		again, err := decode[execArgs](s, clean)
		require.NoError(t, err)
		assert.Equal(t, got, again)
	})
}
