//go:build linux

// Package trees turns a disk's files into a manifest and chunks, and back. It is
// the one form in which files are checkpointed without btrfs, sent to another
// host, and exported. Neither a workspace's files nor a peer's manifest is trusted.
package trees

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/layout"
	"github.com/meshd-project/meshd/runtime/vault"
)

const (
	// A chunk is about 2 to the power of these. A manifest's are smaller, since a change to a file changes a few bytes of it.
	fileBits, manifestBits = 16, 13
	maxFileChunk           = 4 << fileBits
	maxDepth               = 1000
	maxEntries             = 5_000_000
	maxManifest            = 1 << 30
)

// Manifest is every entry of a tree, parents first.
type Manifest []*api.TreeEntry

// gear is fixed, so that every host cuts the same bytes in the same places.
var gear = sync.OnceValue(func() (table *[256]uint64) {
	table = new([256]uint64)
	for i := range table {
		sum := sha256.Sum256([]byte{byte(i)})
		table[i] = binary.LittleEndian.Uint64(sum[:])
	}
	return table
})

// cut is the length of data's first chunk. The content decides, so an insertion changes only the chunks around it.
func cut(data []byte, bits int) int {
	shortest, table := 1<<(bits-1), gear()
	data = data[:min(len(data), 4<<bits)]
	var rolling uint64
	for i := shortest; i < len(data); i++ {
		if rolling = rolling<<1 + table[data[i]]; rolling>>(65-bits) == 0 {
			return i + 1
		}
	}
	return len(data)
}

// Store puts the manifest into a vault, and returns its root.
func (m Manifest) Store(v *vault.Vault) (root []byte, err error) {
	var encoded, list []byte
	for _, e := range m {
		encoded = protowire.AppendVarint(encoded, uint64(proto.Size(e)))
		if encoded, err = (proto.MarshalOptions{Deterministic: true}).MarshalAppend(encoded, e); err != nil {
			return nil, err
		}
	}
	if len(encoded) > maxManifest/2 {
		return nil, errTooMany
	}
	for len(encoded) > 0 {
		n := cut(encoded, manifestBits)
		h, err := v.Put(encoded[:n])
		if err != nil {
			return nil, err
		}
		encoded, list = encoded[n:], append(list, h[:]...)
	}
	h, err := v.Put(list)
	return h[:], err
}

var errTooMany = fault.New(fault.TooLarge, "a checkpoint can have %d files, %d directories deep, with %d MiB of paths and hashes", maxEntries, maxDepth, maxManifest/2>>20).Fix("delete some")

// Parts lists the chunks that the manifest itself is in.
func Parts(v *vault.Vault, root []byte) (parts []vault.Hash, _ error) {
	list, err := v.Get(vault.HashOf(root))
	for h := range slices.Chunk(list, sha256.Size) {
		parts = append(parts, vault.HashOf(h))
	}
	return parts, err
}

// Load reads a manifest, and checks that it describes a tree and nothing outside one.
func Load(v *vault.Vault, root []byte) (m Manifest, _ error) {
	parts, err := Parts(v, root)
	var encoded []byte
	for _, h := range parts {
		var part []byte
		if part, err = v.Get(h); err != nil || len(encoded) > maxManifest {
			return nil, cmp.Or(err, error(errTooMany))
		}
		encoded = append(encoded, part...)
	}
	for err == nil && len(encoded) > 0 {
		raw, n := protowire.ConsumeBytes(encoded)
		e := &api.TreeEntry{}
		if n < 0 || proto.Unmarshal(raw, e) != nil || len(m) >= maxEntries {
			return nil, malformed(nil, "cannot be read")
		}
		m, encoded = append(m, e), encoded[n:]
	}
	if err != nil {
		return nil, err
	}
	return m, m.check()
}

func malformed(path []byte, why string) error {
	return fault.New(fault.Corrupt, "a checkpoint's entry %.200q %s", path, why)
}

func split(path []byte) (parent, name []byte) {
	i := bytes.LastIndexByte(path, '/')
	return path[:max(i, 0)], path[i+1:]
}

// check is what lets Apply work from directory to directory, following nothing.
func (m Manifest) check() error {
	if len(m) == 0 || len(m[0].GetPath()) > 0 || m[0].GetKind() != api.TreeEntry_KIND_DIRECTORY {
		return malformed(nil, "is not a root")
	}
	seen, open := map[string]api.TreeEntry_Kind{}, [][]byte{nil}
	for i, e := range m {
		path := e.GetPath()
		parent, name := split(path)
		for len(open) > 0 && !bytes.Equal(open[len(open)-1], parent) {
			open = open[:len(open)-1]
		}
		_, repeated := seen[string(path)]
		linked, known := seen[string(e.GetTarget())]
		switch {
		case e.GetUid() >= layout.IDCount || e.GetGid() >= layout.IDCount || api.TreeEntry_Kind_name[int32(e.GetKind())] == "":
			return malformed(path, "has an owner or a kind that no workspace has")
		case i == 0:
			continue
		case repeated || len(open) == 0 || len(open) > maxDepth || len(name) == 0 || path[0] == '/' || string(name) == "." || string(name) == "..":
			return malformed(path, "is not directly inside an earlier directory")
		case e.GetKind() == api.TreeEntry_KIND_HARD_LINK && (!known || linked == api.TreeEntry_KIND_DIRECTORY):
			return malformed(path, "links to no earlier file")
		case slices.ContainsFunc(e.GetExtents(), func(x *api.TreeEntry_Extent) bool { return x.GetSize() <= 0 || x.GetSize() > 1<<60 }):
			return malformed(path, "has an impossible size")
		case e.GetKind() == api.TreeEntry_KIND_DIRECTORY:
			open = append(open, path)
		}
		seen[string(path)] = e.GetKind()
	}
	return nil
}

// Chunks visits the chunks of every file, each with where it is.
func (m Manifest) Chunks(visit func(h vault.Hash, e *api.TreeEntry, offset, size int64)) {
	for _, e := range m {
		var offset int64
		for _, x := range e.GetExtents() {
			if len(x.GetHash()) > 0 {
				visit(vault.HashOf(x.GetHash()), e, offset, x.GetSize())
			}
			offset += x.GetSize()
		}
	}
}

// Size is how many bytes the files hold, holes aside.
func (m Manifest) Size() (total int64) {
	m.Chunks(func(_ vault.Hash, _ *api.TreeEntry, _, size int64) { total += size })
	return total
}

// Length is Size with the holes, or a good deal more than any disk holds.
func (m Manifest) Length() (total int64) {
	const most = 1 << 60
	for _, e := range m {
		for _, x := range e.GetExtents() {
			total = min(total+min(x.GetSize(), most), most)
		}
	}
	return total
}

func (m Manifest) byPath() map[string]*api.TreeEntry {
	index := make(map[string]*api.TreeEntry, len(m))
	for _, e := range m {
		index[string(e.GetPath())] = e
	}
	return index
}
