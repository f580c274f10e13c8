//go:build linux

package images

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"
)

// Export writes an archive that `docker load` and Import read: a disk's image, with one more layer.
func (s *Store) Export(ctx context.Context, w io.Writer, disk, name string, writeLayer func(io.Writer) error) error {
	stored, err := canonical(name)
	if err != nil {
		return err
	}
	return s.leased(ctx, func(ctx context.Context) error {
		store := s.client.ContentStore()
		pin, err := s.client.ImageService().Get(ctx, pinPrefix+disk)
		if err != nil {
			return err
		}
		manifest, err := images.Manifest(ctx, store, pin.Target, platforms.Default())
		config, configErr := containerd.NewImage(s.client, pin).Spec(ctx)
		if err := errors.Join(err, configErr); err != nil {
			return err
		}
		top, err := s.spool(ctx, writeLayer)
		if err != nil {
			return err
		}
		defer top.file.Close()
		config.Created, config.RootFS.DiffIDs = new(time.Now()), append(config.RootFS.DiffIDs, top.Digest)
		if len(config.History) > 0 {
			config.History = append(config.History, ocispec.History{Created: config.Created, CreatedBy: "meshctl env export"})
		}
		if len(config.Config.Cmd)+len(config.Config.Entrypoint) == 0 {
			config.Config.Cmd = []string{"/bin/sh"}
		}
		manifest.MediaType, manifest.Layers = ocispec.MediaTypeImageManifest, append(manifest.Layers, top.Descriptor)
		if manifest.Config, err = storeJSON(ctx, store, ocispec.MediaTypeImageConfig, nil, config); err != nil {
			return err
		}
		target, err := storeJSON(ctx, store, ocispec.MediaTypeImageManifest, nil, manifest)
		if err != nil {
			return err
		}
		return archive.Export(ctx, withLayer{store, top}, w, archive.WithManifest(target, stored))
	})
}

// spooled is a layer in a file with no name. An archive names a layer by its digest before it holds it, so it cannot be streamed.
type spooled struct {
	ocispec.Descriptor
	file *os.File
}

func (s *Store) spool(ctx context.Context, write func(io.Writer) error) (spooled, error) {
	f, err := os.OpenFile(filepath.Dir(s.base.scratch), os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return spooled{}, err
	}
	defer context.AfterFunc(ctx, func() { _ = f.Close() })()
	digester := digest.Canonical.Digester()
	buffered := bufio.NewWriterSize(io.MultiWriter(f, digester.Hash()), pieceSize)
	err = cmp.Or(write(buffered), buffered.Flush())
	size, seekErr := f.Seek(0, io.SeekCurrent)
	if err := cmp.Or(context.Cause(ctx), err, seekErr); err != nil {
		_ = f.Close()
		return spooled{}, err
	}
	return spooled{ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: digester.Digest(), Size: size}, f}, nil
}

// withLayer is containerd's content, and one more layer.
type withLayer struct {
	content.Store
	top spooled
}

func (s withLayer) ReaderAt(ctx context.Context, d ocispec.Descriptor) (content.ReaderAt, error) {
	if d.Digest == s.top.Digest {
		return blob{io.NewSectionReader(s.top.file, 0, d.Size), io.NopCloser(nil)}, nil
	}
	stored, err := s.Store.ReaderAt(ctx, d)
	if err != nil {
		return nil, err
	}
	return blob{io.NewSectionReader(stored, 0, stored.Size()), stored}, nil
}

type blob struct {
	*io.SectionReader
	io.Closer
}

// Reader is what containerd copies from. Each read of its store is a call, and it would make them 32 KiB at a time.
func (b blob) Reader() io.Reader { return bufio.NewReaderSize(b.SectionReader, pieceSize) }
