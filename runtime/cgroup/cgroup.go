//go:build linux

// Package cgroup does what meshd needs of cgroups beyond runc's limits:
// delegation, freezing, killing and accounting. All but accounting uses the v2
// hierarchy, which hosts on cgroup v1 mount too, with no controllers.
package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

const mountPoint = "/sys/fs/cgroup"

func isV2(path string) bool {
	var s unix.Statfs_t
	return unix.Statfs(path, &s) == nil && s.Type == unix.CGROUP2_SUPER_MAGIC
}

// Unified reports whether the controllers are on cgroup v2.
var Unified = sync.OnceValue(func() bool { return isV2(mountPoint) })

// Check says whether this machine can host workspaces.
func Check() error {
	if !isV2(string(Path("").V2())) {
		return fault.New(fault.Setup, "no cgroup v2 hierarchy is mounted").
			Fix("boot with systemd.unified_cgroup_hierarchy=1, or mount cgroup2 on %s/unified", mountPoint)
	}
	enabled, _ := os.ReadFile(Path("").V2().file("cgroup.controllers"))
	for _, controller := range []string{"cpu", "memory", "pids"} {
		if _, err := os.Stat(string(Path("").in(controller))); err != nil || Unified() && !slices.Contains(strings.Fields(string(enabled)), controller) {
			return fault.New(fault.Setup, "the %s controller is off, so limits would not be enforced", controller).Fix("boot with cgroup_enable=%s", controller)
		}
	}
	return nil
}

// Dir is a cgroup's directory.
type Dir string

// Child returns a directory within.
func (d Dir) Child(name string) Dir { return Dir(d.file(name)) }

func (d Dir) file(name string) string { return filepath.Join(string(d), name) }

func (d Dir) write(name, value string) error { return os.WriteFile(d.file(name), []byte(value), 0) }

// Number reads a file that holds one number or, given a key, a "key value"
// line of one. What cannot be read is zero.
func (d Dir) Number(name, key string) int64 {
	data, _ := os.ReadFile(d.file(name))
	return number(data, key)
}

func number(data []byte, key string) int64 {
	for line := range strings.Lines(string(data)) {
		if value, ok := strings.CutPrefix(line, key); ok && (key == "" || strings.HasPrefix(value, " ")) {
			n, _ := strconv.ParseInt(strings.TrimSpace(value), 10, 64)
			return n
		}
	}
	return 0
}

// IDs reads cgroup.procs or cgroup.threads.
func (d Dir) IDs(name string) []int {
	data, _ := os.ReadFile(d.file(name))
	var ids []int
	for field := range strings.FieldsSeq(string(data)) {
		if id, err := strconv.Atoi(field); err == nil && id > 0 {
			ids = append(ids, id)
		}
	}
	return ids
}

// Walk visits the cgroup's descendants, children first, and then itself.
func (d Dir) Walk(visit func(Dir)) {
	entries, _ := os.ReadDir(string(d))
	for _, e := range entries {
		if e.IsDir() {
			d.Child(e.Name()).Walk(visit)
		}
	}
	visit(d)
}

// Populated reports whether any process is in the cgroup or beneath it.
func (d Dir) Populated() bool { return d.Number("cgroup.events", "populated") == 1 }

// Frozen reports whether the cgroup has been told to freeze.
func (d Dir) Frozen() bool { return d.Number("cgroup.freeze", "") == 1 }

// Freeze stops every process where it is, and returns once they have stopped.
func (d Dir) Freeze(ctx context.Context) error {
	if err := d.write("cgroup.freeze", "1"); err != nil {
		return err
	}
	return d.await(ctx, "frozen 1")
}

// Thaw undoes Freeze.
func (d Dir) Thaw() error { return d.write("cgroup.freeze", "0") }

// Kill ends every process, frozen or not, and returns once they are gone.
func (d Dir) Kill(ctx context.Context) error {
	err := d.write("cgroup.kill", "1")
	if err == nil {
		err = d.Empty(ctx)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// Empty waits until no process is left.
func (d Dir) Empty(ctx context.Context) error { return d.await(ctx, "populated 0") }

func (d Dir) await(ctx context.Context, event string) error {
	// The kernel spaces its notifications 10 ms apart, and most waits are shorter than that.
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		data, err := os.ReadFile(d.file("cgroup.events"))
		if err != nil || strings.Contains(string(data), event) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("wait for cgroup %s to be %q: %w", d, event, ctx.Err())
		}
	}
}

// Path is a cgroup's path from the root, the same in every hierarchy.
type Path string

// V2 is its directory in the v2 hierarchy.
func (p Path) V2() Dir { return p.in("unified") }

func (p Path) in(hierarchy string) Dir {
	if Unified() {
		hierarchy = ""
	}
	return Dir(filepath.Join(mountPoint, hierarchy, string(p)))
}

// Delegate makes a child in which the given user may make cgroups and start
// processes. The limits, which are on p itself, stay out of that user's reach.
func (p Path) Delegate(id int) (Dir, error) {
	child := p.V2().Child("commands")
	if err := os.MkdirAll(string(child), 0o755); err != nil {
		return "", err
	}
	// Starting a process in another cgroup takes write access to the nearest common ancestor.
	return child, errors.Join(
		os.Chown(string(child), id, id), os.Chmod(string(child), 0o755), os.Chown(child.file("cgroup.procs"), id, id),
		os.Chown(p.V2().file("cgroup.procs"), id, id),
		p.V2().write("cgroup.max.descendants", "16384"), p.V2().write("cgroup.max.depth", "8"))
}

// Remove removes an empty cgroup and its descendants from every hierarchy.
func (p Path) Remove() error {
	dirs := []string{string(p.V2())}
	if !Unified() {
		dirs, _ = filepath.Glob(filepath.Join(mountPoint, "*", string(p)))
	}
	var errs []error
	for _, dir := range dirs {
		Dir(dir).Walk(func(d Dir) {
			if err := os.Remove(string(d)); !errors.Is(err, fs.ErrNotExist) {
				errs = append(errs, err)
			}
		})
	}
	return errors.Join(errs...)
}

// CPUTime is how much the cgroup's processes have used.
func (p Path) CPUTime() time.Duration {
	return time.Duration(p.V2().Number("cpu.stat", "usage_usec")) * time.Microsecond
}

// Tasks counts processes and threads.
func (p Path) Tasks() int64 { return p.in("pids").Number("pids.current", "") }

// Memory is the bytes in use, less the file cache, which the kernel takes back as needed.
func (p Path) Memory() int64 {
	d := p.in("memory")
	if Unified() {
		return d.Number("memory.current", "") - d.Number("memory.stat", "inactive_file") - d.Number("memory.stat", "active_file")
	}
	return max(0, d.Number("memory.usage_in_bytes", "")-d.Number("memory.stat", "total_inactive_file")-d.Number("memory.stat", "total_active_file"))
}

// MemoryLimit reads the limit back. It is zero where none is enforced.
func (p Path) MemoryLimit() int64 {
	if Unified() {
		return p.V2().Number("memory.max", "")
	}
	return p.in("memory").Number("memory.limit_in_bytes", "")
}

// OOMKills returns what counts the processes that were killed for memory. It keeps a file open for good.
func (p Path) OOMKills() func() int64 {
	path := p.in("memory").file("memory.oom_control")
	if Unified() {
		path = p.V2().file("memory.events")
	}
	file, _ := os.Open(path)
	return func() int64 {
		data := make([]byte, 512)
		n, _ := file.ReadAt(data, 0)
		return number(data[:n], "oom_kill")
	}
}

// CanLimitSwap reports whether the kernel accounts for swap.
func CanLimitSwap() bool {
	_, err := os.Stat(Path("").in("memory").file("memory.memsw.limit_in_bytes"))
	return Unified() || err == nil
}
