package config

import (
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/gofrs/flock"
	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/statedir"
)

// Format is the version of everything in a state directory.
const Format = 1

// Lock takes a state directory for this process, creating it if need be. One
// that a newer version wrote is refused untouched.
func Lock(dir statedir.Dir) (*flock.Flock, error) {
	marker := dir.Join("format")
	text, err := os.ReadFile(marker)
	fresh := errors.Is(err, fs.ErrNotExist)
	if fresh {
		err = os.MkdirAll(string(dir), 0o700)
	}
	if err != nil {
		return nil, fault.New(fault.Setup, "cannot use the state directory: %v", err).Fix("run with sudo, or choose another --state-dir")
	}
	if format, err := strconv.Atoi(strings.TrimSpace(string(text))); !fresh && (err != nil || format > Format) {
		return nil, fault.New(fault.Setup, "%s holds state of format %.16q, and this meshd reads up to %d", dir, strings.TrimSpace(string(text)), Format).
			Fix("upgrade meshd")
	}
	lock := flock.New(dir.Join("lock"))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fault.New(fault.Setup, "cannot use the state directory: %v", err).Fix("run with sudo, or choose another --state-dir")
	} else if !locked {
		return nil, fault.New(fault.Conflict, "another meshd is running on %s", dir).Fix("stop it with `meshd down`, or give this one its own --state-dir")
	}
	if fresh {
		if err := atomicfile.WriteFile(marker, []byte(strconv.Itoa(Format)+"\n"), 0o600); err != nil {
			return nil, errors.Join(err, lock.Close())
		}
	}
	return lock, nil
}
