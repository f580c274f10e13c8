//go:build !linux

package replica

import "errors"

func preallocate(string, int64) error { return errors.ErrUnsupported }
