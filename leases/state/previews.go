package state

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/destination"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	maxPreviews = 64
	// Previews have the tailnet ports from firstPort on.
	firstPort = 20000
	portCount = 40000
)

// funnelPorts are the only ones that Funnel serves.
var funnelPorts = []uint32{443, 8443, 10000}

// AtPort returns the preview with a tailnet port, and its workspace, or nils.
func (s *State) AtPort(port uint32) (*api.Env, *api.Preview) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	env := s.exposed[port]
	return env, find(env.GetPreviews(), func(p *api.Preview) bool { return p.GetTailnetPort() == port })
}

// AtDomain is AtPort for a domain.
func (s *State) AtDomain(domain string) (*api.Env, *api.Preview) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	env := s.domains[domain]
	return env, find(env.GetPreviews(), func(p *api.Preview) bool { return p.GetDomain() == domain })
}

// Public lists the public previews of a node's workspaces, in no order.
func (s *State) Public(node string) []*api.Preview {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.public(node)
}

func (s *State) public(node string) (all []*api.Preview) {
	for port, env := range s.exposed {
		for _, p := range env.GetPreviews() {
			if env.GetNode() == node && p.GetTailnetPort() == port && p.GetTo() == api.Audience_AUDIENCE_PUBLIC {
				all = append(all, p)
			}
		}
	}
	return all
}

func (t *txn) changePreview(c *api.Command_PreviewChange) error {
	env, err := t.changeable(c.GetEnv(), false)
	if err != nil {
		return err
	}
	p := clone(cmp.Or(c.GetPreview(), &api.Preview{}))
	old := env.Preview(p.GetPort())
	env.Previews = slices.DeleteFunc(env.Previews, func(other *api.Preview) bool { return other == old })
	switch {
	case p.GetPort() == 0 || p.GetPort() > 65535:
		return fault.New(fault.Invalid, "%d is not a port", p.GetPort()).Fix("give one from 1 to 65535")
	case c.GetRemove() && old == nil:
		return fault.New(fault.NotFound, "port %d of %s has no preview", p.GetPort(), env.GetName()).Fix("see `meshctl preview list`")
	case c.GetRemove():
		t.record(t.member, "preview.remove", env, "%d", p.GetPort())
	case len(env.GetPreviews()) >= maxPreviews || len(t.exposed) >= portCount:
		return fault.New(fault.QuotaExceeded, "a workspace can have %d previews, and a mesh %d", maxPreviews, portCount).Fix("remove one")
	default:
		if err := t.fitPreview(env, p, old, c.GetByAgent()); err != nil {
			return err
		}
		env.Previews = append(env.Previews, p)
		slices.SortFunc(env.Previews, func(a, b *api.Preview) int { return cmp.Compare(a.GetPort(), b.GetPort()) })
		t.record(t.member, "preview.add", env, "%s", strings.TrimSpace(fmt.Sprint(p.GetPort(), " to ", p.GetTo().Word(), " ", p.GetDomain())))
	}
	t.put(t.at, env)
	return nil
}

// fitPreview checks a preview, and gives it its ports.
func (t *txn) fitPreview(env *api.Env, p, old *api.Preview, byAgent bool) (err error) {
	// Starting from the log's index, a port is not soon given out again. A browser
	// would hand the next workspace the last one's storage and service workers.
	p.TailnetPort, p.FunnelPort = old.GetTailnetPort(), 0
	for next := t.at; p.GetTailnetPort() == 0; next++ {
		if port := firstPort + uint32(next%portCount); t.exposed[port] == nil {
			p.TailnetPort = port
		}
	}
	if p.GetDomain() != "" {
		if p.Domain, err = t.freeDomain(env, p); err != nil {
			return err
		}
		p.To = api.Audience_AUDIENCE_PUBLIC
	}
	origin, public := t.Roster.Node(env.GetNode()).GetPreviewOrigin(), p.GetTo() == api.Audience_AUDIENCE_PUBLIC
	switch {
	case api.Audience_name[int32(p.GetTo())] == "":
		return fault.New(fault.Invalid, "the preview's audience is not members, tailnet or public")
	case public && byAgent && !t.Roster.GetAgentsPublish() && (old.GetTo() != p.GetTo() || old.GetDomain() != p.GetDomain()):
		return fault.New(fault.NotAllowed, "an agent may not make a preview public on this mesh").
			Fix("ask the user to do it with `meshctl preview add`, or an admin to run `meshctl preview agents allow`")
	case p.GetTo() == api.Audience_AUDIENCE_MEMBERS || p.GetDomain() != "":
		return nil
	case origin == "":
		return fault.New(fault.Invalid, "this mesh is not on a tailnet").Fix("leave the preview to members, or give it a domain")
	case !public:
		return nil
	case !strings.HasPrefix(origin, "https:"):
		return fault.New(fault.Invalid, "this tailnet issues no certificates, so it has no Funnel").Fix("turn HTTPS on for the tailnet, or give the preview a domain")
	}
	p.FunnelPort = old.GetFunnelPort()
	return t.takeFunnelPort(t.public(env.GetNode()), env.GetNode(), p)
}

func (t *txn) takeFunnelPort(taken []*api.Preview, node string, p *api.Preview) error {
	for _, port := range funnelPorts {
		if p.GetFunnelPort() == 0 && !slices.ContainsFunc(taken, func(other *api.Preview) bool { return other.GetFunnelPort() == port }) {
			p.FunnelPort = port
		}
	}
	if p.GetFunnelPort() == 0 {
		return fault.New(fault.QuotaExceeded, "%s has %d previews on Funnel, which has no more ports", t.Roster.Node(node).GetName(), len(funnelPorts)).
			Fix("remove one, or give this one a domain")
	}
	return nil
}

func (t *txn) freeDomain(env *api.Env, p *api.Preview) (string, error) {
	domain, err := destination.Parse(p.GetDomain())
	if err != nil || domain.Port != 0 || !strings.Contains(domain.Name, ".") || strings.Contains(domain.Name, "*") {
		return "", fault.New(fault.Invalid, "%.100q is not a domain", p.GetDomain()).Fix("write one such as app.example.com")
	}
	if other := t.domains[domain.Name]; other != nil && (other.GetId() != env.GetId() || other.Preview(p.GetPort()).GetDomain() != domain.Name) {
		return "", fault.New(fault.NameTaken, "another preview has the domain %s", domain.Name).Fix("remove that one, or choose another")
	}
	return domain.Name, nil
}

func (t *txn) letAgentsPublish(allowed bool) error {
	if err := t.needAdmin("say whether agents may make previews public"); err != nil {
		return err
	}
	t.record(t.member, "preview.agents", nil, "allowed=%t", allowed)
	return t.editRoster(func(r Roster) error {
		r.AgentsPublish = allowed
		return nil
	})
}
