package client

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client/devcontainer"
)

// Seed is where a new workspace's project comes from: one of Repo, Dir and Folder.
type Seed struct {
	Repo, Ref string
	// Dir is on this machine, and Folder is the name of one that is approved on any of the member's.
	Dir, Folder string
	// Plain leaves a devcontainer.json aside.
	Plain bool
}

// setup is one project on its way into a workspace.
type setup struct {
	*Client
	request *api.CreateRequest
	report  func(*api.CreateEvent)
	status  *api.EnvStatus
	w       *Workspace
	project *api.Project
}

// CreateProject is Create for a workspace with a project in it, whose directory it returns. If the
// project cannot be put there, no workspace is left. If one of its own commands fails, that is a warning.
func (c *Client) CreateProject(ctx context.Context, r *api.CreateRequest, seed Seed, report func(*api.CreateEvent)) (_ *api.EnvStatus, dir string, err error) {
	if seed.Repo+seed.Ref+seed.Dir+seed.Folder == "" {
		status, err := c.Create(ctx, r, report)
		return status, "", err
	}
	origin, err := c.openSeed(ctx, seed)
	if err != nil {
		return nil, "", err
	}
	defer origin.close()
	c.Introduce(ctx)
	s := &setup{Client: c, request: proto.CloneOf(r), report: report}
	s.request.Select = false
	defer func() {
		if err != nil && s.w != nil {
			s.discard(ctx, s.w)
		}
	}()
	if err := s.create(ctx, s.request, &api.Project{Dir: origin.name, GitHost: origin.host}); err != nil {
		return nil, "", err
	}
	if _, missing := s.w.Files.Stat(ctx, &api.StatRequest{Path: s.project.GetDir()}); missing == nil {
		return nil, "", fault.New(fault.Conflict, "the image or the team's template has a %s already", s.project.GetDir()).Fix("create the workspace with no project, and update that one")
	}
	if err := origin.put(ctx, s); err != nil {
		return nil, "", err
	}
	if !seed.Plain {
		if err := s.honour(ctx, origin.name); err != nil {
			return nil, "", err
		}
	}
	if _, err = s.w.Projects.Begin(ctx, Empty); err == nil && r.GetSelect() {
		_, err = s.w.Envs.Select(ctx, Empty)
	}
	return s.status, s.project.GetDir(), err
}

func (s *setup) say(line string) { s.report(&api.CreateEvent{Progress: line}) }

func (s *setup) warn(format string, args ...any) {
	s.report(&api.CreateEvent{Warning: fmt.Sprintf(format, args...)})
}

func (s *setup) create(ctx context.Context, r *api.CreateRequest, project *api.Project) (err error) {
	status, err := s.Create(ctx, proto.CloneOf(r), s.report)
	if err != nil {
		return err
	}
	s.status, s.w = status, s.Workspace(status.GetEnv().GetId())
	return s.set(ctx, project)
}

func (s *setup) set(ctx context.Context, project *api.Project) (err error) {
	s.project, err = s.w.Projects.Set(ctx, project)
	if fault.Is(err, fault.NotFound) && project.GetUser() != "" {
		s.warn("devcontainer.json's user %s is not in the image, so commands run as its own", project.GetUser())
		project.User = ""
		return s.set(ctx, project)
	}
	return err
}

func (*setup) discard(ctx context.Context, w *Workspace) {
	_, _ = w.Envs.Delete(context.WithoutCancel(ctx), &api.DeleteRequest{Purge: true})
}

// quietly runs a command. If that fails, the error has the end of what it has said.
func (w *Workspace) quietly(ctx context.Context, r *api.StartRequest) error {
	said := &lastLines{}
	out, err := w.Run(ctx, r, Streams{Stdout: said, Stderr: said})
	if exit := out.GetTask().GetExit(); err == nil && exit.GetCode() != 0 {
		return fault.New(fault.RemoteFailed, "%s", cmp.Or(strings.Join(strings.Fields(string(*said)), " "), fmt.Sprint("exit code ", exit.GetCode())))
	}
	return err
}

type lastLines []byte

func (l *lastLines) Write(data []byte) (int, error) {
	const kept = 600
	*l = append(*l, data...)
	*l = (*l)[max(0, len(*l)-kept):]
	return len(data), nil
}

func (s *setup) readConfig(ctx context.Context) ([]byte, error) {
	for _, name := range devcontainer.Paths {
		var content bytes.Buffer
		out, err := s.w.Run(ctx, &api.StartRequest{Argv: []string{"head", "-c", "1000000", "--", name}}, Streams{Stdout: &content, Stderr: io.Discard})
		if err == nil && out.GetTask().GetExit().GetCode() == 0 || err != nil && !fault.Is(err, fault.FileNotFound) {
			return content.Bytes(), err
		}
	}
	return nil, nil
}

// honour follows the project's devcontainer.json, if it has one.
func (s *setup) honour(ctx context.Context, name string) error {
	data, err := s.readConfig(ctx)
	if len(data) == 0 {
		return err
	}
	config, err := devcontainer.Parse(data, s.project.GetDir())
	if err != nil {
		return err
	}
	if config.Image != "" && s.request.GetImage() == "" {
		if err := s.changeImage(ctx, config, name); err != nil {
			return err
		}
		config, _ = devcontainer.Parse(data, s.project.GetDir())
	}
	if len(config.Unsupported) > 0 {
		s.warn("left aside in devcontainer.json: %s", strings.Join(config.Unsupported, ", "))
	}
	before := s.project.GetUser()
	if err := s.set(ctx, &api.Project{Dir: s.project.GetDir(), GitHost: s.project.GetGitHost(), User: config.User, Env: config.Env, StartCommands: config.Start}); err != nil {
		return err
	}
	if user := s.project.GetUser(); user != before {
		if err := s.w.quietly(ctx, &api.StartRequest{User: "root", Argv: []string{"chown", "-hR", "--", user + ":", s.project.GetDir()}}); err != nil {
			return err
		}
	}
	for _, port := range config.Ports {
		if _, err := s.w.Previews.Add(ctx, &api.PreviewRequest{Preview: &api.Preview{Port: port}}); err != nil {
			s.warn("port %d has no preview: %v", port, err)
		}
	}
	for _, text := range config.Create {
		s.say("running " + text)
		if err := s.w.quietly(ctx, &api.StartRequest{Shell: text}); fault.Is(err, fault.RemoteFailed) {
			s.warn("%.200q failed, so the commands after it were not run: %v", text, err)
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

// changeImage takes the files to a workspace of the project's own image, which only they could tell.
func (s *setup) changeImage(ctx context.Context, config devcontainer.Config, name string) error {
	first, r := s.w, proto.CloneOf(s.request)
	defer s.discard(ctx, first)
	files, err := first.Remote(ctx, s.project.GetDir())
	if err != nil {
		return err
	}
	if _, err := first.Envs.Edit(ctx, &api.EditRequest{Name: new("")}); err != nil {
		return err
	}
	r.Image, r.Node = config.Image, s.status.GetNodeName()
	if err := s.create(ctx, r, &api.Project{Dir: name, GitHost: s.project.GetGitHost(), User: config.User}); err != nil {
		f := fault.From(err)
		return f.Fix("%s; that image is from devcontainer.json, and --image takes its place", f.Hint)
	}
	_, err = s.w.Upload(ctx, files, path.Dir(s.project.GetDir())+"/", Transfer{CreateDirs: true})
	return err
}
