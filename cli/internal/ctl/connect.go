package ctl

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
)

const (
	// leaveIdle is how long a node that meshctl has started outlasts its last client.
	leaveIdle = "30m"
	// rivalTime is how long to wait for a node that another command is starting.
	rivalTime = 30 * time.Second
)

// openClient returns a client that starts this machine's node if that is a device and is not running.
// Once it has been connected it starts none, so that a long-lived bridge does not undo `meshd down`.
func openClient(stateDir string) (*client.Client, error) {
	sockets, err := statedir.Sockets(stateDir)
	var met atomic.Bool
	return client.Over(func(ctx context.Context) (net.Conn, error) {
		conn, err := client.Dial(ctx, sockets)
		if fault.Is(err, fault.NodeNotRunning) && !met.Load() {
			if dir, _ := statedir.ForNode(stateDir); dir.IsDevice() {
				conn, err = startDevice(ctx, dir)
			}
		}
		if err == nil {
			met.Store(true)
		}
		return conn, err
	}), err
}

func startDevice(ctx context.Context, dir statedir.Dir) (net.Conn, error) {
	deadline := time.Now().Add(rivalTime)
	for {
		_, err := runMeshd[none]("up", "-d", "--leave-idle", leaveIdle, "--state-dir", string(dir))
		if conn, dialErr := client.Dial(ctx, []string{dir.Socket()}); dialErr == nil || err == nil {
			return conn, dialErr
		}
		if !fault.Is(err, fault.Conflict) || time.Now().After(deadline) {
			return nil, err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// runMeshd runs the meshd that is beside this program, for its data. What it tells a person, such as a login URL, goes to stderr.
func runMeshd[T any](args ...string) (data T, err error) {
	meshd, err := app.Beside("meshd")
	if err != nil {
		return data, err
	}
	cmd := exec.Command(meshd, append(args, "-o", "json")...)
	cmd.Stderr = os.Stderr
	out, runErr := cmd.Output()
	var report struct {
		Data    T
		Failure *fault.Error
	}
	switch {
	case json.Unmarshal(out, &report) != nil:
		return data, fault.New(fault.Setup, "`meshd %s` failed: %v", strings.Join(args, " "), runErr)
	case report.Failure != nil:
		return data, report.Failure
	}
	return report.Data, nil
}
