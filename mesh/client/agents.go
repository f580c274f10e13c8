package client

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/api/providers"
)

const maxForks = 32

// OfRun returns the workspace of a run or a conversation.
func (c *Client) OfRun(id string) *Workspace { return c.Workspace(api.EnvOf(id)) }

// Runs lists the runs in the workspaces that the member may use, newest first. The state is as users write it.
func (c *Client) Runs(ctx context.Context, f *api.RunFilter, state string) (_ *api.RunList, err error) {
	if f.State, err = parseWord("state", state, api.Run_State_name, api.Run_State.Word); err != nil {
		return nil, err
	}
	return api.NewRunsClient(c.conn).List(ctx, f)
}

// ParseApproval reads a mode as users write it. The empty one is nil.
func ParseApproval(mode string) (*api.Approval, error) {
	return parseWord("approval mode", strings.ReplaceAll(mode, "_", "-"), api.Approval_name, api.Approval.Word)
}

func parseWord[E ~int32](what, given string, all map[int32]string, word func(E) string) (*E, error) {
	var words []string
	for value := range E(len(all)) {
		if words = append(words, word(value)); word(value) == given {
			return &value, nil
		}
	}
	if given == "" {
		return nil, nil
	}
	return nil, fault.Unknown(fault.Invalid, what, given, words, "use one of "+strings.Join(words, ", "))
}

// Attach adds a local file to a request.
func Attach(r *api.RunRequest, f *os.File) error {
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, api.MaxInline+1))
	r.Attachments = append(r.Attachments, &api.RunRequest_Attachment{Name: strings.ToValidUTF8(filepath.Base(f.Name()), "_"), Content: content})
	if proto.Size(r) > api.MaxInline {
		return fault.New(fault.TooLarge, "the attachments are over the limit of %d MiB", api.MaxInline>>20).Fix("copy large files into the workspace first")
	}
	return err
}

// StartRun queues a run, and returns at once. A call that is cut off is repeated, and starts one run.
func (w *Workspace) StartRun(ctx context.Context, r *api.RunRequest) (run *api.Run, err error) {
	if r = proto.CloneOf(r); r.GetKey() == "" {
		r.Key = api.NewID("key")
	}
	if r.GetConversation() != "" {
		w = w.client.OfRun(r.GetConversation())
	}
	err = persist(ctx, func() (err error) {
		run, err = api.NewQueueClient(bound{w}).Start(ctx, r)
		return err
	})
	return run, err
}

// StartInForks runs one prompt in each of some new forks of the workspace, spread over the hosts. With a key,
// a second call finds the same forks. It returns the runs that have started even if others have not.
func (w *Workspace) StartInForks(ctx context.Context, r *api.RunRequest, n int, report func(*api.CreateEvent)) ([]*api.Run, error) {
	if n > maxForks || r.GetConversation() != "" {
		return nil, fault.New(fault.Invalid, "a run can have up to %d forks, and each begins a conversation of its own", maxForks)
	}
	original, err := w.Envs.Resolve(ctx, Empty)
	mesh, statusErr := w.client.Mesh.Status(ctx, Empty)
	if err := cmp.Or(err, statusErr); err != nil {
		return nil, err
	}
	env, hosts := original.GetEnv(), []string{original.GetNodeName()}
	for _, s := range mesh.GetNodes() {
		host, own := s.GetNode(), s.GetNode().GetMember() == env.GetOwner()
		if s.GetOnline() && host.IsHost() && host.GetId() != env.GetNode() && !host.GetDrained() && (own || host.GetRole() == api.Role_ROLE_SERVER && !host.GetPrivate()) {
			hosts = append(hosts, host.GetName())
		}
	}
	tag := sha256.Sum256([]byte(env.GetId() + cmp.Or(r.GetKey(), api.NewID("key"))))
	runs, errs := make([]*api.Run, n), make([]error, n)
	var forking sync.WaitGroup
	for i := range n {
		forking.Go(func() {
			name := fmt.Sprintf("%.20s-%x-%d", env.GetName(), tag[:3], i+1)
			_, errs[i] = w.client.Create(ctx, &api.CreateRequest{Name: name, Node: hosts[i%len(hosts)], Origin: &api.Origin{Env: env.GetId()}, Replicas: &api.Replicas{Count: new(uint32(0))}}, report)
			fork, made := w.client.Workspace(env.GetOwner()+"/"+name), errs[i] == nil
			if made || fault.Is(errs[i], fault.NameTaken) {
				runs[i], errs[i] = fork.StartRun(ctx, r)
			}
			if made && errs[i] != nil {
				_, _ = fork.Envs.Delete(context.WithoutCancel(ctx), &api.DeleteRequest{Purge: true})
			}
		})
	}
	forking.Wait()
	return slices.DeleteFunc(runs, func(r *api.Run) bool { return r == nil }), cmp.Or(errs...)
}

// FollowRun passes a run's events to take, from a cursor on: those so far or, with live, until it has ended.
func (c *Client) FollowRun(ctx context.Context, id string, cursor uint64, live bool, take func(*api.RunPage) error) (*api.Run, error) {
	w := c.OfRun(id)
	page, err := w.Agents.Read(ctx, &api.RunCursor{Run: id, Cursor: cursor})
	for err == nil {
		if err = take(page); err != nil || !page.GetMore() && (!live || page.GetRun().Ended()) {
			break
		}
		next := &api.RunCursor{Run: id, Cursor: page.GetCursor(), Wait: durationpb.New(pollTime)}
		err = insist(ctx, func() (err error) {
			page, err = w.Agents.Read(ctx, next)
			return err
		})
	}
	return page.GetRun(), err
}

// Install installs a provider's program in the workspace.
func (w *Workspace) Install(ctx context.Context, name string) error {
	p, err := providers.Find(name)
	if err != nil {
		return err
	}
	if p.Install == "" {
		return p.Missing()
	}
	if err = w.quietly(ctx, &api.StartRequest{Shell: p.Install}); fault.Is(err, fault.RemoteFailed) {
		return fault.New(fault.RemoteFailed, "`%s` failed: %s", p.Install, fault.From(err).Message)
	}
	return err
}

// LogIn stores a provider's key or token as a secret for every workspace that the member uses.
func (c *Client) LogIn(ctx context.Context, p providers.Provider, value []byte) (*api.SecretStatus, error) {
	key := p.Keys[slices.IndexFunc(p.Keys, func(k providers.Key) bool { return strings.HasPrefix(string(value), k.Prefix) })]
	status, err := c.Secrets.Set(ctx, &api.SecretRequest{Secret: &api.Secret{Name: key.Name, Hosts: []string{key.Host}, Everywhere: true}, Value: value})
	for _, other := range p.Keys {
		// The agent might prefer it to the new one.
		if err == nil && other.Host == key.Host && other.Name != key.Name {
			_, _ = c.Secrets.Remove(ctx, &api.Secret{Name: other.Name, Everywhere: true})
		}
	}
	return status, err
}
