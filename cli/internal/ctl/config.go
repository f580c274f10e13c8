package ctl

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/clients"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

func configCommand() *command {
	return &command{
		Name: "config", Args: "[CLIENT...]", Usage: "add meshd to the settings of the MCP clients that are installed, or of those named",
		Example: "meshctl config --dry-run\nmeshctl config claude-code codex", Run: configure,
		Flags: flags{toggle("dry-run", "show the changes, and make none"), toggle("remove", "take meshd out again")},
	}
}

type clientView struct {
	Client, Path string
	Changed      bool
	Diff         string `json:",omitempty"`
	Failure      string `json:",omitempty"`
}

func clientNames() []string {
	all, _ := clients.All()
	return slices.Compact(views(all, func(c clients.Client) string { return c.Name }))
}

func chosenClients(names []string) ([]clients.Client, error) {
	all, err := clients.All()
	known := clientNames()
	for _, name := range names {
		if err == nil && !slices.Contains(known, name) {
			err = fault.Unknown(fault.Usage, "client", name, known, "use one of "+strings.Join(known, ", "))
		}
	}
	return slices.DeleteFunc(all, func(c clients.Client) bool {
		return !slices.Contains(names, c.Name) && (len(names) > 0 || !c.Installed())
	}), err
}

func configure(c *app.Call) (result, error) {
	chosen, err := chosenClients(c.Args().Slice())
	if err != nil {
		return result{}, err
	}
	argv, err := selfCommand(c, "mcp")
	if err != nil {
		return result{}, err
	}
	var failure error
	var diffs strings.Builder
	items := views(chosen, func(client clients.Client) clientView {
		v, err := configureOne(c, client, argv)
		if failure = cmp.Or(failure, err); err != nil {
			v.Changed, v.Failure = false, fault.From(err).Message
		}
		for line := range strings.Lines(v.Diff) {
			diffs.WriteString(app.Clean(strings.ReplaceAll(strings.TrimRight(line, "\r\n"), "\t", "    ")) + "\n")
		}
		return v
	})
	changed := "changed"
	if c.Bool("dry-run") {
		changed = "would change"
	}
	r := app.Table(items, "no MCP client is installed; name one to set it up anyway", "CLIENT RESULT FILE", func(v clientView) []string {
		return []string{v.Client, cmp.Or(when(v.Failure != "", "failed"), when(v.Changed, changed), "unchanged"), v.Path}
	})
	if r.Text = diffs.String() + r.Text; failure != nil {
		return r, app.Exit{Error: fault.From(failure), Code: 1}.Err()
	}
	return r, nil
}

func configureOne(c *app.Call, client clients.Client, argv []string) (v clientView, err error) {
	v = clientView{Client: client.Name, Path: client.Path}
	if os.Getenv("SUDO_UID") != "" && os.Geteuid() == 0 {
		return v, fault.New(fault.Usage, "under sudo this would set up root's clients").Fix("run it as yourself")
	}
	data, err := userfile.Read(client.Path)
	if err != nil {
		return v, err
	}
	var after string
	before := string(data)
	if c.Bool("remove") {
		after, err = client.Without(before)
	} else {
		after, err = client.With(before, argv)
	}
	if v.Changed = after != before; err != nil || !v.Changed {
		return v, err
	}
	if !c.Bool("dry-run") {
		return v, userfile.Write(client.Path, []byte(after))
	}
	// No lines of context, since other servers' entries hold tokens.
	v.Diff, err = udiff.ToUnified(client.Path, client.Path, before, udiff.Lines(before, after), 0)
	return v, err
}
