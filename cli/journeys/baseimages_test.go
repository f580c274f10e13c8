//go:build linux

package journeys

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
)

func slim() string { return "--base-image=" + filepath.Join(bin, "slim.tar") }
func full() string { return "--base-image=" + filepath.Join(bin, "full.tar") }

// lenders are, for each of those two, a host that has imported it.
var lenders [2]struct {
	once sync.Once
	dir  string
}

// borrowImage gives a new host the image that it is about to import, which would otherwise be half of the tests' time.
// It gets databases of its own, and hard links to the layers, which nothing writes.
func (m *machine) borrowImage(flags []string) {
	for i, flag := range []string{slim(), full()} {
		if _, err := os.Stat(m.dir); err == nil || !slices.Contains(flags, flag) {
			continue
		}
		lenders[i].once.Do(func() {
			lender := unmanaged(m.t, "lender")
			lender.local("meshd up -d --storage=dir --listen " + freeAddr() + " " + flag + "; trap 'meshd down --all' EXIT; meshctl exec --temp true")
			lenders[i].dir = lender.dir
		})
		m.local(`to=$MESHD_STATE_DIR/host; mkdir -m 700 "$MESHD_STATE_DIR" "$to"; cd ` + lenders[i].dir + `/host
			tar -c --exclude=fs --exclude='sha256/*' containerd | tar -x -C "$to"
			cp -al --parents containerd/*/snapshots/*/fs containerd/*/blobs/sha256/* "$to"`)
	}
}
