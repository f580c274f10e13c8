package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/docker/cli/cli/config"

	"github.com/meshd-project/meshd/mesh/api"
)

// registryOf agrees with the host's parser wherever that finds one.
// That parser compiles its patterns at start-up, which would add a millisecond to each command.
func registryOf(image string) string {
	first, _, found := strings.Cut(image, "/")
	if found && first != "index.docker.io" && (first == "localhost" || strings.ContainsAny(first, ".:") || strings.ToLower(first) != first) {
		return first
	}
	return "docker.io"
}

// storedLogin returns what `docker login` has stored for an image's registry, or nil.
func storedLogin(image string) *api.RegistryLogin {
	if image == "" || image == api.BaseImage || image == api.BrowserImage {
		return nil
	}
	registry := registryOf(image)
	if registry == "docker.io" {
		// Docker files its own registry's login under this key.
		registry = "https://index.docker.io/v1/"
	}
	// With no login, a pull that needs one fails and says so.
	auth, _ := config.LoadDefaultConfigFile(io.Discard).GetAuthConfig(registry)
	if auth.IdentityToken != "" {
		auth.Username = ""
	}
	return &api.RegistryLogin{Username: auth.Username, Secret: cmp.Or(auth.IdentityToken, auth.Password)}
}

// Images is one host's images.
type Images struct {
	api  api.ImagesClient
	node string
}

// Images binds to a host. The empty name is the one that a new workspace would go to.
func (c *Client) Images(node string) Images { return Images{api.NewImagesClient(c.conn), node} }

// List returns the host's images.
func (i Images) List(ctx context.Context) (*api.ImageList, error) {
	return i.api.List(api.HeaderNode.Set(ctx, i.node), Empty)
}

// Remove drops an image's name.
func (i Images) Remove(ctx context.Context, name string) error {
	_, err := i.api.Remove(api.HeaderNode.Set(ctx, i.node), &api.Image{Name: name})
	return err
}

// Pull has the host fetch an image, with this user's Docker login for its registry.
func (i Images) Pull(ctx context.Context, name string, progress func(string)) (pulled *api.ImageList, err error) {
	events, err := i.api.Pull(api.HeaderNode.Set(ctx, i.node), &api.PullRequest{Name: name, Login: storedLogin(name)})
	if err != nil {
		return nil, err
	}
	err = api.Each(events, func(event *api.ImageEvent) error {
		if pulled = event.GetDone(); pulled == nil {
			progress(event.GetProgress())
		}
		return nil
	})
	return pulled, err
}

// Import sends the host an archive. See api.ImportChunk for the names.
func (i Images) Import(ctx context.Context, archive io.Reader, name, fallback string) (*api.ImageList, error) {
	ctx, cancel := context.WithCancel(api.HeaderNode.Set(ctx, i.node))
	defer cancel()
	stream, err := i.api.Import(ctx)
	if err != nil {
		return nil, err
	}
	for buffer, more := make([]byte, 1<<20), true; more; {
		n, err := io.ReadFull(archive, buffer)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, err
		}
		// When a send fails, the reason comes with the reply.
		more = stream.Send(&api.ImportChunk{Name: name, FallbackName: fallback, Data: buffer[:n]}) == nil && err == nil
	}
	return stream.CloseAndRecv()
}
