//go:build linux

package journeys

import (
	"archive/tar"
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tarOf packs files, each a name and a content. A content of "->X" is a symlink.
func tarOf(t *testing.T, files ...string) []byte {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	for i := 0; i < len(files); i += 2 {
		header, content := &tar.Header{Name: files[i], Mode: 0o755, Size: int64(len(files[i+1]))}, files[i+1]
		if target, ok := strings.CutPrefix(content, "->"); ok {
			header.Typeflag, header.Linkname, header.Size, content = tar.TypeSymlink, target, 0, ""
		}
		require.NoError(t, w.WriteHeader(header))
		_, err := io.WriteString(w, content)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return packed.Bytes()
}

// busyboxRoot has no libc, no /etc and no bash.
func busyboxRoot(t *testing.T) []byte {
	busybox, err := os.ReadFile("/bin/busybox")
	require.NoError(t, err)
	return tarOf(t, "bin/busybox", string(busybox), "bin/sh", "->busybox", "bin/cat", "->busybox", "bin/id", "->busybox")
}

func busyboxImage(t *testing.T, version string) v1.Image {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: []string{"PATH=/opt/x/bin:/bin", "FROM_IMAGE=yes"}, User: "1234", WorkingDir: "/opt", Entrypoint: []string{"/never"}},
	})
	require.NoError(t, err)
	for _, content := range [][]byte{busyboxRoot(t), tarOf(t, "opt/x/bin/tool", "#!/bin/sh\necho "+version+"\n", "etc/profile", "export PATH=/usr/bin:/bin\n")} {
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil })
		require.NoError(t, err)
		image, err = mutate.AppendLayers(image, layer)
		require.NoError(t, err)
	}
	return image
}

func TestImagesFromARegistry(t *testing.T) {
	t.Parallel()
	open := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "alice" || password != "hunter2" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		open.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	ref := host + "/team/box:1"
	push := func(version string) {
		tag, err := name.NewTag(ref)
		require.NoError(t, err)
		require.NoError(t, remote.Write(tag, busyboxImage(t, version), remote.WithAuth(&authn.Basic{Username: "alice", Password: "hunter2"})))
	}
	push("one")

	m := found(t, "rack").addDevice("laptop", "")
	assert.Contains(t, m.refused("IMAGE_NOT_FOUND", "env", "create", "old", "--image", ref).Hint, "docker login")
	assert.Empty(t, items[envRow](m, "env", "list"), "a create that fails leaves nothing")
	docker := t.TempDir()
	login := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, base64.StdEncoding.EncodeToString([]byte("alice:hunter2")))
	require.NoError(t, os.WriteFile(filepath.Join(docker, "config.json"), []byte(login), 0o600))
	m = m.with("DOCKER_CONFIG=" + docker)

	m.ctl("env", "create", "old", "--image", ref)
	assert.Equal(t, "one yes 1234 /opt", m.sh("old", "echo $(tool) $FROM_IMAGE $(id -u) $PWD"))
	assert.Equal(t, "one", m.ctl("task", "output", "-f", m.ctl("exec", "--background", "tool")))
	assert.Contains(t, m.ctl("exec", "--interactive", "tool; read x"), "one\n")

	push("two")
	m.ctl("image", "pull", ref)
	assert.Equal(t, "two", m.ctl("exec", "--temp", "--image", ref, "tool"))
	assert.Equal(t, ref, items[struct{ Name string }](m, "image", "list")[0].Name)
	m.ctl("image", "remove", ref)
	assert.Empty(t, items[struct{ Name string }](m, "image", "list"))
	m.ctl("env", "cold-reset", "old")
	assert.Equal(t, "one", m.sh("old", "tool"), "a workspace keeps the image that it was made from")
}

func TestImagesFromArchives(t *testing.T) {
	t.Parallel()
	m, dir := found(t, "rack", "--storage=dir"), t.TempDir()
	tag, err := name.NewTag("example.test/saved:3")
	require.NoError(t, err)
	require.NoError(t, tarball.WriteToFile(filepath.Join(dir, "saved.tar"), tag, busyboxImage(t, "saved")))
	assert.Equal(t, tag.String(), items[struct{ Name string }](m, "image", "import", filepath.Join(dir, "saved.tar"))[0].Name)
	assert.Equal(t, "saved", m.ctl("exec", "--temp", "--image", tag.String(), "tool"))

	require.NoError(t, os.WriteFile(filepath.Join(dir, "tiny.tar"), busyboxRoot(t), 0o600))
	m.must(m.command("gzip", filepath.Join(dir, "tiny.tar")))
	m.ctl("image", "import", filepath.Join(dir, "tiny.tar.gz"))
	m.ctl("env", "create", "box", "--image=tiny")
	m.agent().call("file_write", args{"path": "note", "content": "hi"})
	assert.Equal(t, "hi0", m.sh("box", "cat /note; id -u"))

	require.Zero(t, m.pipe(bytes.NewReader(busyboxRoot(t)), "image", "import", "-", "--name=base").code)
	assert.Equal(t, "0", m.ctl("exec", "--temp", "id -u"))
	for _, junk := range [][]byte{nil, []byte("not a tar"), busyboxRoot(t)[:100000]} {
		assertSentence(t, m.pipe(bytes.NewReader(junk), "image", "import", "-", "--name=junk"), 2, "tar")
	}
	assert.Len(t, items[struct{ Name string }](m, "image", "list"), 3)
}
