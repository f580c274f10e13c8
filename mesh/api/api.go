// Package api is the protobuf API that clients, nodes and guests share, with
// the headers, limits and names that go with it.
package api

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/metadata"
)

// Version is the release of these programs. Release builds set it at link time.
var Version = "0.1.0-dev"

// Header is the name of a call's metadata entry.
type Header string

// Headers that a client sets.
const (
	// HeaderEnv names the workspace. Nodes replace a name with the id, and return that as a trailer.
	HeaderEnv Header = "meshd-env-bin"
	// HeaderNode names the host of a ROUTE_NODE call.
	HeaderNode Header = "meshd-node-bin"
	// HeaderCall is the id of a changing call, the same on each retry.
	HeaderCall Header = "meshd-call"
	// HeaderBoot marks a retry, with the boot that the first try may have met.
	HeaderBoot Header = "meshd-boot"
)

// Headers that nodes set, whatever a client sent.
const (
	// HeaderIndex is the log index that the calling node has seen.
	HeaderIndex Header = "meshd-index"
	// HeaderToken is the fencing token of a call that needs the lease. As a
	// trailer, it tells a client that it holds a lease, and is zero unless that was granted anew.
	HeaderToken Header = "meshd-token"
	// HeaderMember tells a guest who is calling.
	HeaderMember Header = "meshd-member"
)

// Get reads the header of an incoming call.
func (h Header) Get(ctx context.Context) string {
	values := metadata.ValueFromIncomingContext(ctx, string(h))
	if len(values) == 0 {
		return ""
	}
	return values[len(values)-1]
}

// Number reads a numeric header, which is zero when absent.
func (h Header) Number(ctx context.Context) uint64 {
	n, _ := strconv.ParseUint(h.Get(ctx), 10, 64)
	return n
}

// Set adds the header to outgoing calls, unless the value is empty.
func (h Header) Set(ctx context.Context, value string) context.Context {
	if value == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, string(h), value)
}

// SetNumber is Set for a number.
func (h Header) SetNumber(ctx context.Context, n uint64) context.Context {
	return h.Set(ctx, strconv.FormatUint(n, 10))
}

// NewID returns 80 random bits behind a prefix and an underscore, which no
// name can contain.
func NewID(prefix string) string {
	return prefix + "_" + strings.ToLower(rand.Text()[:16])
}

// IsHost reports whether the node runs workspaces and carries the log.
func (n *Node) IsHost() bool {
	return n.GetRole() == Role_ROLE_HOST || n.GetRole() == Role_ROLE_SERVER
}

// Expiry is when the lease ends if none of its holds is renewed.
func (l *Lease) Expiry() time.Time {
	var last time.Time
	for _, h := range l.GetHolds() {
		if at := h.GetExpiresAt().AsTime(); at.After(last) {
			last = at
		}
	}
	return last
}

// End is the offset after the span's last byte.
func (s *Span) End() uint64 { return s.GetOffset() + uint64(len(s.GetData())) }

// Complete reports whether the head reaches the end of what has been written.
func (s *Stream) Complete() bool { return s.GetHead().End() == s.GetSize() }

// Final reports whether the task has ended, and no output follows this.
func (o *TaskOutput) Final() bool {
	return o.GetTask().GetExit() != nil && o.GetStdout().Complete() && o.GetStderr().Complete()
}

// In a workspace's activity a command stands between these marks, which are
// the ones that shells send to terminals for the same purpose.
const (
	MarkCommand = "\x1b]133;B\a"
	MarkOutput  = "\x1b]133;C\a"
)

// State is a task's state as users read it.
func (t *Task) State() string {
	switch {
	case t.GetExit() == nil:
		return "running"
	case t.GetLingers():
		return "exited, children running"
	}
	return t.GetExit().GetCause().Word()
}

// Kind is what sort of task it is, as users read it.
func (t *Task) Kind() string {
	switch {
	case t.GetTerminal():
		return "terminal"
	case t.GetBackground():
		return "background"
	}
	return "command"
}

// Explain says why a task ended, unless it simply exited.
func (e *Exit) Explain() string {
	return map[Exit_Cause]string{
		Exit_CAUSE_TIMEOUT:       "it ran out of time, and was ended with all that it had started",
		Exit_CAUSE_STOPPED:       "it was stopped",
		Exit_CAUSE_OUT_OF_MEMORY: "the workspace ran out of memory, and the kernel killed the largest process",
		Exit_CAUSE_LEASE_LOST:    "the workspace's lease passed to another holder, which ended it",
	}[e.GetCause()]
}

// DefaultName is the name of a workspace that was given none.
func DefaultName(id string) string {
	return "ws-" + id[len(id)-6:]
}

// Word is the role as users read it.
func (r Role) Word() string { return word(r.String(), "ROLE_") }

// Word is the state as users read it.
func (s EnvState) Word() string { return word(s.String(), "ENV_STATE_") }

// Word is the cause as users read it.
func (c Exit_Cause) Word() string { return word(c.String(), "CAUSE_") }

// Word is the kind of prompt as users read it.
func (p Screen_Prompt) Word() string { return word(p.String(), "PROMPT_") }

// Word is the audience as users read it.
func (a Audience) Word() string { return word(a.String(), "AUDIENCE_") }

// Word is the mode as users read it.
func (m Egress_Mode) Word() string { return word(m.String(), "MODE_") }

// Preview returns the workspace's preview of a port, or nil.
func (e *Env) Preview(port uint32) *Preview {
	for _, p := range e.GetPreviews() {
		if p.GetPort() == port {
			return p
		}
	}
	return nil
}

// Placeholder is what a workspace has instead of a secret's value. It depends on
// the name alone, so it stays good when the value or the lease holder changes.
func (s *Secret) Placeholder() string { return "meshd-secret-" + s.GetName() + "-placeholder" }

// Word is the kind of checkpoint as users read it.
func (k Checkpoint_Kind) Word() string { return word(k.String(), "KIND_") }

// Left returns how the workspace last left a host, or nil if it never has.
func (e *Env) Left(node string) *Move {
	for _, m := range slices.Backward(e.GetFormer()) {
		if m.GetNode() == node {
			return m
		}
	}
	return nil
}

// Keepers lists the hosts that have the workspace's files or are getting them.
func (e *Env) Keepers() []string {
	keepers := append([]string{e.GetNode()}, e.GetReplicaNodes()...)
	if e.GetMove() != nil {
		keepers = append(keepers, e.GetMove().GetNode())
	}
	return keepers
}

func word(name, prefix string) string { return strings.ToLower(strings.TrimPrefix(name, prefix)) }

// GuestProgram is where every workspace has the guest, whose subcommands a client may run.
const GuestProgram = "/.meshd/meshd-guest"

// SFTPCommand is the guest's subcommand that serves SFTP on stdin and stdout.
const SFTPCommand = "sftp"

// BlobWriter is an io.Writer that sends each write as a message.
type BlobWriter func(*Blob) error

func (send BlobWriter) Write(data []byte) (int, error) { return len(data), send(&Blob{Data: data}) }
