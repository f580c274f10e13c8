//go:build linux

package hosting

// reached marks a step of a move. Tests build meshd with another version of this file, which can stop there.
func reached(string) {}
