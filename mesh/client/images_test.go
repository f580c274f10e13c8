package client

import (
	"testing"

	"github.com/distribution/reference"
	"github.com/stretchr/testify/assert"
)

// If the two differed, one registry would get another's login. Where the host finds no registry, it uses no login.
func FuzzTheRegistryIsTheOneThatTheHostAsks(f *testing.F) {
	for _, registry := range []string{
		"", "team/", "docker.io/", "index.docker.io/", "INDEX.docker.io/", "registry.example.test/a/", "localhost/", "localhost:5000/", "rack:5000/", "Rack/", "[::1]:5000/", "a_b.c/",
	} {
		for _, name := range []string{"debian", "node.js:22.1", "localhost:5000", "api@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"} {
			f.Add(registry + name)
		}
	}
	f.Fuzz(func(t *testing.T, image string) {
		if named, err := reference.ParseDockerRef(image); err == nil {
			if named, err = reference.ParseNamed(named.String()); err == nil && reference.Domain(named) != "" {
				assert.Equal(t, reference.Domain(named), registryOf(image), image)
			}
		}
	})
}
