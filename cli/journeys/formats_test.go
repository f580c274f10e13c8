//go:build linux

package journeys

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshd-project/meshd/node/config"
)

// scripts/state-fixture writes the archives. One that a release has written is never written again.
func TestEveryStoredFormatOpens(t *testing.T) {
	for format := 1; format <= config.Format; format++ {
		for _, storage := range []string{"dir", "btrfs"} {
			name := fmt.Sprintf("format-%d-%s", format, storage)
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				m := newMachine(t, "rack")
				m.local("mkdir rack; tar --xattrs --xattrs-include='*' --numeric-owner -C rack -xf " + testdata(t, "state/"+name+".tar.xz"))
				require.NotEmpty(t, directories(m.dir, "raft/snapshots/*"))

				state := "find rack -type f -printf '%p %s %C@\n'"
				m.local("mv rack/format .; echo 999 >rack/format")
				before := m.local(state)
				assert.Contains(t, m.failsWith("SETUP", m.startCommand("up")).Hint, "upgrade meshd")
				assert.Equal(t, before, m.local(state), "a newer format is left untouched")
				m.local("mv format rack")

				m.start("up", "--listen", freeAddr())
				assert.Regexp(t, `core(?s:.*)later`, m.ctl("team", "list"))
				assert.Equal(t, "alice", items[leaseRow](m, "lease", "list")[0].Holder)
				assert.Contains(t, m.ctl("secret", "list"), "api.example.test")
				assert.Contains(t, m.ctl("preview", "list"), "http://8000.")
				assert.Equal(t, "from the image", m.ctl("file", "read", "/etc/origin"))
				assert.Equal(t, "second", m.ctl("file", "read", "/note"))
				m.ctl("env", "restore", "api", "first")
				assert.Equal(t, "first", m.ctl("file", "read", "/note"))
			})
		}
	}
}
