//go:build linux

package trees

import (
	"cmp"
	"errors"
	"io"
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/vault"
)

const (
	askedAtOnce = 4096
	replyBytes  = 512 << 10
)

// Asking is the receiver's end of Copies.Read, after the first request and its answer.
type Asking interface {
	Send(*api.ChunkRequest) error
	Recv() (*api.Chunks, error)
}

// Pull brings what a vault lacks of a tree: its root, then its manifest, then its files'
// chunks. It refuses a tree of over limit bytes, and tells progress how many more have come.
func Pull(from Asking, v *vault.Vault, root []byte, limit int64, progress func(bytes int)) (Manifest, error) {
	if err := fetch(from, v, []vault.Hash{vault.HashOf(root)}, progress); err != nil {
		return nil, err
	}
	parts, err := Parts(v, root)
	if err == nil {
		err = fetch(from, v, parts, progress)
	}
	if err != nil {
		return nil, err
	}
	m, err := Load(v, root)
	if err != nil {
		return nil, err
	}
	if size := m.Size(); size > limit || size < 0 {
		return nil, fault.New(fault.TooLarge, "the disk holds %d MiB, which is far more than its profile allows", size>>20).Fix("delete files, or raise the profile's limit")
	}
	var hashes []vault.Hash
	m.Chunks(func(h vault.Hash, _ *api.TreeEntry, _, _ int64) { hashes = append(hashes, h) })
	return m, cmp.Or(fetch(from, v, hashes, progress), v.Flush())
}

// fetch asks ahead of the answers, so that a slow link stays full.
func fetch(from Asking, v *vault.Vault, hashes []vault.Hash, progress func(bytes int)) error {
	asked := map[vault.Hash]bool{}
	hashes = slices.DeleteFunc(hashes, func(h vault.Hash) bool {
		known := asked[h] || v.Has(h)
		asked[h] = true
		return known
	})
	sent := make(chan struct{})
	go func(all []vault.Hash) {
		defer close(sent)
		for batch := range slices.Chunk(all, askedAtOnce) {
			request := &api.ChunkRequest{}
			for _, h := range batch {
				request.Hashes = append(request.Hashes, h[:])
			}
			if from.Send(request) != nil {
				return
			}
		}
	}(hashes)
	for len(hashes) > 0 {
		reply, err := from.Recv()
		if errors.Is(err, io.EOF) || len(reply.GetItems()) > len(hashes) {
			return fault.New(fault.Corrupt, "a host did not send what it was asked for")
		} else if err != nil {
			return err
		}
		for _, packed := range reply.GetItems() {
			if _, err := vault.Check(hashes[0], packed); err != nil {
				return err
			}
			if err := v.PutPacked(hashes[0], packed); err != nil {
				return err
			}
			hashes = hashes[1:]
			progress(len(packed))
		}
	}
	<-sent
	return nil
}

// Answering is the other end of Asking.
type Answering interface {
	Send(*api.Chunks) error
	Recv() (*api.ChunkRequest, error)
}

// Answer sends chunks for as long as they are asked for: from the vault as they are stored, else from files.
func Answer(to Answering, v *vault.Vault, files Chunks) error {
	for {
		request, err := to.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		reply, size := &api.Chunks{}, 0
		for i, raw := range request.GetHashes() {
			var packed []byte
			if h := vault.HashOf(raw); v.Has(h) {
				packed, err = v.Packed(h)
			} else if packed, err = files.Get(h); err == nil {
				packed = vault.Compress(packed)
			}
			reply.Items, size = append(reply.Items, packed), size+len(packed)
			if err == nil && (size >= replyBytes || i == len(request.GetHashes())-1) {
				err = to.Send(reply)
				reply, size = &api.Chunks{}, 0
			}
			if err != nil {
				break
			}
		}
		if err != nil {
			return err
		}
	}
}
