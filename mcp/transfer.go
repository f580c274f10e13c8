package mcp

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

// LocalRootVar names the directory that local paths stay inside.
const LocalRootVar = "MESHCTL_LOCAL_ROOT"

type (
	uploadArgs struct {
		where
		LocalPath  text `json:"local_path" required:"true" help:"A file or directory on this computer, inside the project's directory."`
		RemotePath text `json:"remote_path" required:"true" help:"Its path in the workspace, or a directory there to copy it into."`
		Mode       text `json:"mode" help:"A single file's permissions in octal. Default: those of the file it replaces, else its own."`
		CreateDirs flag `json:"create_dirs" help:"Create missing parent directories."`
	}
	downloadArgs struct {
		where
		RemotePath text `json:"remote_path" required:"true" help:"A file or directory in the workspace."`
		LocalPath  text `json:"local_path" required:"true" help:"Its path on this computer, or a directory to copy it into, inside the project's directory."`
	}
)

func (b *bridge) addTransferTools() {
	if b.shared {
		return
	}
	addIn(b, "file_upload", destroys, "Copy a file or directory of any size from this computer into the workspace.", b.upload)
	addIn(b, "file_download", destroys, "Copy a file or directory of any size from the workspace to this computer.", b.download)
}

// rootDir is the directory that local paths stay inside.
func (b *bridge) rootDir() (string, error) {
	if b.shared {
		return "", fault.New(fault.NotAllowed, "local paths are off over HTTP").Fix("send the content with file_write")
	}
	if b.LocalRoot != "" {
		return filepath.Abs(b.LocalRoot)
	}
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	// Desktop clients start their servers in / or the home directory, where the user's keys are.
	here, _ := filepath.EvalSymlinks(dir)
	home, _ := os.UserHomeDir()
	home, _ = filepath.EvalSymlinks(home)
	if rel, err := filepath.Rel(here, home); filepath.Dir(here) == here || err == nil && filepath.IsLocal(rel) {
		return "", fault.New(fault.NotAllowed, "the bridge runs in %s, which is too wide for local paths", dir).
			Fix("ask the user to set %s in this server's configuration to the project's directory", LocalRootVar)
	}
	return dir, nil
}

// local opens the root, and returns a path as it is within it.
func (b *bridge) local(path text) (*os.Root, string, error) {
	dir, err := b.rootDir()
	if err != nil {
		return nil, "", err
	}
	name := string(path)
	if filepath.IsAbs(name) {
		resolved, _ := filepath.EvalSymlinks(dir)
		if name, _ = filepath.Rel(dir, string(path)); !filepath.IsLocal(name) {
			name, _ = filepath.Rel(resolved, string(path))
		}
		if os.IsPathSeparator(path[len(path)-1]) {
			name += string(filepath.Separator)
		}
	}
	outside := fault.New(fault.NotAllowed, "%s is outside %s, or behind a symlink that leads out of it", path, dir).
		Fix("use a path inside it, or ask the user to set %s", LocalRootVar)
	if !filepath.IsLocal(name) || name == "~" || strings.HasPrefix(filepath.ToSlash(name), "~/") {
		return nil, "", outside
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, "", err
	}
	// The root enforces the boundary in any case. This only gives the refusal its reason.
	if _, err := root.Stat(name); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		return nil, "", errors.Join(outside, root.Close())
	}
	return root, name, nil
}

func amount(w *api.Written) string {
	text := fmt.Sprintf("%d bytes", w.GetSize())
	if w.GetSha256() == nil {
		text += fmt.Sprintf(" in %d files, each checked by hash", w.GetFiles())
	}
	if w.GetSkipped() > 0 {
		text += fmt.Sprintf("; %d sockets, pipes or devices skipped", w.GetSkipped())
	}
	return text
}

func hash(w *api.Written) string {
	if w.GetSha256() == nil {
		return ""
	}
	return fmt.Sprintf(", sha256: %x", w.GetSha256())
}

func (b *bridge) upload(ctx context.Context, w *client.Workspace, a *uploadArgs) (*reply, error) {
	mode, err := client.ParseMode(string(a.Mode))
	if err != nil {
		return nil, err
	}
	root, name, err := b.local(a.LocalPath)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	source, err := client.Local(root, name)
	if err != nil {
		return nil, err
	}
	written, err := w.Upload(ctx, source, string(a.RemotePath), client.Transfer{Digest: true, Mode: mode, CreateDirs: bool(a.CreateDirs)})
	return say("uploaded %s → %s (%s)%s", source.Path, written.GetPath(), amount(written), hash(written)), err
}

func (b *bridge) download(ctx context.Context, w *client.Workspace, a *downloadArgs) (*reply, error) {
	root, name, err := b.local(a.LocalPath)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	source, err := w.Remote(ctx, string(a.RemotePath))
	if err != nil {
		return nil, err
	}
	written, err := client.Download(ctx, source, root, name, client.Transfer{Digest: true, CreateDirs: true})
	return say("downloaded %s → %s (%s%s)", source.Path, written.GetPath(), amount(written), hash(written)), err
}
