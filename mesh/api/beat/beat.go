// Package beat times a node's periodic work so that it falls together. Waking costs an idle process more than most of that work does.
package beat

import "time"

var first = time.Now()

// Next returns a channel that receives at the next multiple of a period, which should itself be a multiple of 250 ms.
func Next(period time.Duration) <-chan time.Time {
	return time.After(period - time.Since(first)%period)
}
