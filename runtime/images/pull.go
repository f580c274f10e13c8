//go:build linux

package images

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/dustin/go-humanize"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Pull fetches an image from its registry, over HTTPS unless that is on loopback.
func (s *Store) Pull(ctx context.Context, name string, login *api.RegistryLogin, progress Progress) (*api.Image, error) {
	stored, err := canonical(name)
	if err != nil {
		return nil, err
	}
	if stored == api.BaseImage || stored == api.BrowserImage {
		err := s.Ensure(ctx, name, nil, progress)
		return &api.Image{Name: stored, Digest: s.Digest(ctx, stored)}, err
	}
	return s.pullAs(ctx, stored, images.Image{Name: stored}, login, progress)
}

func (s *Store) pullAs(ctx context.Context, ref string, image images.Image, login *api.RegistryLogin, progress Progress) (pulled *api.Image, err error) {
	err = s.leased(ctx, func(ctx context.Context) (err error) {
		progress("pulling " + ref)
		if image.Target, err = s.fetch(ctx, ref, login, progress); errors.Is(err, docker.ErrInvalidAuthorization) {
			return fault.New(fault.ImageNotFound, "the registry refused to give %s", ref).Fix("check the name, or run `docker login` where you run meshctl")
		} else if err != nil {
			return fault.New(fault.ImageNotFound, "cannot pull %s: %v", ref, err).Fix("check the name and your `docker login`, or use `meshctl image import`")
		}
		progress("unpacking " + ref)
		pulled, err = s.publish(ctx, image)
		return err
	})
	return pulled, err
}

func (s *Store) fetch(ctx context.Context, ref string, login *api.RegistryLogin, progress Progress) (ocispec.Descriptor, error) {
	named, err := reference.ParseNamed(ref)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	registry, _ := docker.DefaultHost(reference.Domain(named))
	authorizer := docker.NewDockerAuthorizer(docker.WithAuthCreds(func(host string) (string, string, error) {
		// A manifest can point at any host, and the login is for this one.
		if host != registry {
			return "", "", nil
		}
		return login.GetUsername(), login.GetSecret(), nil
	}))
	resolver := docker.NewResolver(docker.ResolverOptions{
		Hosts: docker.ConfigureDefaultRegistries(docker.WithAuthorizer(authorizer), docker.WithPlainHTTP(docker.MatchLocalhost)),
	})
	name, target, err := resolver.Resolve(ctx, ref)
	if err != nil {
		return target, err
	}
	fetcher, err := resolver.Fetcher(ctx, name)
	if err != nil {
		return target, err
	}
	store := s.client.ContentStore()
	var fetched atomic.Uint64
	count := images.HandlerFunc(func(_ context.Context, d ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		progress(fmt.Sprintf("pulling %s: %s so far", ref, humanize.IBytes(fetched.Add(uint64(d.Size)))))
		return nil, nil
	})
	return target, images.Dispatch(ctx, images.Handlers(remotes.FetchHandler(store, fetcher), count, s.children()), nil, target)
}

// children lists the parts of an image for this host's platform, and labels
// each with its own, which is what keeps them from being collected.
func (s *Store) children() images.Handler {
	store, platform := s.client.ContentStore(), platforms.Default()
	return images.SetChildrenLabels(store, images.LimitManifests(images.FilterPlatforms(images.ChildrenHandler(store), platform), platform, 1))
}
