// Package userfile changes files that belong to the user and to other programs.
package userfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Read returns a file's content, which is empty if there is no file.
func Read(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// Write replaces a file's content atomically. It keeps a symlink to the file, and its mode. A new one is the user's alone.
func Write(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return Replace(path, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// CheckKind refuses a destination that is there and is neither a file nor of one more kind. A device or a pipe would be replaced, not written to.
func CheckKind(path string, allowed fs.FileMode) error {
	if info, err := os.Stat(path); err == nil && info.Mode().Type()&^allowed != 0 {
		return fault.New(fault.Invalid, "%s is not a regular file", path).Fix("give the name of a file")
	}
	return nil
}

// Replace is Write for content that comes as a stream, into a directory that exists.
func Replace(path string, fill func(io.Writer) error) error {
	if err := CheckKind(path, 0); err != nil {
		return err
	}
	const maxLinks = 40
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if dir, _ := filepath.EvalSymlinks(filepath.Dir(path)); !filepath.IsAbs(target) {
			target = filepath.Join(dir, target)
		}
		path = target
	}
	mode := fs.FileMode(0o600)
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode().Perm()
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".meshd-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	if err := errors.Join(fill(f), f.Chmod(mode), f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}
