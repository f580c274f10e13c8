//go:build !linux

package filetree

import "os"

func startWriting(*os.File) {}

func createAs(int, int) (undo func()) { return func() {} }
