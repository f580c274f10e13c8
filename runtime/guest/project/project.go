//go:build linux

// Package project is what a workspace is for: the directory and settings that
// its commands start with, whom git works as, and what has changed.
package project

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/google/renameio/v2"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/calls"
	"github.com/meshd-project/meshd/runtime/guest/proc"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	settingsFile = layout.Dir + "/project.json"
	// memberFile says whose the agents' logins on the disk are.
	memberFile = layout.Dir + "/member"
	// gitFile is in memory, so no copy of the workspace has it.
	gitFile = "/run/meshd/gitconfig"
	// GitVariable has git read that file last, so that nothing a former holder has set takes its place.
	GitVariable = "GIT_CONFIG_PARAMETERS='include.path=" + gitFile + "'"
)

// Service implements api.ProjectsServer.
type Service struct {
	api.UnimplementedProjectsServer
	// RunTrees returns the directory that a run has worked in, and its trees before and after. The last is empty while it goes on.
	RunTrees func(id string) (dir, before, after string, _ error)

	accounts   *proc.Accounts
	ledger     *calls.Ledger
	background func(shell string, env ...string) error

	mu     sync.Mutex
	config *api.GuestConfig
}

// New reads the workspace's project, if it has one.
func New(accounts *proc.Accounts, ledger *calls.Ledger, background func(shell string, env ...string) error) *Service {
	stored := &api.Project{}
	if data, err := os.ReadFile(settingsFile); err == nil {
		_ = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, stored)
	}
	accounts.Project.Store(stored)
	return &Service{accounts: accounts, ledger: ledger, background: background}
}

// Configure follows a change of whom the workspace serves. The first time, it runs the start commands.
func (s *Service) Configure(c *api.GuestConfig) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.config == nil
	s.config = c
	if former, _ := os.ReadFile(memberFile); c.GetMember() != "" && string(former) != c.GetMember() {
		if len(former) > 0 {
			removeLogins()
		}
		_ = os.WriteFile(memberFile, []byte(c.GetMember()), 0o644)
	}
	if s.writeGitSettings(); first {
		_ = s.runStartCommands()
	}
}

func removeLogins() {
	homes, _ := filepath.Glob("/home/*")
	for _, home := range append(homes, "/root") {
		for _, name := range layout.Logins {
			_ = os.Remove(filepath.Join(home, name))
		}
	}
}

// writeGitSettings needs the mutex.
func (s *Service) writeGitSettings() {
	quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", "").Replace
	var text strings.Builder
	// Whoever can run a command here can use sudo, or is root.
	text.WriteString("[safe]\n\tdirectory = *\n")
	if a := s.config.GetAuthor(); a != nil {
		for _, section := range []string{"user", "author", "committer"} {
			fmt.Fprintf(&text, "[%s]\n\tname = \"%s\"\n\temail = \"%s\"\n", section, quoted(a.GetName()), quoted(a.GetEmail()))
		}
	}
	var hosts []string
	for _, login := range s.config.GetGitLogins() {
		if host := login.GetHost(); !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
			// Bitbucket is the one forge that minds the name that goes with a token.
			name := "x-access-token"
			if host == "bitbucket.org" {
				name = "x-token-auth"
			}
			fmt.Fprintf(&text, "[credential \"https://%s\"]\n\thelper =\n\thelper = \"!f() { echo username=%s; echo password=%s; }; f\"\n", host, name, login.GetPlaceholder())
		}
	}
	for _, host := range append(hosts, s.accounts.Project.Load().GetGitHost()) {
		if host != "" && !strings.ContainsAny(host, "*:\"\\\n") {
			fmt.Fprintf(&text, "[url \"https://%s/\"]\n\tinsteadOf = git@%[1]s:\n\tinsteadOf = ssh://git@%[1]s/\n", host)
		}
	}
	if os.MkdirAll(filepath.Dir(gitFile), 0o755) == nil {
		_ = renameio.WriteFile(gitFile, []byte(text.String()), 0o644, renameio.WithTempDir(filepath.Dir(gitFile)))
	}
}

func (s *Service) runStartCommands() (err error) {
	for _, text := range s.accounts.Project.Load().GetStartCommands() {
		err = cmp.Or(err, s.background(text))
	}
	return err
}

// Get implements api.ProjectsServer.
func (s *Service) Get(context.Context, *emptypb.Empty) (*api.Project, error) {
	return s.accounts.Project.Load(), nil
}

// Set implements api.ProjectsServer. The directory may be relative to the user's home.
func (s *Service) Set(_ context.Context, p *api.Project) (*api.Project, error) {
	u, err := s.accounts.User(p.GetUser())
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(p.GetEnv(), func(pair string) bool { return strings.IndexByte(pair, '=') < 1 || strings.Contains(pair, "\x00") }) {
		return nil, fault.New(fault.Invalid, "one of the project's variables has no name, or a NUL byte")
	}
	if p.GetDir() != "" && !filepath.IsAbs(p.GetDir()) {
		p.Dir = filepath.Join(u.Home, p.GetDir())
	}
	return p, s.store(p)
}

func (s *Service) store(p *api.Project) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := renameio.WriteFile(settingsFile, []byte(protojson.Format(p)), 0o644, renameio.WithTempDir(layout.Dir)); err != nil {
		return err
	}
	s.accounts.Project.Store(p)
	s.writeGitSettings()
	return nil
}

// Begin implements api.ProjectsServer.
func (s *Service) Begin(ctx context.Context, _ *emptypb.Empty) (*emptypb.Empty, error) {
	return calls.Once(ctx, s.ledger, func() (_ *emptypb.Empty, err error) {
		p := proto.CloneOf(s.accounts.Project.Load())
		// An image without git has a project all the same, and nothing to compare it with.
		if p.StartTree, err = s.Record(calls.Lease(ctx), p.GetDir()); err != nil && !fault.Is(err, fault.FileNotFound) {
			return nil, err
		}
		if err := s.store(p); err != nil {
			return nil, err
		}
		return &emptypb.Empty{}, s.runStartCommands()
	})
}
