package state

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// DefaultProfiles are the profiles that a new mesh starts with.
func DefaultProfiles() []*api.Profile {
	profile := func(name string, cpus float64, memoryGiB, diskGiB, processes int64, maxEnvs uint32) *api.Profile {
		return &api.Profile{
			Name: name, MaxEnvs: maxEnvs, Idle: durationpb.New(15 * time.Minute), Default: name == "standard",
			Limits: &api.Limits{Cpus: cpus, MemoryBytes: memoryGiB << 30, DiskBytes: diskGiB << 30, Processes: processes},
		}
	}
	return []*api.Profile{
		profile("small", 1, 1, 10, 1024, 200),
		profile("standard", 2, 4, 20, 4096, 100),
		profile("large", 8, 16, 100, 16384, 10),
	}
}

func (t *txn) setProfile(p *api.Profile) error {
	if err := t.needAdmin("change a profile"); err != nil {
		return err
	}
	if err := fault.CheckName("profile", p.GetName()); err != nil {
		return err
	}
	l := p.GetLimits()
	if cpusOK := l.GetCpus() >= 0.01 && l.GetCpus() <= 4096; !cpusOK || l.GetMemoryBytes() < 64<<20 ||
		l.GetDiskBytes() < 64<<20 || l.GetProcesses() < 64 || l.GetProcesses() > 1<<22 || p.GetIdle().AsDuration() < 0 {
		return fault.New(fault.Invalid, "profile %s has a limit out of range", p.GetName()).
			Fix("give it 0.01 to 4096 CPUs, 64 to 4194304 processes, and at least 64 MiB each of memory and disk")
	}
	t.record(t.member, "profile.set", nil, "%s", p.GetName())
	return t.editRoster(func(r Roster) error {
		p := clone(p)
		i := slices.Index(names(r.GetProfiles()), p.GetName())
		if i < 0 {
			i, r.Profiles = len(r.Profiles), append(r.Profiles, p)
		}
		// There is always one default: it moves only when another claims it.
		p.Default = p.GetDefault() || r.Profiles[i].GetDefault()
		r.Profiles[i] = p
		for _, other := range r.GetProfiles() {
			other.Default = other == p && p.GetDefault() || other.GetDefault() && !p.GetDefault()
		}
		return nil
	})
}
