//go:build linux

package guest

import (
	"runtime"
	"sync"
)

const maxCores = 4

// cores keeps the guest on one core until its calls can use more. Waking a second thread adds a tenth to a short call.
type cores struct {
	most int

	mu     sync.Mutex
	wanted int
}

func newCores() *cores { return &cores{most: min(runtime.GOMAXPROCS(1), maxCores)} }

// want adds to, or takes from, the number of cores that the calls under way could use.
func (c *cores) want(more int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Each change stops the world, so there are only two settings.
	if c.wanted += more; c.wanted > 1 {
		runtime.GOMAXPROCS(c.most)
	} else {
		runtime.GOMAXPROCS(1)
	}
}
