// Package identity holds a node's keys. The signing key is the node: its id is
// derived from it, and every connection proves it.
package identity

import (
	"crypto/ecdh"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io/fs"
	"os"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/peer"
	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

const seedSize = 32

// Identity is the keys that one seed gives.
type Identity struct {
	ID   string
	Key  crypto.PrivKey
	Seal *ecdh.PrivateKey
}

// Load reads the seed at path, creating it on first use.
func Load(path string) (*Identity, error) {
	seed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		seed = make([]byte, seedSize)
		_, _ = rand.Read(seed)
		err = atomicfile.WriteFile(path, seed, 0o600)
	}
	if err != nil {
		return nil, err
	}
	if len(seed) != seedSize {
		return nil, fault.New(fault.Setup, "the node's key %s is damaged", path).
			Fix("restore it from a backup, or join again with an empty state directory")
	}
	keys, err := hkdf.Key(sha256.New, seed, nil, "meshd node keys", 2*seedSize)
	if err != nil {
		return nil, err
	}
	key, err := crypto.UnmarshalEd25519PrivateKey(ed25519.NewKeyFromSeed(keys[:seedSize]))
	if err != nil {
		return nil, err
	}
	id, err := peer.IDFromPrivateKey(key)
	if err != nil {
		return nil, err
	}
	seal, err := ecdh.X25519().NewPrivateKey(keys[seedSize:])
	return &Identity{ID: id.String(), Key: key, Seal: seal}, err
}
