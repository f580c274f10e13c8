//go:build linux && cgo

package main

// The guest has to run in images with no libc. A plain `go install` enables
// cgo, and would link it against this machine's.

// #cgo LDFLAGS: -static
import "C"
