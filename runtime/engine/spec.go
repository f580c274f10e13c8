//go:build linux

package engine

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/runtime/cgroup"
	"github.com/meshd-project/meshd/runtime/layout"
)

const (
	cpuPeriod = 100_000
	// guestThreads is room above the process limit, so that a fork bomb leaves the guest able to end it.
	guestThreads = 128
)

// Spec is what differs between containers.
type Spec struct {
	// Disk is the id of the disk that holds Upper and Work.
	Disk, Upper, Work string
	// Layers are the image's directories, topmost first.
	Layers []string
	// Env, User and Dir come from the image.
	Env       []string
	User, Dir string
	Limits    *api.Limits
}

func (s Spec) root() mount.Mount {
	ids := fmt.Sprintf("0:%d:%d", layout.FirstID, layout.IDCount)
	lower := ""
	for _, layer := range s.Layers {
		lower += ":" + layer
	}
	return mount.Mount{Type: "overlay", Source: "overlay", Options: []string{
		"lowerdir=" + lower[1:], "upperdir=" + s.Upper, "workdir=" + s.Work, "uidmap=" + ids, "gidmap=" + ids,
		// With these off, the upper directory is complete in itself, and can be copied anywhere.
		"index=off", "metacopy=off", "redirect_dir=off",
	}}
}

func (e *Engine) specOptions(id string, s Spec, commands cgroup.Dir, users string) []oci.SpecOpts {
	ids := []specs.LinuxIDMapping{{HostID: layout.FirstID, Size: layout.IDCount}}
	return []oci.SpecOpts{
		oci.WithProcessArgs(layout.Guest, "serve", "--user="+s.User, "--dir="+s.Dir),
		oci.WithEnv(s.Env),
		oci.WithHostname("workspace"),
		oci.WithUserNamespace(ids, ids),
		oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.UserNamespace, Path: users}),
		oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.CgroupNamespace}),
		oci.WithCgroup(string(e.cgroup(id))),
		oci.WithAnnotations(map[string]string{"io.containerd.runc.v2.group": "workspaces"}),
		// For sudo.
		oci.WithNewPrivileges,
		// The guest reads which system call a process is blocked in.
		oci.WithAddedCapabilities([]string{"CAP_SYS_PTRACE"}),
		oci.WithMounts([]specs.Mount{
			{Destination: "/sys/fs/cgroup", Type: "cgroup", Source: "cgroup", Options: []string{"ro", "nosuid", "noexec", "nodev"}},
			{Destination: layout.Guest, Type: "bind", Source: e.programs.guest, Options: []string{"bind", "ro"}},
			{Destination: layout.Cgroup, Type: "bind", Source: string(commands), Options: []string{"bind", "rw"}},
		}),
		// The memory limit is what bounds it.
		oci.WithDevShmSize(1 << 30),
		seccomp.WithDefaultProfile(),
		allowClone3,
		withLimits(s.Limits),
	}
}

// allowClone3 lets the guest start a command straight in its cgroup, where
// moving it there would wait for an RCU grace period. The default profile
// forbids clone3 since seccomp cannot see its flags, and one of them would make
// a user namespace. So newUsers tells the kernel to refuse those instead.
func allowClone3(_ context.Context, _ oci.Client, _ *containers.Container, s *oci.Spec) error {
	rules := slices.DeleteFunc(s.Linux.Seccomp.Syscalls, func(r specs.LinuxSyscall) bool { return slices.Equal(r.Names, []string{"clone3"}) })
	rules = append(rules, specs.LinuxSyscall{Names: []string{"clone3"}, Action: specs.ActAllow})
	s.Linux.Seccomp.Syscalls = rules
	// runc compiles the profile for each at every start, and Debian's kernel has this one off.
	s.Linux.Seccomp.Architectures = slices.DeleteFunc(s.Linux.Seccomp.Architectures, func(a specs.Arch) bool { return a == specs.ArchX32 })
	return nil
}

func withLimits(l *api.Limits) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, _ *containers.Container, s *oci.Spec) error {
		devices := s.Linux.Resources.Devices
		s.Linux.Resources = resources(l)
		s.Linux.Resources.Devices = devices
		s.Linux.Sysctl = map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"}
		// The guest sets its own.
		s.Process.Rlimits = nil
		return nil
	}
}

func resources(l *api.Limits) *specs.LinuxResources {
	r := &specs.LinuxResources{
		CPU:    &specs.LinuxCPU{Quota: new(int64(l.GetCpus() * cpuPeriod)), Period: new(uint64(cpuPeriod))},
		Memory: &specs.LinuxMemory{Limit: new(l.GetMemoryBytes())},
		Pids:   &specs.LinuxPids{Limit: new(l.GetProcesses() + guestThreads)},
	}
	if cgroup.CanLimitSwap() {
		// Memory and swap together, so no swap.
		r.Memory.Swap = r.Memory.Limit
	}
	return r
}
