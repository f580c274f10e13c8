package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"time"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/beat"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/identity"
	"github.com/meshd-project/meshd/mesh/statedir"
	"github.com/meshd-project/meshd/node/config"
	"github.com/meshd-project/meshd/node/directory"
	"github.com/meshd-project/meshd/node/enrol"
)

const (
	announcePause = 5 * time.Second
	// settleTime is how long a starting node waits for a leader, so that a command which follows at once finds one.
	settleTime = 2500 * time.Millisecond
)

func (n *node) joining() bool { return n.Invite != nil || n.HostName != "" }

// decideRole settles whether the node founds, joins or resumes, and as what.
func (n *node) decideRole(context.Context) (err error) {
	joined, err := directory.LoadView(n.Dir, n.state)
	if err != nil {
		return err
	}
	hasLog, wantsHost := n.Dir.Has(statedir.RaftDir), n.Server != nil && *n.Server || n.Private != nil && *n.Private
	switch {
	case n.Dir.Has(statedir.RemovedFile):
		return state.NotMember()
	case n.joining() && (joined || hasLog):
		return fault.New(fault.Conflict, "the node in %s is in a mesh already", n.Dir).Fix("start it with `meshd up`, or run `meshd leave` first")
	case n.joining():
		n.isHost = (n.Invite.GetHost() || wantsHost) && !n.Device && statedir.Privileged()
		if n.Invite.GetHost() && !n.Device && !n.isHost && !wantsHost {
			n.Tell("Joining as a device: a host needs Linux and root.")
		}
	default:
		n.founds = !joined
	}
	if (joined || hasLog) && !n.Dir.Has(keyFile) {
		return fault.New(fault.Setup, "the node's key %s is missing", n.Dir.Join(keyFile)).Fix("restore it, or run `meshd leave --force` and join again")
	}
	if n.id, err = identity.Load(n.Dir.Join(keyFile)); err != nil {
		return err
	}
	n.isHost = n.isHost || n.founds || hasLog || n.state.Roster().Node(n.id.ID).IsHost()
	return n.checkRole(wantsHost, n.founds && !hasLog)
}

func (n *node) checkRole(wantsHost, newMesh bool) error {
	switch {
	case (n.isHost || wantsHost) && !statedir.Privileged():
		return fault.New(fault.Setup, "a host needs Linux and root").Fix("run it with sudo, or add this machine to a mesh as a device with `meshd join`")
	case n.isHost && n.Device && !n.joining(), wantsHost && !n.isHost:
		return fault.New(fault.Usage, "a mesh's founder is a host, and a node stays the host or the device that it joined as").
			Fix("leave out --device, --server and --private")
	case newMesh:
		return fault.CheckName("member", n.Member)
	}
	return nil
}

// describe is this node as it sees itself.
func (n *node) describe() *api.Node {
	self := &api.Node{
		Id: n.id.ID, Name: n.Config.Name, Role: api.Role_ROLE_DEVICE, SealKey: n.id.Seal.PublicKey().Bytes(),
		Cpus: uint32(runtime.NumCPU()), Version: api.Version,
	}
	if !n.isHost {
		return self
	}
	if addrs, err := n.network.Advertise(n.listener); err == nil {
		n.links.Addrs.Store(&addrs)
	}
	if addrs := n.links.Addrs.Load(); addrs != nil {
		self.Addrs = *addrs
	}
	if n.tailnet != nil {
		self.PreviewOrigin = n.tailnet.Origin()
	}
	self.Role, self.Private = api.Role_ROLE_HOST, n.Private != nil && *n.Private
	if n.founds || n.Server != nil && *n.Server {
		self.Role = api.Role_ROLE_SERVER
	}
	return self
}

// join redeems the invite. It comes after all that could fail on this machine, since an invite works once.
func (n *node) join(ctx context.Context) error {
	self := n.describe()
	if n.joining() {
		update, err := enrol.Join(ctx, n.links.Host, n.Invite, self)
		if err != nil {
			return err
		}
		n.state.Adopt(update.GetView())
		n.dir.Hear(update.GetQuorum())
		if name := n.dir.Self().GetName(); name != n.Config.Name {
			n.Tell("Another node is called " + n.Config.Name + ", so this one is " + name + ".")
			n.Config.Name = name
		}
		// The settings first: with the view stored, `meshd up` takes this node for a member.
		return errors.Join(config.Save(n.Dir, n.Config), directory.SaveView(n.Dir, update.GetView()))
	}
	return config.Save(n.Dir, n.Config)
}

// found writes a new mesh's first entry.
func (n *node) found(ctx context.Context) error {
	if n.state.Roster().GetMeshId() != "" {
		return nil
	}
	op := &api.Command_Found{MeshId: api.NewID("mesh"), Node: n.describe(), Profiles: state.DefaultProfiles()}
	op.Node.Member = n.Member
	if n.tailnet != nil {
		person, err := n.tailnet.Self(ctx)
		if err != nil {
			return err
		}
		op.Login = person.Login
	}
	for {
		_, err := n.dir.Propose(ctx, &api.Command{Op: &api.Command_Found_{Found: op}})
		// An earlier start may have written it, and been stopped before it was applied.
		if err == nil || fault.Is(err, fault.Conflict) {
			return nil
		} else if !fault.Is(err, fault.NoQuorum) {
			return err
		}
	}
}

// settle waits briefly for a leader, and passes on the flags that the directory remembers.
func (n *node) settle(ctx context.Context) error {
	waiting, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for !n.dir.Sync(waiting) && waiting.Err() == nil && !n.links.IsShut() {
		time.Sleep(10 * time.Millisecond)
	}
	self := n.dir.Self()
	if self == nil && !n.links.Known(n.id.ID) {
		return state.NotMember()
	}
	set := &api.SetNode{Node: n.id.ID}
	if n.Server != nil && *n.Server != (self.GetRole() == api.Role_ROLE_SERVER) {
		set.Server = n.Server
	}
	if n.Private != nil && *n.Private != self.GetPrivate() {
		set.Private = n.Private
	}
	if n.isHost && cmp.Or(set.Server, set.Private) != nil {
		if _, err := n.dir.Propose(ctx, &api.Command{Op: &api.Command_SetNode{SetNode: set}}); err != nil {
			return err
		}
	}
	if err := n.announceOnce(waiting); fault.Is(err, fault.NameTaken) {
		n.Config.Name = self.GetName()
		return errors.Join(err, config.Save(n.Dir, n.Config))
	}
	n.dir.Fresh(waiting)
	return nil
}

// announce keeps the directory's record of this node true: its addresses above all.
func (n *node) announce(ctx context.Context) {
	for {
		select {
		case <-beat.Next(announcePause):
		case <-ctx.Done():
			return
		}
		if err := n.announceOnce(ctx); err != nil && !fault.Is(err, fault.NoQuorum, fault.Cancelled) {
			slog.Warn("cannot update this node's record", "error", err)
		}
	}
}

func (n *node) announceOnce(ctx context.Context) error {
	now, known := n.describe(), n.dir.Self()
	if known == nil || now.GetName() == known.GetName() && now.GetCpus() == known.GetCpus() &&
		now.GetVersion() == known.GetVersion() && now.GetPreviewOrigin() == known.GetPreviewOrigin() && slices.Equal(now.GetAddrs(), known.GetAddrs()) {
		return nil
	}
	_, err := n.dir.Propose(ctx, &api.Command{Op: &api.Command_Announce{Announce: now}})
	return err
}
