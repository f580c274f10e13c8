//go:build linux

package proc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/runtime/guest/output"
)

// Piped is a process whose standard streams the guest reads and writes itself.
type Piped struct {
	*Process
	Stdin, Stdout *os.File
	stderr        *output.Pump

	mu   sync.Mutex
	said *output.Log
}

// StartPiped starts a command. The caller must Close it.
func (s *Spawner) StartPiped(c Command) (*Piped, error) {
	const keptStderr = 4 << 10
	p, ours := &Piped{said: output.NewLog(0, keptStderr)}, make([]*os.File, 3)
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
	p.Stdin, p.Stdout = ours[0], ours[1]
	p.stderr = output.NewPump(ours[2], func(data []byte) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.said.Append(data)
	}, func() {})
	return p, nil
}

// Stderr is the end of what the process has written there.
func (p *Piped) Stderr() string {
	p.stderr.Flush()
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.ToValidUTF8(strings.TrimSpace(string(p.said.Read(0, int(p.said.Size())).GetData())), "\uFFFD")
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
