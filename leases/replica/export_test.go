package replica

import "io"

// Intercept has each write to the journal call before, and fail if that does.
func (r *Replica) Intercept(before func() error) {
	j := r.store.log
	j.writing.Lock()
	defer j.writing.Unlock()
	j.file = intercepted{j.file, j.file, before}
}

type intercepted struct {
	io.Closer
	file   io.WriterAt
	before func() error
}

func (i intercepted) WriteAt(data []byte, at int64) (int, error) {
	if err := i.before(); err != nil {
		return 0, err
	}
	return i.file.WriteAt(data, at)
}
