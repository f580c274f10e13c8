// Package cli holds the four programs, and the tests of the whole.
package cli
