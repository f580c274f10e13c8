package daemon

import (
	"os"
	"time"
)

var skew, _ = time.ParseDuration(os.Getenv("MESHD_TEST_SKEW"))

func now() time.Time { return time.Now().Add(skew) }
