//go:build linux

package images

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"runtime"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Import reads a `docker save` or OCI archive, or a tarball of a root file
// system, compressed or not. An image is called name if that is given, else
// what the archive calls it, else fallback.
func (s *Store) Import(ctx context.Context, r io.Reader, name, fallback string) ([]*api.Image, error) {
	return s.importAs(ctx, r, name, fallback, nil)
}

func (s *Store) importAs(ctx context.Context, r io.Reader, name, fallback string, labels map[string]string) (imported []*api.Image, err error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	err = s.leased(ctx, func(ctx context.Context) error {
		targets, err := s.ingest(ctx, r)
		if err != nil {
			return err
		}
		if name != "" && len(targets) > 1 {
			return fault.New(fault.Invalid, "the archive holds %d images, which cannot share a name", len(targets)).Fix("import it without one")
		}
		for _, target := range targets {
			image := images.Image{Target: target, Labels: labels}
			if image.Name, err = chooseName(name, target.Annotations[images.AnnotationImageName], fallback); err != nil {
				return err
			}
			described, err := s.publish(ctx, image)
			if err != nil {
				return err
			}
			imported = append(imported, described)
		}
		return nil
	})
	return imported, err
}

func chooseName(given, own, fallback string) (string, error) {
	if given != "" {
		return canonical(given)
	}
	// Only asking for it by name replaces the image that everyone gets by default.
	for _, name := range []string{own, fallback} {
		if stored, err := canonical(name); err == nil && stored != api.BaseImage {
			return stored, nil
		}
	}
	return "", fault.New(fault.Invalid, "the image needs a name").Fix("give one with --name")
}

// ingest stores an archive's content, and returns its images.
func (s *Store) ingest(ctx context.Context, r io.Reader) ([]ocispec.Descriptor, error) {
	store := s.client.ContentStore()
	blob, err := s.storeStream(ctx, r)
	if err != nil {
		return nil, err
	}
	stored, err := store.ReaderAt(ctx, blob)
	if err != nil {
		return nil, err
	}
	defer stored.Close()
	isRoot, err := isRootFS(io.NewSectionReader(stored, 0, blob.Size))
	if err != nil {
		return nil, err
	}
	if isRoot {
		manifest, err := s.wrapLayer(ctx, blob)
		return []ocispec.Descriptor{manifest}, err
	}
	index, err := archive.ImportIndex(ctx, store, content.NewReader(stored))
	if err != nil {
		return nil, fault.New(fault.Invalid, "cannot read the image archive: %v", err).Fix("make it again with `docker save`")
	}
	targets, err := images.Children(ctx, store, index)
	if err != nil {
		return nil, err
	}
	return targets, images.Walk(ctx, s.children(), targets...)
}

func (s *Store) storeStream(ctx context.Context, r io.Reader) (ocispec.Descriptor, error) {
	blob := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer}
	plain, err := compression.DecompressStream(r)
	if err != nil {
		return blob, err
	}
	defer plain.Close()
	w, err := content.OpenWriter(ctx, s.client.ContentStore(), content.WithRef(api.NewID("import")))
	if err != nil {
		return blob, err
	}
	defer w.Close()
	if blob.Size, err = content.CopyReader(w, plain); err != nil {
		return blob, err
	}
	if err := w.Commit(ctx, blob.Size, ""); err != nil && !errdefs.IsAlreadyExists(err) {
		return blob, err
	}
	blob.Digest = w.Digest()
	return blob, nil
}

// isRootFS tells a root file system from an archive of images.
func isRootFS(r io.Reader) (bool, error) {
	entries := tar.NewReader(r)
	for n, isRoot := 0, true; ; n++ {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) && n > 0 {
			return isRoot, nil
		} else if err != nil {
			return false, fault.New(fault.Invalid, "the file is not a whole tar archive: %v", err).
				Fix("give the output of `docker save`, or a tarball of a root file system, plain or compressed with gzip or zstd")
		}
		switch path.Clean("/" + header.Name) {
		case "/bin", "/etc", "/usr":
			return true, nil
		case "/manifest.json", "/" + ocispec.ImageLayoutFile:
			isRoot = false
		}
	}
}

// wrapLayer makes an image of one layer.
func (s *Store) wrapLayer(ctx context.Context, layer ocispec.Descriptor) (ocispec.Descriptor, error) {
	config, err := storeJSON(ctx, s.client.ContentStore(), ocispec.MediaTypeImageConfig, nil, ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{layer.Digest}},
	})
	if err != nil {
		return config, err
	}
	refs := map[string]string{"containerd.io/gc.ref.content.config": config.Digest.String(), "containerd.io/gc.ref.content.l.0": layer.Digest.String()}
	return storeJSON(ctx, s.client.ContentStore(), ocispec.MediaTypeImageManifest, refs, ocispec.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest, Config: config, Layers: []ocispec.Descriptor{layer},
	})
}

func storeJSON[T ocispec.Image | ocispec.Manifest](ctx context.Context, store content.Store, mediaType string, labels map[string]string, value T) (ocispec.Descriptor, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	return desc, content.WriteBlob(ctx, store, desc.Digest.String(), bytes.NewReader(data), desc, content.WithLabels(labels))
}
