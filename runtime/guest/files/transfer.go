//go:build linux

package files

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/filetree"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/layout"
)

// resumes holds the receivers of trees whose uploads were cut off.
type resumes struct{ receivers sync.Map }

func (r *resumes) keep(id string, receiver *filetree.Receiver) {
	r.receivers.Store(id, receiver)
	time.AfterFunc(2*api.ReattachWindow, func() { r.receivers.Delete(id) })
}

func (r *resumes) take(id string) *filetree.Receiver {
	if kept, ok := r.receivers.LoadAndDelete(id); ok {
		return kept.(*filetree.Receiver)
	}
	return &filetree.Receiver{}
}

// openParent opens the directory that a resolved path is in, and returns its name there.
func openParent(path string) (*os.Root, string, error) {
	dir, name := filepath.Split(path)
	if name == "" {
		name = "."
	}
	root, err := os.OpenRoot(dir)
	return root, name, err
}

// Download implements api.FilesServer.
func (s *Service) Download(r *api.DownloadRequest, stream grpc.ServerStreamingServer[api.Batch]) error {
	u, path, err := s.locate(r.GetPath())
	if err == nil {
		path, err = target(path, u, false)
	}
	if err != nil {
		return err
	}
	dir, name, err := openParent(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return filetree.Send(dir, name, r.GetPosition(), stream.Send)
}

// destination is where an upload goes, as cp has it: into a directory that exists, else to the path itself.
func (s *Service) destination(open *api.UploadMessage_Open) (*proc.User, string, error) {
	u, path, err := s.locate(open.GetPath())
	if err != nil {
		return nil, "", err
	}
	name := string(open.GetSource().GetPath())
	if info, err := os.Stat(path); open.GetResume() == "" && (strings.HasSuffix(path, "/") || err == nil && info.IsDir()) {
		if path += "/" + name; strings.Contains(name, "/") || name == ".." {
			return nil, "", fault.New(fault.Invalid, "%q is not a file's name", name)
		}
	}
	path, err = target(path, u, open.GetCreateDirs())
	return u, path, err
}

// Upload implements api.FilesServer.
func (s *Service) Upload(stream grpc.BidiStreamingServer[api.UploadMessage, api.UploadReply]) error {
	ctx, stop := context.WithCancelCause(stream.Context())
	defer stop(nil)
	next := receive(ctx, stop, stream)
	first, err := next()
	if err != nil {
		return err
	}
	open := first.GetOpen()
	u, path, err := s.destination(open)
	if err != nil {
		return err
	}
	unlock, err := s.lock(ctx, path)
	if err != nil {
		return err
	}
	defer unlock()
	dir, name, err := openParent(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	receiver := s.resumes.take(open.GetResume())
	receiver.Dir, receiver.Name, receiver.Mode, receiver.Digest = dir, name, open.Mode, open.GetDigest()
	receiver.Owner = func(replaced fs.FileInfo) (int, int) {
		if replaced == nil {
			return u.UID, u.GID
		}
		stat := replaced.Sys().(*syscall.Stat_t)
		return int(stat.Uid), int(stat.Gid)
	}
	reply := &api.UploadReply{Path: printable(path), Resume: api.NewID("upload"), Position: receiver.Position(open.GetSource())}
	tree := open.GetSource().GetType() == api.FileInfo_TYPE_DIRECTORY
	err = stream.Send(reply)
	for last := false; err == nil && !last; {
		var message *api.UploadMessage
		if message, err = next(); err == nil {
			last, err = message.GetBatch().GetLast(), receiver.Write(message.GetBatch())
		}
	}
	receiver.Pause()
	switch {
	case err != nil && tree:
		s.resumes.keep(reply.GetResume(), receiver)
	case tree:
		err = SyncAll()
	case err == nil:
		err = layout.SyncDir(filepath.Dir(path))
	}
	if err != nil {
		return err
	}
	return stream.Send(&api.UploadReply{Path: printable(path), Written: receiver.Summary()})
}

// receive reads ahead of the writer, and lets it stop when its lease ends, which a bare Recv would not.
func receive(ctx context.Context, stop context.CancelCauseFunc, stream grpc.BidiStreamingServer[api.UploadMessage, api.UploadReply]) func() (*api.UploadMessage, error) {
	messages := make(chan *api.UploadMessage, 2)
	go func() {
		defer close(messages)
		for {
			message, err := stream.Recv()
			if err != nil {
				return
			}
			select {
			case messages <- message:
			case <-ctx.Done():
				return
			}
		}
	}()
	return func() (*api.UploadMessage, error) {
		select {
		case message, ok := <-messages:
			if !ok {
				stop(errors.New("the upload ended before its last batch"))
			}
			return message, context.Cause(ctx)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
