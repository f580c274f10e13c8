package ctl

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func imageCommands() []*command {
	on := func(run func(*call, client.Images) (*api.ImageList, error)) func(*app.Call) (result, error) {
		return online(func(c *call) (result, error) {
			list, err := run(c, c.client.Images(c.String("node")))
			return imageTable(list), err
		})
	}
	node := func() flags {
		return flags{text("node", "on the host `NODE`, instead of the one that a new workspace would go to")}
	}
	return []*command{{Name: "image", Usage: "manage a host's images", Sub: []*command{
		{
			Name: "list", Usage: "list a host's images", Example: "meshctl image list --node rack1", Flags: node(),
			Run: on(func(c *call, images client.Images) (*api.ImageList, error) { return images.List(c.Ctx()) }),
		},
		{
			Name: "pull", Args: "IMAGE", Usage: "fetch an image, with your `docker login`", Example: "meshctl image pull python:3.13", Flags: node(),
			Run: on(func(c *call, images client.Images) (*api.ImageList, error) {
				return images.Pull(c.Ctx(), c.Arg(0), c.Progress)
			}),
		},
		{
			Name: "import", Args: "FILE", Usage: "load a `docker save` archive or a root file system tarball; - is stdin",
			Example: "docker save myapp | meshctl image import -", Flags: append(node(), text("name", "call it `NAME`")), Run: on(importImage),
		},
		{
			Name: "remove", Args: "IMAGE", Usage: "drop an image; workspaces keep the layers that they use", Example: "meshctl image remove python:3.13", Flags: node(),
			Run: online(func(c *call) (result, error) {
				return app.Say(none{}, "removed %s", c.Arg(0)), c.client.Images(c.String("node")).Remove(c.Ctx(), c.Arg(0))
			}),
		},
	}}}
}

func imageTable(list *api.ImageList) result {
	type view struct {
		Name, Digest, Node string
		SizeBytes          int64
	}
	items := views(list.GetItems(), func(i *api.Image) view { return view{i.GetName(), i.GetDigest(), list.GetNodeName(), i.GetSizeBytes()} })
	return app.Table(items, list.GetNodeName()+" has no images", "NAME NODE SIZE DIGEST", func(v view) []string {
		return []string{v.Name, v.Node, size(v.SizeBytes), fmt.Sprintf("%.19s", v.Digest)}
	})
}

func importImage(c *call, images client.Images) (*api.ImageList, error) {
	file, fallback, total := os.Stdin, "", int64(-1)
	if c.Arg(0) != "-" {
		var err error
		if file, err = os.Open(c.Arg(0)); err != nil {
			return nil, err
		}
		defer file.Close()
		stem, _, _ := strings.Cut(filepath.Base(c.Arg(0)), ".")
		fallback = fault.Slug(stem)
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		total = info.Size()
	}
	bar := newBar(total)
	defer bar.Exit()
	return images.Import(c.Ctx(), io.TeeReader(file, bar), c.String("name"), fallback)
}
