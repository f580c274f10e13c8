package filetree

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/meshd-project/meshd/mesh/api"
)

// Most files of a tree come in one piece, for a directory that the transfer has made. Such a file can be checked before
// it is written and replaces nothing, so it needs no partial name, and directories can be filled side by side.

// takeSmall reports whether a piece is such a file, and will be written before Write returns.
func (r *Receiver) takeSmall(piece *api.Batch_Piece) bool {
	info := piece.GetInfo()
	if r.file != nil || len(r.open) == 0 || info == nil || info.GetType() != api.FileInfo_TYPE_FILE || piece.GetOffset() != 0 || piece.GetChecksum() == nil {
		return false
	}
	dir, _, err := r.locate(string(info.GetPath()))
	if err != nil || !dir.fresh {
		return false
	}
	if !bytes.Equal(binary.BigEndian.AppendUint64(nil, xxhash.Sum64(piece.GetData())), piece.GetChecksum()) {
		return false
	}
	dir.small = append(dir.small, piece)
	r.passed(info.GetPath(), int64(len(piece.GetData())))
	return true
}

// place begins to write a directory's small files.
func (r *Receiver) place(dir *directory, thenClose bool) {
	small := dir.small
	dir.small = nil
	r.placing.Go(func() error {
		if thenClose {
			defer dir.Close()
		}
		if r.Owner != nil {
			defer createAs(r.Owner(nil))()
		}
		for _, piece := range small {
			if err := r.writeSmall(dir, piece); err != nil {
				return err
			}
		}
		return nil
	})
}

func (r *Receiver) writeSmall(dir *directory, piece *api.Batch_Piece) error {
	info := piece.GetInfo()
	name := path.Base(string(info.GetPath()))
	mode := fs.FileMode(info.GetMode()).Perm()
	f, err := dir.create(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	// Each change of a file's attributes costs a tenth of making it, so only those are made that it needs.
	made, err := f.Stat()
	if err == nil && made.Mode().Perm() != mode {
		err = f.Chmod(mode)
	}
	if err == nil {
		_, err = f.Write(piece.GetData())
	}
	if err = errors.Join(err, f.Close()); err != nil {
		return errors.Join(err, dir.Remove(name))
	}
	return dir.Chtimes(name, time.Time{}, time.Unix(0, info.GetModifiedUnixNano()))
}
