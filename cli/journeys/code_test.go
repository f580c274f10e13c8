//go:build linux

package journeys

import (
	"bytes"
	"image/png"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCodeRuns(t *testing.T) {
	t.Parallel()
	m, _ := workspace(t)
	a := m.agent()
	run := func(language, code string) string {
		return a.call("code_run", args{"language": language, "code": code})
	}

	assert.Equal(t, "status: completed\nset\nexit_code: 0", run("python", "x = 6\nprint('set')"))
	assert.Equal(t, "status: completed\nchild\nresult: 42\nexit_code: 0", run("python", "import os, asyncio\nos.system('echo child')\nawait asyncio.sleep(0)\nx * 7"))
	failed := run("python", "def f():\n    return 1 / 0\nf()")
	assert.Equal(t, "ZeroDivisionError: division by zero", field(t, failed, "error"))
	assert.Contains(t, failed, "return 1 / 0")
	assert.NotContains(t, failed, "<string>")
	assert.Contains(t, field(t, run("python", "def ("), "error"), "SyntaxError")
	assert.True(t, strings.HasPrefix(a.call("code_run", args{"language": "py", "code": "while True: pass", "timeout_ms": 300}), "status: timeout\n"))
	assert.Equal(t, "6", field(t, run("python", "x"), "result"), "state survives errors and a timeout")
	assert.Contains(t, a.call("code_run", args{"language": "python", "code": "x", "reset": true}), "NameError")
	assert.Contains(t, run("python", "import os; os._exit(3)"), "exit_code: 3\nnote: the interpreter ended")

	plot, _ := a.raw("code_run", args{"language": "python", "code": "import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nplt.show()", "timeout_ms": 120000})
	require.Len(t, plot.Content, 2)
	figure, err := png.Decode(bytes.NewReader(plot.Content[1].(*sdk.ImageContent).Data))
	require.NoError(t, err)
	assert.Greater(t, figure.Bounds().Dx(), 300)

	assert.Equal(t, "status: completed\nset\nexit_code: 0", run("javascript", "const n = 5; console.log('set')"))
	assert.Equal(t, "{ n: 42, sep: '/' }", field(t, run("js", "const n = await Promise.resolve(6); ({n: n * 7, sep: require('path').sep})"), "result"))
	assert.Equal(t, "RangeError: no", field(t, run("javascript", "throw new RangeError('no')"), "error"))
	assert.Equal(t, "6n", field(t, run("javascript", "BigInt(n)"), "result"))

	assert.Equal(t, "status: completed\n42\nexit_code: 2", run("bash", "echo $((6 * 7)); exit 2"))
	for language, install := range map[string]string{"typescript": "npm install -g tsx", "R": "r-base-core", "java": "default-jdk"} {
		assert.Contains(t, a.refused("FILE_NOT_FOUND", "code_run", args{"language": language, "code": "1"}), install)
	}
	a.refused("INVALID_ARGUMENT", "code_run", args{"language": "cobol", "code": "1"})

	assert.Equal(t, "'é'", m.pipe(strings.NewReader("\uFEFFy = 'é'\r\ny\r\n"), "code", "run", "-l", "python", "-f", "-").stdout[:4])
	o := m.try("code", "run", "-l", "python", "-c", "raise ValueError(y)")
	assert.Equal(t, 255, o.code)
	assert.True(t, strings.HasSuffix(o.stderr, "ValueError: é\n"), o.stderr)
}
