package hosting

import (
	"os"
	"path/filepath"
	"time"
)

// reached waits for as long as the home directory has a file named after the step, and says so with another.
func reached(step string) {
	path := filepath.Join(os.Getenv("HOME"), "stop-at-"+step)
	for _, err := os.Stat(path); err == nil; _, err = os.Stat(path) {
		_ = os.WriteFile(path+".reached", nil, 0o600)
		time.Sleep(10 * time.Millisecond)
	}
}
