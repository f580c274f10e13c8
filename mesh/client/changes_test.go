package client_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/mesh/client"
)

func TestASubmoduleHasItsParentsBindingAndAnotherRepositoryDoesNot(t *testing.T) {
	top := t.TempDir()
	cmd := exec.Command("sh", "-ec", `git init -q .; git init -q other; git -C other -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first
		git -c protocol.file.allow=always submodule -q add ./other module; mkdir module/deep`)
	cmd.Dir, cmd.Env = top, []string{"PATH=" + os.Getenv("PATH")}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	bind := func(dir, id string) {
		_, file := client.FindBinding(filepath.Join(top, dir))
		require.NoError(t, os.WriteFile(file, []byte(`{"Id": "`+id+`"}`), 0o600))
	}
	bind(".", "parent")
	assert.Equal(t, "parent", client.Bound(filepath.Join(top, "module/deep")).Id)
	assert.Empty(t, client.Bound(filepath.Join(top, "other")).Id)
	bind("module", "own")
	assert.Equal(t, "own", client.Bound(filepath.Join(top, "module/deep")).Id)
	assert.Equal(t, "parent", client.Bound(top).Id)
}
