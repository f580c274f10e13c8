package layout

import (
	"errors"
	"os"
)

// SyncDir makes a directory's entries survive a power cut.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
