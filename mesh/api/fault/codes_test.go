package fault_test

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

func TestEveryCodeHasAMeaning(t *testing.T) {
	source, err := os.ReadFile("codes.go")
	require.NoError(t, err)
	declared := regexp.MustCompile(`Code = "(\w+)"`).FindAllSubmatch(source, -1)
	assert.Len(t, fault.Meanings, len(declared))
	for _, code := range declared {
		assert.NotEmpty(t, fault.Meanings[fault.Code(code[1])].Text, "%s", code[1])
	}
}

func TestAnErrorSurvivesTheWire(t *testing.T) {
	sent := fault.New(fault.FileNotFound, "no file %s", "caf\xe9").Fix("look again")
	assert.Equal(t, &fault.Error{Code: fault.FileNotFound, Message: "no file caf\uFFFD", Hint: "look again"}, fault.From(sent.GRPCStatus().Err()))
}
