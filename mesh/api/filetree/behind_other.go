//go:build !linux

package filetree

import "os"

func startWriting(*os.File) {}
