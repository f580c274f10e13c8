//go:build linux

package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/images"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/images/debian"
)

// sourceLabel records what --base-image was when the base image was made from it.
const sourceLabel = "meshd.base-source"

// base is where the default image comes from.
type base struct {
	// source is a file's absolute path, a reference, or empty.
	source  string
	scratch string
	lock    chan struct{}
	// latest is the progress of whoever holds the lock.
	latest atomic.Pointer[string]
}

// stamp changes when the source does. It is empty for a file that has gone.
func (b *base) stamp() string {
	if b.source == "" || b.source[0] != '/' {
		return b.source
	}
	info, err := os.Stat(b.source)
	if err != nil {
		return ""
	}
	return fmt.Sprint(b.source, " ", info.Size(), " ", info.ModTime().UnixNano())
}

// current is also true of an image that was imported by hand, which has no label.
func (b *base) current(image images.Image) bool {
	made, stamped := image.Labels[sourceLabel]
	stamp := b.stamp()
	return !stamped || stamp == "" || made == stamp
}

// HasBaseSource reports whether the base image can be had without building it.
func (s *Store) HasBaseSource() bool { return s.base.source != "" }

// makeOwn makes the base or the browser image once, however many ask at a time.
func (s *Store) makeOwn(ctx context.Context, name string, progress Progress) error {
	for locked := false; !locked; {
		select {
		case s.base.lock <- struct{}{}:
			locked = true
		case <-time.After(250 * time.Millisecond):
			if line := s.base.latest.Load(); line != nil {
				progress(*line)
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	defer func() { <-s.base.lock }()
	if s.Digest(ctx, name) != "" {
		return nil
	}
	return s.load(ctx, name, func(line string) {
		s.base.latest.Store(&line)
		progress(line)
	})
}

func (s *Store) load(ctx context.Context, name string, progress Progress) error {
	source, labels, packages := s.base.source, map[string]string{sourceLabel: s.base.stamp()}, debian.BasePackages
	if name == api.BrowserImage {
		source, packages = "", slices.Concat(packages, debian.BrowserPackages)
	}
	var tarball io.ReadCloser
	switch {
	case source == "":
		labels[sourceLabel] = "built"
		r, w := io.Pipe()
		go func() {
			w.CloseWithError(debian.Build(ctx, packages, s.base.scratch, w, func(line string) {
				progress("building the " + name + " image, once: " + line)
			}))
			progress("unpacking the " + name + " image")
		}()
		tarball = r
	case source[0] == '/':
		progress("importing the base image from " + source)
		f, err := os.Open(source)
		if err != nil {
			return err
		}
		tarball = f
	default:
		ref, err := canonical(source)
		if err == nil {
			_, err = s.pullAs(ctx, ref, images.Image{Name: api.BaseImage, Labels: labels}, nil, progress)
		}
		return err
	}
	_, err := s.importAs(ctx, tarball, name, "", labels)
	return errors.Join(err, tarball.Close())
}
