//go:build unix

package filetree

import (
	"io/fs"
	"syscall"
)

// Owner is the id of a file's user.
func Owner(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }
