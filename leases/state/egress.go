package state

import (
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/destination"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	maxDomains = 1000
	maxOpened  = 100
)

func (t *txn) setEgress(set *api.Command_SetEgress) error {
	env, err := t.changeable(set.GetEnv(), false)
	if err != nil {
		return err
	}
	mode, given := set.GetEgress().GetMode(), set.GetEgress().GetDomains()
	switch {
	case api.Egress_Mode_name[int32(mode)] == "" || (mode == api.Egress_MODE_LIST) != (len(given) > 0):
		return fault.New(fault.Invalid, "a policy is open, none, or a list of domains").Fix("give one of the three")
	case len(given) > maxDomains:
		return fault.New(fault.TooLarge, "a policy can list %d domains", maxDomains).Fix("cover several with *.NAME")
	}
	env.Egress = &api.Egress{Mode: mode}
	if env.Egress.Domains, err = destination.Clean(given, destination.NameOnly); err != nil {
		return err
	}
	t.put(t.at, env)
	t.record(t.member, "egress.set", env, "%.256s", strings.Join(append([]string{mode.Word()}, env.GetEgress().GetDomains()...), " "))
	return nil
}

// open is for the host's own member only: the network around it is theirs, not an admin's.
func (t *txn) open(o *api.Opening) error {
	return t.editRoster(func(r Roster) error {
		host, err := r.NodeNamed(o.GetNode())
		if err != nil {
			return err
		}
		if !host.IsHost() || host.GetMember() != t.member {
			return fault.New(fault.NotAllowed, "only a host's own member may open private destinations for it, and %s is %s's %s", host.GetName(), host.GetMember(), host.GetRole().Word())
		}
		given, err := destination.Clean(o.GetDestinations(), func(p destination.Pattern) error {
			if o.GetRemove() && !slices.Contains(host.GetOpened(), p.String()) {
				return fault.Unknown(fault.NotFound, "opened destination", p.String(), host.GetOpened(), "see `meshctl egress show`")
			}
			return nil
		})
		if err != nil {
			return err
		}
		if host.Opened = slices.DeleteFunc(host.Opened, func(d string) bool { return slices.Contains(given, d) }); !o.GetRemove() {
			host.Opened = append(host.Opened, given...)
		}
		if len(host.GetOpened()) > maxOpened || CheckNode(host) != nil {
			return fault.New(fault.TooLarge, "a host can open %d destinations", maxOpened).Fix("cover several with a range")
		}
		t.record(t.member, "egress.allow", nil, "%s on %s, remove=%t", strings.Join(given, " "), host.GetName(), o.GetRemove())
		return nil
	})
}
