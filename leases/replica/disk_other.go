//go:build !linux

package replica

import (
	"errors"
	"os"
)

const syncData = os.O_SYNC

func preallocate(string, int64) error { return errors.ErrUnsupported }
