//go:build linux

package agents

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/providers"
)

const (
	defaultLimit = 30 * time.Minute
	maxPrompt    = 1 << 20
	// maxRuns is how many a workspace keeps, and so how many it can have queued.
	maxRuns = 200
	// attachments is outside the project, so that they are not among its changes.
	attachments = "/var/tmp/meshd-attachments"
)

// Submit implements api.AgentsServer.
func (s *Service) Submit(ctx context.Context, request *api.RunRequest) (*api.Run, error) {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(request)
	digest := sha256.Sum256(encoded)
	s.submitting.Lock()
	defer s.submitting.Unlock()
	s.mu.Lock()
	record := &api.Run{
		Id: api.NewIDIn(api.RunPrefix, s.env), Conversation: cmp.Or(request.GetConversation(), api.NewIDIn(api.ConversationPrefix, s.env)),
		Member: api.HeaderMember.Get(ctx), Token: api.HeaderToken.Number(ctx), Request: request, CreatedAt: timestamppb.Now(), Digest: digest[:],
	}
	s.mu.Unlock()
	for _, r := range s.all() {
		if other := r.snapshot(); request.GetKey() == "" || other.GetRequest().GetKey() != request.GetKey() || other.GetMember() != record.GetMember() {
			continue
		} else if bytes.Equal(other.GetDigest(), record.GetDigest()) {
			return other, nil
		}
		return nil, fault.New(fault.Conflict, "the key %.64q has started a run with other arguments", request.GetKey()).Fix("give a new key")
	}
	if err := s.complete(record); err != nil {
		return nil, err
	}
	if err := s.makeRoom(); err != nil {
		return nil, err
	}
	r := s.newRun(record)
	if err := r.journal.save(record); err != nil {
		return nil, err
	}
	s.mu.Lock()
	s.runs = append(s.runs, r)
	s.mu.Unlock()
	s.raise()
	return r.snapshot(), nil
}

// complete fills a request in, and refuses one that cannot start.
func (s *Service) complete(record *api.Run) error {
	r := record.GetRequest()
	switch {
	case strings.TrimSpace(r.GetPrompt()) == "":
		return fault.New(fault.Invalid, "the prompt is empty")
	case len(r.GetPrompt()) > maxPrompt:
		return fault.New(fault.TooLarge, "the prompt is over the limit of %d MiB", maxPrompt>>20).Fix("attach the long part as a file")
	case len(r.GetKey())+len(r.GetModel())+len(r.GetEffort()) > api.MaxDescription, r.GetLimit().AsDuration() < 0, api.Approval_name[int32(r.GetApproval())] == "":
		return fault.New(fault.Invalid, "the run's key, model, effort, approval or time limit is out of range")
	}
	if r.GetConversation() != "" {
		before := s.last(r.GetConversation(), func(*api.Run) bool { return true }).GetRequest()
		if before == nil {
			return fault.New(fault.TaskNotFound, "the workspace has no conversation %.64q", r.GetConversation()).Fix("see `meshctl agent list`")
		}
		if r.GetProvider() != "" && r.GetProvider() != before.GetProvider() {
			return fault.New(fault.Invalid, "that conversation is with %s", before.GetProvider()).Fix("leave the provider out, or start another")
		}
		r.Provider, r.AcpCommand, r.Approval = before.GetProvider(), before.GetAcpCommand(), cmp.Or(r.Approval, before.Approval)
		r.Model, r.Effort, r.Dir = cmp.Or(r.GetModel(), before.GetModel()), cmp.Or(r.GetEffort(), before.GetEffort()), cmp.Or(r.GetDir(), before.GetDir())
	}
	if r.Provider = cmp.Or(r.GetProvider(), s.firstInstalled()); r.GetAcpCommand() != "" {
		r.Provider = "acp"
	}
	r.Limit = durationpb.New(cmp.Or(r.GetLimit().AsDuration(), defaultLimit))
	_, c, err := s.plan(record)
	if err != nil {
		return err
	}
	if info, err := os.Stat(c.Dir); err != nil || !info.IsDir() {
		return fault.New(fault.FileNotFound, "there is no directory %s to work in", c.Dir)
	}
	r.Dir = filepath.Clean(c.Dir)
	for i, a := range r.GetAttachments() {
		path := filepath.Join(attachments, record.GetId(), strconv.Itoa(i), filepath.Base("/"+a.GetName()))
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, a.GetContent(), 0o644)); err != nil {
			return err
		}
		r.Prompt += "\n\nAttached: " + path
	}
	r.Attachments = nil
	return nil
}

func (s *Service) firstInstalled() string {
	for _, p := range providers.All {
		if _, _, missing := s.plan(&api.Run{Request: &api.RunRequest{Provider: p.Name}}); missing == nil {
			return p.Name
		}
	}
	return providers.All[0].Name
}

// makeRoom forgets the oldest run that has ended, if there are too many.
func (s *Service) makeRoom() error {
	all := s.all()
	if len(all) < maxRuns {
		return nil
	}
	i := slices.IndexFunc(all, func(r *run) bool { return r.snapshot().Ended() })
	if i < 0 {
		return fault.New(fault.QuotaExceeded, "the workspace has %d runs that have not ended", maxRuns).Fix("wait, or cancel some")
	}
	all[i].journal.remove()
	_ = os.RemoveAll(filepath.Join(attachments, all[i].snapshot().GetId()))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runs = slices.Delete(all, i, i+1)
	return nil
}
