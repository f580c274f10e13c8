//go:build linux

package journeys

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func writeRandom(t testing.TB, path string, size int64) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	f, err := os.Create(path)
	require.NoError(t, err)
	defer f.Close()
	_, err = io.Copy(f, randomBytes(size))
	require.NoError(t, err)
}

func TestWritesAndEditsChangeOnlyWhatIsAsked(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	m.sh(env, `echo old >tool; chmod 755 tool; ln -s tool link; sudo install -m600 -o nobody /dev/null secret; mkfifo pipe; ln -s absent dangling`)
	for _, path := range []string{"link", "secret", "~/new", "dangling"} {
		a.call("file_write", args{"path": path, "content": "new"})
	}
	a.call("file_write", args{"path": "a/b/run", "content": "", "mode": 750, "create_dirs": true})
	assert.Equal(t, "link 777 dev 4\ntool 755 dev 3\nsecret 600 nobody 3\nnew 644 dev 3\nabsent 644 dev 3\na/b/run 750 dev 0\ndev",
		m.sh(env, "stat -c '%n %a %U %s' link tool secret new absent a/b/run; stat -c %U a"))
	assert.Contains(t, a.refused("FILE_NOT_FOUND", "file_write", args{"path": "no/dir", "content": ""}), "create_dirs")
	a.refused("INVALID_ARGUMENT", "file_write", args{"path": "a", "content": ""})
	a.refused("INVALID_ARGUMENT", "file_write", args{"path": "tool"})
	a.refused("INVALID_ARGUMENT", "file_read", args{"path": "pipe"})
	assert.Contains(t, a.refused("TOO_LARGE", "file_write", args{"path": "tool", "content": strings.Repeat("x", 32<<20+1)}), "32 MiB")

	m.sh(env, `printf '\357\273\277one\r\ntwo\n\251 three\rtwo\r\nend' >mixed`)
	edit := func(old, replacement string) args {
		return args{"path": "mixed", "old_string": old, "new_string": replacement}
	}
	a.call("file_edit", edit("three", "3"))
	a.call("file_edit", edit("two\nend", "2\nfin"))
	a.refused("CONFLICT", "file_edit", edit("absent", ""))
	a.refused("AMBIGUOUS", "file_edit", edit("n", ""))
	assert.Equal(t, "\uFEFFone\r\ntwo\n\xa9 3\r2\r\nfin", m.sh(env, "cat mixed"))
	assert.Contains(t, a.call("file_read", args{"path": "mixed"}), "not UTF-8")

	m.sh(env, "seq -f '<%g>' 20 >many")
	var edits sync.WaitGroup
	for i := 1; i <= 20; i++ {
		edits.Go(func() { assert.Zero(t, m.try("file", "edit", "many", fmt.Sprintf("<%d>", i), "done").code) })
	}
	edits.Wait()
	assert.Equal(t, "20", m.sh(env, "grep -c done many"), "no edit is lost to another")

	assert.Equal(t, "moved /home/dev/many -> /home/dev/a/many", a.call("file_move", args{"source": "many", "destination": "a"}))
	m.ctl("file", "move", "/usr/share/vim", "/opt/vim")
	m.sh(env, "test -d /opt/vim/vim9* -a ! -e /usr/share/vim")
}

func TestReadListAndGrep(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	m.sh(env, `seq 100000 >long; python3 -c 'print("€" * 10000)' >wide; head -c 99 /dev/zero >zeros; printf '\211PNG\r\n\032\nrest' >picture
		git init -q p; cd p; mkdir -p src/deep build 'app/[id]'; printf '\357\273\277build/\r\n*.log\r\n!keep.log\r\n' >.gitignore; echo /local >src/.gitignore
		for f in src/a.go src/deep/b.go src/local src/x.log keep.log build/c.go 'app/[id]/page'; do printf 'first\r\nthe Needle\r\n' >"$f"; done; printf 'Needle\0' >src/binary`)
	assert.Equal(t, "99998\n99999\ntruncated: the file goes on; call again with start_line 100000", a.call("file_read", args{"path": "long", "start_line": 99998, "lines": 2}))
	assert.Less(t, len(a.call("file_read", args{"path": "long"})), 10<<10)
	assert.Equal(t, strings.Repeat("€", 3000)+"\ntruncated: the line goes on; call again with start_line 1 and skip_bytes 9000", a.call("file_read", args{"path": "wide"}))
	assert.Equal(t, strings.Repeat("€", 1000)+"\n", a.call("file_read", args{"path": "wide", "skip_bytes": 27000}))
	assert.Contains(t, a.call("file_read", args{"path": "zeros"}), "binary: /home/dev/zeros (99 bytes)")
	picture, _ := a.raw("file_read", args{"path": "picture"})
	assert.Equal(t, &sdk.ImageContent{MIMEType: "image/png", Data: []byte("\x89PNG\r\n\x1a\nrest")}, picture.Content[1])

	assert.Equal(t, "in /home/dev/p/src:\n.gitignore  7 bytes  0644\na.go  19 bytes  0644\nbinary  7 bytes  0644\ndeep/", a.call("file_list", args{"path": "p/src"}))
	assert.Equal(t, "in /home/dev/p:\nsrc/a.go  19 bytes  0644\nsrc/deep/b.go  19 bytes  0644", a.call("file_list", args{"path": "p/**/*.go"}))
	assert.Contains(t, a.call("file_list", args{"path": "p/app/[id]"}), "page")
	assert.Contains(t, a.call("file_list", args{"path": "p/build"}), "c.go")
	assert.Equal(t, "in /home/dev/p:\napp/[id]/page:2:the Needle\nkeep.log:2:the Needle\nsrc/a.go:2:the Needle\nsrc/deep/b.go:2:the Needle",
		a.call("file_grep", args{"pattern": "nee.le$", "path": "p", "ignore_case": true}))
	assert.Equal(t, "build/c.go:2:the Needle\nsrc/a.go:2:the Needle\nsrc/deep/b.go:2:the Needle", m.ctl("file", "grep", "Needle|absent", "p", "--glob=*.go", "--all"))
	assert.Contains(t, a.call("file_grep", args{"pattern": "^9.*0$", "path": "long", "skip": 1110}), "in /home/dev:\nlong:99990:99990")
	assert.Contains(t, a.call("file_grep", args{"pattern": "1", "path": "long"}), "call again with skip")
	a.refused("INVALID_ARGUMENT", "file_grep", args{"pattern": "("})
}

func TestTransfers(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	a := m.agent()
	for _, size := range []int64{0, 20 << 10, 512 << 10, 30<<20 + 1} {
		writeRandom(t, filepath.Join(a.dir, "out"), size)
		sum := digest(t, randomBytes(size))
		assert.Equal(t, fmt.Sprintf("uploaded %s/out → /home/dev/in/file (%d bytes), sha256: %s", a.dir, size, sum),
			a.call("file_upload", args{"local_path": "out", "remote_path": "in/file", "create_dirs": true, "mode": "0600"}))
		assert.Equal(t, "600 dev "+sum, m.sh(env, "echo $(stat -c '%a %U' in/file) $(sha256sum <in/file | cut -c-64)"))
		assert.Equal(t, fmt.Sprintf("downloaded /home/dev/in/file → %s/new/back (%d bytes, sha256: %s)", a.dir, size, sum),
			a.call("file_download", args{"remote_path": "in/file", "local_path": a.dir + "/new/back"}))
	}

	t.Log("a tree keeps its shape, to a workspace, between two, and back")
	m.must(m.command("sh", "-c", `cd "$0"; mkdir -p tree/empty tree/a/b; echo x >tree/a/b/run; chmod 755 tree/a/b/run; ln -s /etc/passwd tree/link
		echo y >"tree/$(printf 'odd\377\n name')"; mkfifo tree/pipe; touch -d 2001-01-01 tree/a/b/run; for i in $(seq 2000); do echo $i >tree/a/$i; done`, a.dir))
	m.refused("USAGE", "cp", a.dir+"/tree", env+":")
	assert.Contains(t, m.try("cp", "-r", a.dir+"/tree", env+":").stderr, "skipped 1 ")
	_, other := workspace(t)
	m.ctl("cp", "-r", env+":tree", other+":copy")
	assert.EqualValues(t, 2003, data[struct{ Files int }](m, "cp", "-r", other+":copy", a.dir).Files)
	describe := func(dir string) string {
		return m.must(m.command("sh", "-c", `cd "$0"; find . ! -type p -printf '%p %y %m %l\n' -type f -printf '%p %T@ %s\n' | sort`, a.dir+"/"+dir))
	}
	assert.Equal(t, describe("tree"), describe("copy"))
	assert.Empty(t, m.sh(env, "find tree ! -user dev"))

	t.Log("nothing is written, or read, outside")
	outside := t.TempDir()
	m.sh(env, "mkdir trap; ln -s "+outside+" trap/door")
	a.call("file_download", args{"remote_path": "trap", "local_path": "."})
	m.sh(env, "rm trap/door; mkdir trap/door; echo x >trap/door/planted")
	a.refused("CONFLICT", "file_download", args{"remote_path": "trap", "local_path": "."})
	for _, path := range []string{"trap/door/planted", "../planted", outside + "/planted", "~/planted"} {
		a.refused("NOT_ALLOWED", "file_download", args{"remote_path": "in/file", "local_path": path})
	}
	a.refused("NOT_ALLOWED", "file_upload", args{"local_path": "tree/link", "remote_path": "stolen"})
	planted, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, planted)

	atHome := &agent{t: t, bridge: m.meshctl("mcp")}
	assert.Contains(t, atHome.connect().refused("NOT_ALLOWED", "file_upload", args{"local_path": "x", "remote_path": "x"}), "MESHCTL_LOCAL_ROOT")
	rooted := &agent{t: t, bridge: m.with("MESHCTL_LOCAL_ROOT=" + a.dir).meshctl("mcp")}
	rooted.connect().call("file_upload", args{"local_path": "tree/a/1", "remote_path": "x"})
}
