package ctl

import (
	"path/filepath"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/release"
	"github.com/meshd-project/meshd/mesh/api"
)

func updateCommand() *command {
	return &command{
		Name: "update", Args: "URL|DIR", Usage: "replace the installed programs with a release, after checking its signature", Run: update,
		Example: "sudo meshctl update https://example.com/meshd/0.2.0\nmeshctl update ./dist --key release.pub",
		Flags:   flags{text("key", "trust the SSH public key in `FILE` (default: the one that signed this release)")},
	}
}

func update(c *app.Call) (result, error) {
	self, err := app.Beside("meshctl")
	if err != nil {
		return result{}, err
	}
	version, err := release.Install(c.Ctx(), c.Arg(0), c.String("key"), filepath.Dir(self))
	data := struct{ From, To, Dir string }{api.Version, version, filepath.Dir(self)}
	return app.Say(data, "installed %s in %s, over %s; restart the node with `meshd service install`, or `meshd down` and `meshd up -d`", data.To, data.Dir, data.From), err
}
