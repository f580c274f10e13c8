//go:build linux

package images

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/platforms"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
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
		r, layer := io.Pipe()
		written := make(chan error, 1)
		go func() {
			// Each write to the pipe is a round trip to containerd.
			buffered := bufio.NewWriterSize(layer, 1<<20)
			err := cmp.Or(writeLayer(buffered), buffered.Flush())
			layer.CloseWithError(err)
			written <- err
		}()
		top, err := s.storeStream(ctx, r)
		_ = r.Close()
		if failure := <-written; err != nil && failure != nil && !errors.Is(failure, io.ErrClosedPipe) {
			return failure
		} else if err != nil {
			return err
		}
		config.Created, config.RootFS.DiffIDs = new(time.Now()), append(config.RootFS.DiffIDs, top.Digest)
		if len(config.History) > 0 {
			config.History = append(config.History, ocispec.History{Created: config.Created, CreatedBy: "meshctl env export"})
		}
		if len(config.Config.Cmd)+len(config.Config.Entrypoint) == 0 {
			config.Config.Cmd = []string{"/bin/sh"}
		}
		manifest.MediaType, manifest.Layers = ocispec.MediaTypeImageManifest, append(manifest.Layers, top)
		if manifest.Config, err = storeJSON(ctx, store, ocispec.MediaTypeImageConfig, nil, config); err != nil {
			return err
		}
		target, err := storeJSON(ctx, store, ocispec.MediaTypeImageManifest, nil, manifest)
		if err != nil {
			return err
		}
		return archive.Export(ctx, store, w, archive.WithManifest(target, stored))
	})
}
