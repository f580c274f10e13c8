package filetree_test

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
)

type pieces = []*api.Batch_Piece

func dir(path string) *api.Batch_Piece {
	return &api.Batch_Piece{Info: &api.FileInfo{Path: []byte(path), Type: api.FileInfo_TYPE_DIRECTORY, Mode: 0o755}}
}

func link(path, target string) *api.Batch_Piece {
	return &api.Batch_Piece{Info: &api.FileInfo{Path: []byte(path), Type: api.FileInfo_TYPE_SYMLINK, LinkTarget: []byte(target)}}
}

func file(path, content string) *api.Batch_Piece {
	sum := binary.BigEndian.AppendUint64(nil, xxhash.Sum64String(content))
	return &api.Batch_Piece{Info: &api.FileInfo{Path: []byte(path), Mode: 0o6755, Size: int64(len(content))}, Data: []byte(content), Checksum: sum}
}

// receiver writes to "dest", beside a file "victim".
func receiver(t *testing.T) (*filetree.Receiver, string) {
	parent := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(parent, "victim"), []byte("intact"), 0o600))
	root, err := os.OpenRoot(parent)
	require.NoError(t, err)
	t.Cleanup(func() { _ = root.Close() })
	return &filetree.Receiver{Dir: root, Name: "dest"}, parent
}

func read(t *testing.T, path ...string) string {
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(data)
}

func TestASenderCannotWriteOutsideTheDestination(t *testing.T) {
	for name, c := range map[string]struct {
		sent    pieces
		refused bool
	}{
		"a parent":                 {pieces{dir("."), file("../victim", "x")}, true},
		"a parent further in":      {pieces{dir("."), dir("a"), file("a/../../victim", "x")}, true},
		"a directory called ..":    {pieces{dir("."), dir(".."), file("../victim", "x")}, true},
		"an absolute path":         {pieces{dir("."), file("/victim", "x")}, true},
		"a sibling with no root":   {pieces{file("victim", "x")}, true},
		"a root that is a link":    {pieces{link(".", "victim")}, true},
		"a path through a link":    {pieces{dir("."), link("up", ".."), file("up/victim", "x")}, true},
		"a link, then a directory": {pieces{dir("."), link("up", ".."), dir("up"), file("up/victim", "x")}, true},
		"a link, then a file":      {pieces{dir("."), link("f", "../victim"), file("f", "x")}, false},
		"a partial file's name":    {pieces{dir("."), link(".meshd-partial-00", "../victim")}, true},
		"a device":                 {pieces{dir("."), {Info: &api.FileInfo{Path: []byte("d"), Type: api.FileInfo_TYPE_OTHER}}}, true},
		"data with no file":        {pieces{dir("."), {Data: []byte("x")}}, true},
	} {
		t.Run(name, func(t *testing.T) {
			r, parent := receiver(t)
			err := r.Write(&api.Batch{Pieces: c.sent, Last: true})
			r.Pause()
			assert.Equal(t, c.refused, err != nil, "%v", err)
			assertConfined(t, parent)
		})
	}
}

func TestAFileTakesItsPlaceOnlyWholeAndChecked(t *testing.T) {
	r, parent := receiver(t)
	require.NoError(t, r.Write(&api.Batch{Pieces: pieces{file(".", "old")}}))
	info, err := os.Stat(filepath.Join(parent, "dest"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o755), info.Mode(), "no set-id bits")

	damaged := file(".", "new")
	damaged.Data = []byte("nex")
	assert.True(t, fault.Is(r.Write(&api.Batch{Pieces: pieces{damaged}}), fault.Corrupt))
	assert.Equal(t, "old", read(t, parent, "dest"))

	content := strings.Repeat("0123456789", 300000)
	whole := file(".", content)
	require.NoError(t, r.Write(&api.Batch{Pieces: pieces{{Info: whole.GetInfo(), Data: whole.GetData()[:2e6]}}}))
	r.Pause()
	assert.Equal(t, "old", read(t, parent, "dest"))

	later := &filetree.Receiver{Dir: r.Dir, Name: r.Name}
	whole.Offset = later.Position(whole.GetInfo()).GetOffset()
	require.EqualValues(t, 2e6, whole.GetOffset(), "another run finds what the first one left")
	whole.Data = whole.GetData()[2e6:]
	require.NoError(t, later.Write(&api.Batch{Pieces: pieces{whole}, Last: true}))
	assert.Equal(t, content, read(t, parent, "dest"))
}

func assertConfined(t *testing.T, parent string) {
	assert.Equal(t, "intact", read(t, parent, "victim"))
	entries, err := os.ReadDir(parent)
	require.NoError(t, err)
	for _, e := range entries {
		assert.Contains(t, []string{"dest", "victim"}, e.Name())
	}
}

func FuzzReceiver(f *testing.F) {
	for _, sent := range []pieces{{file(".", "x")}, {dir("."), dir("a"), file("a/f", "x"), link("up", ".."), link("v", "../victim"), file("v", "x"), dir("up"), file("up/victim", "x")}} {
		seed, _ := proto.Marshal(&api.Batch{Pieces: sent, Last: true})
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		batch := &api.Batch{}
		_ = proto.Unmarshal(data, batch)
		r, parent := receiver(t)
		for range 2 {
			_ = r.Write(batch)
			r.Pause()
		}
		assertConfined(t, parent)
	})
}
