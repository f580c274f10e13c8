//go:build linux

package proc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/output"
)

// Piped is a process whose standard streams the guest reads and writes itself.
type Piped struct {
	*Process
	Stdin, Stdout *os.File
	stderr        func() []byte
}

// StartPiped starts a command. The caller must Close it.
func (s *Spawner) StartPiped(c Command) (*Piped, error) {
	const keptStderr = 4 << 10
	p, ours := &Piped{}, make([]*os.File, 3)
	var err error
	for i := range ours {
		mine, theirs, failure := output.Pipe(c.User.UID, c.User.GID, i > 0)
		defer theirs.Close()
		ours[i], c.Files, err = mine, append(c.Files, theirs), errors.Join(err, failure)
	}
	if err == nil {
		p.Process, err = s.Start(c)
	}
	if err != nil {
		_, _, _ = ours[0].Close(), ours[1].Close(), ours[2].Close()
		return nil, err
	}
	p.Stdin, p.Stdout, p.stderr = ours[0], ours[1], output.Tail(ours[2], keptStderr)
	return p, nil
}

// Stderr is the end of what the process has written there.
func (p *Piped) Stderr() string {
	return strings.ToValidUTF8(strings.TrimSpace(string(p.stderr())), "\uFFFD")
}

// Close ends the process and all that it has started.
func (p *Piped) Close() {
	p.Kill(0)
	_, _ = p.Stdin.Close(), p.Stdout.Close()
	p.Release()
}

// Dismiss asks the process to end, and leaves what it has detached, such as a server.
func (p *Piped) Dismiss() {
	_ = p.Stdin.Close()
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.Done:
	case <-time.After(5 * time.Second):
		p.Signal(syscall.SIGKILL)
	}
	_ = p.Stdout.Close()
	p.Release()
}

// Run runs a command to its end. Its error has what it has said on stderr.
func (s *Spawner) Run(ctx context.Context, c Command, stdin io.Reader, stdout io.Writer) error {
	p, err := s.StartPiped(c)
	if err != nil {
		return err
	}
	defer p.Close()
	defer context.AfterFunc(ctx, func() { p.Kill(0) })()
	go func() {
		if stdin != nil {
			_, _ = io.Copy(p.Stdin, stdin)
		}
		_ = p.Stdin.Close()
	}()
	if _, err := io.Copy(stdout, p.Stdout); err != nil {
		return err
	}
	if <-p.Done; p.ExitCode() != 0 {
		return cmp.Or(context.Cause(ctx), error(fault.New(fault.RemoteFailed, "%s failed: %s", c.Argv[0], p.Stderr())))
	}
	return nil
}
