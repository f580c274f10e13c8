package daemon

import "time"

// now is the node's wall clock. The fault test builds meshd with a skewed one in this file's place.
var now = time.Now
