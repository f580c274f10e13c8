//go:build linux

package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/errdefs"
	"github.com/dustin/go-humanize"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/vault"
)

const pieceSize = 1 << 20

// withDigest returns any of the records of an image.
func (s *Store) withDigest(ctx context.Context, wanted string) (images.Image, error) {
	found, err := s.client.ImageService().List(s.context(ctx), fmt.Sprintf("target.digest==%q", wanted))
	if len(found) == 0 {
		return images.Image{}, cmp.Or(err, error(errdefs.ErrNotFound))
	}
	return found[0], nil
}

// Find answers another host's question. If this one is making the base image, it waits for that.
func (s *Store) Find(ctx context.Context, q *api.ImageQuery) (*api.ImagePart, error) {
	if q.GetArchitecture() != runtime.GOARCH {
		return nil, fault.New(fault.Unsupported, "one host is %s and the other %.16s, so they cannot run the same programs", runtime.GOARCH, q.GetArchitecture()).Fix("choose another host")
	}
	if q.GetName() == api.BaseImage || q.GetName() == api.BrowserImage {
		select {
		case s.base.lock <- struct{}{}:
			<-s.base.lock
		case <-ctx.Done():
		}
	}
	wanted := q.GetDigest()
	if wanted == "" {
		wanted = s.Digest(ctx, q.GetName())
	}
	image, err := s.withDigest(ctx, wanted)
	if err != nil {
		return nil, fault.New(fault.ImageNotFound, "the host does not have the image")
	}
	return &api.ImagePart{MediaType: image.Target.MediaType, Digest: image.Target.Digest.String(), Size: image.Target.Size}, nil
}

// Send streams a part of an image.
func (s *Store) Send(ctx context.Context, part *api.ImagePart, send func(*api.Chunks) error) error {
	blob, err := s.client.ContentStore().ReaderAt(s.context(ctx), ocispec.Descriptor{Digest: digest.Digest(part.GetDigest())})
	if err != nil {
		return fault.New(fault.ImageNotFound, "the host does not have a part of the image: %v", err)
	}
	defer blob.Close()
	piece := make([]byte, pieceSize)
	for at := max(0, part.GetOffset()); at < blob.Size(); at += pieceSize {
		n, err := blob.ReadAt(piece[:min(pieceSize, blob.Size()-at)], at)
		if err == nil || errors.Is(err, io.EOF) {
			err = send(&api.Chunks{Items: [][]byte{vault.Compress(piece[:n])}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// askPeers reports whether it has got an image from another host.
func (s *Store) askPeers(ctx context.Context, stored string, progress Progress) bool {
	peers := s.Peers.Load()
	if peers == nil {
		return false
	}
	patience := 5 * time.Second
	if stored == api.BaseImage || stored == api.BrowserImage {
		// Long enough for a peer to finish building it.
		patience = 15 * time.Minute
	}
	for _, peer := range (*peers)() {
		asking, cancel := context.WithTimeout(ctx, patience)
		part, err := peer.FindImage(asking, &api.ImageQuery{Name: stored, Architecture: runtime.GOARCH})
		if cancel(); err != nil {
			continue
		}
		// A label makes it give way to a --base-image that comes later.
		if err = s.copyFrom(ctx, peer, part, images.Image{Name: stored, Labels: map[string]string{sourceLabel: "peer"}}, progress); err == nil {
			return true
		}
		slog.Warn("cannot get an image from another host", "image", stored, "error", err)
	}
	return false
}

// PinFrom ties a disk to the image with a digest, which it gets from a peer if this host lacks it.
func (s *Store) PinFrom(ctx context.Context, disk, wanted string, peer api.CopiesClient, progress Progress) error {
	if err := s.Unpin(ctx, disk); err != nil {
		return err
	}
	part, err := peer.FindImage(ctx, &api.ImageQuery{Digest: wanted, Architecture: runtime.GOARCH})
	if err != nil {
		return err
	}
	if part.GetDigest() != wanted {
		return fault.New(fault.Corrupt, "a host has offered another image than was asked for")
	}
	// One at a time, so that the second of two workspaces finds the first one's image.
	select {
	case s.copying <- struct{}{}:
		defer func() { <-s.copying }()
	case <-ctx.Done():
		return ctx.Err()
	}
	image, err := s.withDigest(ctx, wanted)
	if err != nil {
		image = images.Image{Name: "_copy/" + disk}
		defer func() { _ = s.client.ImageService().Delete(s.context(context.WithoutCancel(ctx)), image.Name) }()
		if err := s.copyFrom(ctx, peer, part, image, progress); err != nil {
			return err
		}
	}
	_, err = s.pin(ctx, disk, image.Name)
	return err
}

// copyFrom relies on containerd to check each part against its digest.
func (s *Store) copyFrom(ctx context.Context, peer api.CopiesClient, part *api.ImagePart, image images.Image, progress Progress) error {
	image.Target = ocispec.Descriptor{MediaType: part.GetMediaType(), Digest: digest.Digest(part.GetDigest()), Size: part.GetSize()}
	// This lease stays after a failure, and keeps what has come for the next attempt.
	lease := leases.Lease{ID: "copy-" + strings.TrimPrefix(part.GetDigest(), "sha256:")}
	if _, err := s.client.LeasesService().Create(s.context(ctx), leases.WithID(lease.ID), leases.WithExpiration(24*time.Hour)); err != nil && !errdefs.IsAlreadyExists(err) {
		return err
	}
	ctx = leases.WithLease(s.context(ctx), lease.ID)
	fetch := images.HandlerFunc(func(ctx context.Context, d ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		return nil, s.copyPart(ctx, peer, d, progress)
	})
	if err := images.Walk(ctx, images.Handlers(fetch, s.children()), image.Target); err != nil {
		return err
	}
	progress("unpacking the image")
	if _, err := s.publish(ctx, image); err != nil {
		return err
	}
	_ = s.client.LeasesService().Delete(ctx, lease)
	return nil
}

func (s *Store) copyPart(ctx context.Context, peer api.CopiesClient, d ocispec.Descriptor, progress Progress) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w, err := content.OpenWriter(ctx, s.client.ContentStore(), content.WithRef("copy-"+d.Digest.String()), content.WithDescriptor(d))
	if errdefs.IsAlreadyExists(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer w.Close()
	status, err := w.Status()
	if err != nil {
		return err
	}
	pieces, err := peer.ReadImage(ctx, &api.ImagePart{Digest: d.Digest.String(), Offset: status.Offset})
	for at := status.Offset; err == nil && at < d.Size; {
		var reply *api.Chunks
		var piece []byte
		if reply, err = pieces.Recv(); err == nil {
			piece, err = vault.Expand(slices.Concat(reply.GetItems()...))
		}
		if err == nil {
			_, err = w.Write(piece)
		}
		if at += int64(len(piece)); at%(64*pieceSize) == 0 {
			progress(fmt.Sprintf("copying the image from another host: %s of %s", humanize.IBytes(uint64(at)), humanize.IBytes(uint64(d.Size))))
		}
	}
	if err != nil {
		return err
	}
	if err := w.Commit(ctx, d.Size, d.Digest); err != nil && !errdefs.IsAlreadyExists(err) {
		return errors.Join(fault.New(fault.Corrupt, "a part of the image does not match its digest: %v", err), s.client.ContentStore().Abort(ctx, status.Ref))
	}
	return nil
}
