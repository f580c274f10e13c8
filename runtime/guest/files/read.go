//go:build linux

package files

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"path/filepath"
	"unicode/utf8"

	"github.com/meshd-project/meshd/mesh/api"
)

const (
	// maxImage is the largest that models take, once it is in base64.
	maxImage = 3750 << 10
	// sniffBytes is how much of a file is looked at to tell text from binary, as git does.
	sniffBytes = 8000
)

// imageType recognizes the formats that models can look at.
func imageType(head []byte) string {
	switch {
	case bytes.HasPrefix(head, []byte("\x89PNG\r\n\x1a\n")):
		return "image/png"
	case bytes.HasPrefix(head, []byte("\xff\xd8\xff")):
		return "image/jpeg"
	case bytes.HasPrefix(head, []byte("GIF87a")), bytes.HasPrefix(head, []byte("GIF89a")):
		return "image/gif"
	case bytes.HasPrefix(head, []byte("RIFF")) && bytes.Index(head, []byte("WEBPVP")) == 8:
		return "image/webp"
	}
	return ""
}

func isBinary(head []byte) bool { return bytes.IndexByte(head[:min(len(head), sniffBytes)], 0) >= 0 }

// Read implements api.FilesServer.
func (s *Service) Read(ctx context.Context, r *api.ReadFileRequest) (*api.FileContent, error) {
	_, path, err := s.locate(r.GetPath())
	if err != nil {
		return nil, err
	}
	f, info, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	in := bufio.NewReaderSize(f, 64<<10)
	head, _ := in.Peek(sniffBytes)
	content := &api.FileContent{Path: printable(filepath.Clean(path)), Size: info.Size(), MediaType: imageType(head)}
	switch {
	case content.GetMediaType() != "" && info.Size() <= maxImage:
		content.Kind = api.FileContent_KIND_IMAGE
		content.Data, err = io.ReadAll(io.LimitReader(in, maxImage))
	case content.GetMediaType() != "" || isBinary(head):
		content.Kind = api.FileContent_KIND_BINARY
		if bytes.HasPrefix(head, []byte("\xff\xfe")) || bytes.HasPrefix(head, []byte("\xfe\xff")) {
			content.MediaType = "text/plain; charset=utf-16"
		}
	default:
		err = readLines(ctx, in, r, content)
	}
	return content, err
}

// readLines fills in a page. It ends on a line's end, unless one line alone is too long.
func readLines(ctx context.Context, in *bufio.Reader, r *api.ReadFileRequest, page *api.FileContent) error {
	first := max(r.GetFirstLine(), 1)
	for line := uint64(1); line < first; {
		switch _, err := in.ReadSlice('\n'); {
		case err == nil:
			line++
		case errors.Is(err, io.EOF):
			return nil
		case !errors.Is(err, bufio.ErrBufferFull):
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		}
	}
	skipped, _ := in.Discard(int(min(r.GetSkipBytes(), 1<<62)))
	limit := int(r.GetMaxBytes())
	if limit == 0 || limit > api.MaxInline {
		limit = api.MaxInline
	}
	data, err := io.ReadAll(io.LimitReader(in, int64(limit)+1))
	if err != nil {
		return err
	}
	end, lines := 0, uint64(0)
	for line := range bytes.Lines(data) {
		if end+len(line) > limit || lines == r.GetLines() && lines > 0 {
			page.NextLine = first + lines
			break
		}
		end, lines = end+len(line), lines+1
	}
	if lines == 0 && len(data) > 0 {
		for end = limit; end > limit-utf8.UTFMax && end > 1 && !utf8.RuneStart(data[end]); {
			end--
		}
		page.NextSkipBytes = uint64(skipped + end)
	}
	page.Data = data[:end]
	return nil
}
