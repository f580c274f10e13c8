//go:build linux

package trees

import (
	"archive/tar"
	"bytes"
	"cmp"
	"io"
	"path"
	"time"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/vault"
)

const whiteoutPrefix = ".wh."

// WriteLayer writes a tree as a layer of an OCI image.
func WriteLayer(w io.Writer, m Manifest, chunks Chunks) error {
	layer, entries := tar.NewWriter(w), m.byPath()
	for _, e := range m[1:] {
		parent, name := split(e.GetPath())
		if bytes.HasPrefix(name, []byte(whiteoutPrefix)) {
			return fault.New(fault.Invalid, "an image cannot hold %.200q, whose name would mean a deletion", "/"+string(e.GetPath())).Fix("rename it")
		}
		described := e
		if e.GetKind() == api.TreeEntry_KIND_HARD_LINK {
			// Unpacking applies a link's own header to the file.
			described = entries[string(e.GetTarget())]
		}
		header := headerOf(described)
		switch header.Name = string(e.GetPath()); e.GetKind() {
		case api.TreeEntry_KIND_DIRECTORY:
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		case api.TreeEntry_KIND_SYMLINK:
			header.Typeflag, header.Linkname = tar.TypeSymlink, string(e.GetTarget())
		case api.TreeEntry_KIND_HARD_LINK:
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, string(e.GetTarget()), 0
		case api.TreeEntry_KIND_FIFO:
			header.Typeflag = tar.TypeFifo
		case api.TreeEntry_KIND_WHITEOUT:
			header.Name = path.Join(string(parent), whiteoutPrefix+string(name))
		case api.TreeEntry_KIND_FILE:
		}
		err := layer.WriteHeader(header)
		if err == nil && e.GetOpaque() {
			err = layer.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: header.Name + whiteoutPrefix + whiteoutPrefix + ".opq"})
		}
		if err := cmp.Or(err, WriteContent(layer, e, chunks)); err != nil {
			return err
		}
	}
	return layer.Close()
}

func headerOf(e *api.TreeEntry) *tar.Header {
	header := &tar.Header{
		Typeflag: tar.TypeReg, Format: tar.FormatPAX, Mode: int64(e.GetMode()), Uid: int(e.GetUid()), Gid: int(e.GetGid()),
		ModTime: time.Unix(e.GetMtimeSeconds(), int64(e.GetMtimeNanos())), PAXRecords: map[string]string{},
	}
	for _, x := range e.GetExtents() {
		header.Size += x.GetSize()
	}
	for _, a := range e.GetAttributes() {
		header.PAXRecords["SCHILY.xattr."+string(a.GetName())] = string(a.GetValue())
	}
	return header
}

var zeros [64 << 10]byte

// WriteContent writes a file's bytes, with zeros for its holes.
func WriteContent(w io.Writer, e *api.TreeEntry, chunks Chunks) (err error) {
	for _, x := range e.GetExtents() {
		for left := x.GetSize(); left > 0 && err == nil; {
			data := zeros[:min(left, int64(len(zeros)))]
			if len(x.GetHash()) > 0 {
				data, err = chunks.Get(vault.HashOf(x.GetHash()))
			}
			if left -= max(1, int64(len(data))); err == nil {
				_, err = w.Write(data)
			}
		}
	}
	return err
}
