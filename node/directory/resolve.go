package directory

import (
	"context"
	"os"

	"tailscale.com/atomicfile"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// Confirm runs a look-up on the local copy and, if it finds nothing, once more
// with the leader's latest: what another node has just made is not "not found".
func Confirm[T any](ctx context.Context, d *Directory, look func() (T, error)) (T, error) {
	before := d.Index()
	found, err := look()
	if err == nil {
		return found, nil
	}
	if d.Sync(ctx); d.Index() > before {
		return look()
	}
	return found, err
}

// Target finds the workspace that a local client's call is about: the one in its header, else the selected one.
func (d *Directory) Target(ctx context.Context) (*api.Env, error) {
	if ref := api.HeaderEnv.Get(ctx); ref != "" {
		return d.Find(ctx, ref)
	}
	if id := d.Selected(); id != "" {
		env, err := d.Find(ctx, id)
		if !fault.Is(err, fault.EnvNotFound) {
			return env, err
		}
	}
	return nil, fault.New(fault.NoEnvSelected, "no workspace is named and none is selected").
		Fix("name one, select one with `meshctl env use ENV`, or make one with `meshctl env create`")
}

// Find finds a workspace that this node's member may use.
func (d *Directory) Find(ctx context.Context, ref string) (*api.Env, error) {
	return Confirm(ctx, d, func() (*api.Env, error) {
		member := d.Self().GetMember()
		env, err := d.Resolve(member, ref)
		if err != nil {
			for _, env := range d.Unregistered() {
				if state.Refers(ref, env) && d.Roster().MayUse(member, env) {
					return env, nil
				}
			}
		}
		return env, err
	})
}

// SelectedFile in the state directory has the selected workspace's id.
const SelectedFile = "selected"

// Selected is the id of the workspace for calls that name none.
func (d *Directory) Selected() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.selected == nil {
		id, _ := os.ReadFile(d.Dir.Join(SelectedFile))
		d.selected = new(string(id))
	}
	return *d.selected
}

// Select changes it.
func (d *Directory) Select(id string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.selected = &id
	return atomicfile.WriteFile(d.Dir.Join(SelectedFile), []byte(id), 0o600)
}

// Place chooses the host for a new workspace or an image: the one named, else
// one of the member's own, else the least loaded server.
func (d *Directory) Place(ctx context.Context, named, team string) (*api.Node, error) {
	return Confirm(ctx, d, func() (*api.Node, error) {
		roster, self := d.Roster(), d.Self()
		if named != "" {
			host, err := roster.NodeNamed(named)
			if err == nil {
				err = roster.MayPlace(self.GetMember(), team, host)
			}
			return host, err
		}
		var refusal error = fault.New(fault.NodeNotFound, "no host that would take your workspace is online").
			Fix("check `meshctl node list`, or name one with --node")
		var best *api.Node
		for _, host := range roster.Hosts() {
			if !d.Links.Online(host.GetId()) || host.GetDrained() || host.GetMember() != self.GetMember() && host.GetRole() != api.Role_ROLE_SERVER {
				continue
			}
			if err := roster.MayPlace(self.GetMember(), team, host); err != nil {
				refusal = err
			} else if best == nil || d.cost(host, self) < d.cost(best, self) {
				best = host
			}
		}
		if best == nil {
			return nil, refusal
		}
		return best, nil
	})
}

// Crowding is how many workspaces a host has for each CPU.
func (d *Directory) Crowding(host *api.Node) float64 {
	return float64(d.Load(host.GetId())) / float64(max(host.GetCpus(), 1))
}

// cost ranks hosts: this one, then the member's others, then the rest, each by crowding.
func (d *Directory) cost(host, self *api.Node) float64 {
	const tier = 1e9
	switch {
	case host.GetId() == self.GetId():
		return 0
	case host.GetMember() == self.GetMember():
		return tier + d.Crowding(host)
	}
	return 2*tier + d.Crowding(host)
}
