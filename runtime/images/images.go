//go:build linux

// Package images keeps a host's images in containerd, and pins the one under
// each disk so that its layers stay whatever happens to its name.
package images

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	snapshotter = "overlayfs"
	// Pins are images under a name that no reference can have.
	pinPrefix = "_pin/"
	viewLabel = "containerd.io/gc.ref.snapshot." + snapshotter + "/view"
)

// Progress takes a line that says how a long step is going.
type Progress func(line string)

// Store is one host's images.
type Store struct {
	client  *containerd.Client
	base    base
	copying chan struct{}
	// Peers, if set, lists the hosts to ask for an image before it is built or pulled.
	Peers atomic.Pointer[func() []api.CopiesClient]
}

// NewStore returns the images of a containerd. The base image comes from a file
// or a reference if baseSource names one, and is otherwise built under scratch.
func NewStore(client *containerd.Client, baseSource, scratch string) *Store {
	return &Store{client: client, copying: make(chan struct{}, 1), base: base{source: baseSource, scratch: scratch, lock: make(chan struct{}, 1)}}
}

func (s *Store) context(ctx context.Context) context.Context {
	return namespaces.WithNamespace(ctx, s.client.DefaultNamespace())
}

// leased keeps what f creates from being collected until it has been given a name.
func (s *Store) leased(ctx context.Context, f func(context.Context) error) error {
	ctx, release, err := s.client.WithLease(s.context(ctx))
	if err != nil {
		return err
	}
	return errors.Join(f(ctx), release(context.WithoutCancel(ctx)))
}

// canonical is the name under which an image is stored.
func canonical(name string) (string, error) {
	if name == "" || name == api.BaseImage || name == api.BrowserImage {
		return cmp.Or(name, api.BaseImage), nil
	}
	ref, err := reference.ParseDockerRef(name)
	if err != nil {
		return "", fault.New(fault.Invalid, "%.200q is not an image name", name).Fix("write it in lower case, as [REGISTRY/]NAME[:TAG]")
	}
	return ref.String(), nil
}

// CheckName says whether name could be an image's.
func CheckName(name string) error {
	_, err := canonical(name)
	return err
}

func (s *Store) describe(ctx context.Context, image images.Image) *api.Image {
	name := image.Name
	if ref, err := reference.ParseNamed(name); err == nil {
		name = reference.FamiliarString(ref)
	}
	size, _ := containerd.NewImage(s.client, image).Size(ctx)
	return &api.Image{Name: name, Digest: image.Target.Digest.String(), SizeBytes: size}
}

// List returns the images that have names.
func (s *Store) List(ctx context.Context) ([]*api.Image, error) {
	ctx = s.context(ctx)
	all, err := s.client.ImageService().List(ctx)
	var list []*api.Image
	for _, image := range all {
		if !strings.HasPrefix(image.Name, "_") {
			list = append(list, s.describe(ctx, image))
		}
	}
	return list, err
}

// Remove drops a name, and the layers too unless a disk pins them.
func (s *Store) Remove(ctx context.Context, name string) error {
	stored, err := canonical(name)
	if err != nil {
		return err
	}
	err = s.client.ImageService().Delete(s.context(ctx), stored, images.SynchronousDelete())
	if errdefs.IsNotFound(err) {
		return fault.New(fault.ImageNotFound, "this host has no image %s", name).Fix("see `meshctl image list`")
	}
	return err
}

// Digest is what a name stands for now, or empty if the host lacks it.
func (s *Store) Digest(ctx context.Context, name string) string {
	stored, _ := canonical(name)
	image, err := s.client.ImageService().Get(s.context(ctx), stored)
	if err != nil || stored == api.BaseImage && !s.base.current(image) {
		return ""
	}
	return image.Target.Digest.String()
}

// Ensure builds, imports or pulls an image that the host lacks.
func (s *Store) Ensure(ctx context.Context, name string, login *api.RegistryLogin, progress Progress) error {
	stored, err := canonical(name)
	switch {
	case err != nil || s.Digest(ctx, name) != "":
		return err
	case (stored != api.BaseImage || !s.HasBaseSource()) && s.askPeers(ctx, stored, progress):
		return nil
	case stored == api.BaseImage || stored == api.BrowserImage:
		return s.makeOwn(ctx, stored, progress)
	}
	_, err = s.Pull(ctx, name, login, progress)
	return err
}

// publish unpacks an image and only then names it, so that a name always stands for a usable one.
func (s *Store) publish(ctx context.Context, image images.Image) (*api.Image, error) {
	if err := containerd.NewImage(s.client, image).Unpack(ctx, snapshotter); err != nil {
		return nil, fault.New(fault.Invalid, "cannot unpack %s: %v", image.Name, err).Fix("check that it is a Linux image for this host's processor")
	}
	_, err := s.client.ImageService().Create(ctx, image)
	if errdefs.IsAlreadyExists(err) {
		_, err = s.client.ImageService().Update(ctx, image)
	}
	return s.describe(ctx, image), err
}

// Pin ties a disk to what a name stands for now, and returns its digest.
func (s *Store) Pin(ctx context.Context, disk, name string) (digest string, err error) {
	stored, err := canonical(name)
	if err != nil {
		return "", err
	}
	return s.pin(ctx, disk, stored)
}

// PinLike ties a disk to another's image.
func (s *Store) PinLike(ctx context.Context, disk, other string) error {
	pin, err := s.client.ImageService().Get(s.context(ctx), pinPrefix+other)
	if err == nil {
		pin.Name = pinPrefix + disk
		_, err = s.client.ImageService().Create(s.context(ctx), pin)
	}
	return err
}

func (s *Store) pin(ctx context.Context, disk, stored string) (digest string, err error) {
	ctx = s.context(ctx)
	image, err := s.client.GetImage(ctx, stored)
	if err != nil {
		return "", err
	}
	layers, err := image.RootFS(ctx)
	if err != nil {
		return "", err
	}
	chain := identity.ChainID(layers).String()
	view := "view-" + chain
	// The pin comes first: it is what keeps the view from being collected.
	pin := images.Image{Name: pinPrefix + disk, Target: image.Target(), Labels: map[string]string{viewLabel: view}}
	if _, err := s.client.ImageService().Create(ctx, pin); err != nil {
		return "", err
	}
	if _, err := s.client.SnapshotService(snapshotter).View(ctx, view, chain); err != nil && !errdefs.IsAlreadyExists(err) {
		return "", err
	}
	return image.Target().Digest.String(), nil
}

// Unpin undoes Pin, if that was done.
func (s *Store) Unpin(ctx context.Context, disk string) error {
	if err := s.client.ImageService().Delete(s.context(ctx), pinPrefix+disk); !errdefs.IsNotFound(err) {
		return err
	}
	return nil
}

// Pinned lists the disks that have a pin.
func (s *Store) Pinned(ctx context.Context) ([]string, error) {
	all, err := s.client.ImageService().List(s.context(ctx))
	var disks []string
	for _, image := range all {
		if disk, ok := strings.CutPrefix(image.Name, pinPrefix); ok {
			disks = append(disks, disk)
		}
	}
	return disks, err
}

// Layers returns the directories of a disk's image, topmost first, and its settings.
func (s *Store) Layers(ctx context.Context, disk string) ([]string, ocispec.ImageConfig, error) {
	ctx = s.context(ctx)
	image, err := s.client.GetImage(ctx, pinPrefix+disk)
	if err != nil {
		return nil, ocispec.ImageConfig{}, err
	}
	spec, err := image.Spec(ctx)
	if err != nil {
		return nil, spec.Config, err
	}
	mounts, err := s.client.SnapshotService(snapshotter).Mounts(ctx, image.Labels()[viewLabel])
	if err != nil {
		return nil, spec.Config, err
	}
	return lowerDirs(mounts[0]), spec.Config, nil
}

func lowerDirs(m mount.Mount) []string {
	const option = "lowerdir="
	if i := slices.IndexFunc(m.Options, func(o string) bool { return strings.HasPrefix(o, option) }); i >= 0 {
		return strings.Split(m.Options[i][len(option):], ":")
	}
	// An image of one layer is a bind mount.
	return []string{m.Source}
}
