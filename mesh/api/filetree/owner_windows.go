package filetree

import "io/fs"

// Owner is -1, as every user's id is here. A node has only its own user's rights.
func Owner(fs.FileInfo) int { return -1 }
