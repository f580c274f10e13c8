package state

import (
	"cmp"
	"slices"
	"strings"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/destination"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	maxSecrets     = 200
	maxSecretHosts = 32
	maxSecretName  = 64
	// boxOverhead is more than sealing adds to a value.
	boxOverhead = 256
)

// Secrets lists a member's own secrets, and those that others have set for workspaces that the member may use.
func (s *State) Secrets(member string) []*api.Secret {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.secretsOf(member)
}

func (s *State) secretsOf(member string) []*api.Secret {
	if member == Everyone {
		return s.secrets
	}
	owners := Roster{s.roster}.Owners(member)
	return slices.DeleteFunc(slices.Clone(s.secrets), func(secret *api.Secret) bool { return !slices.Contains(owners, s.ownerOf(secret)) })
}

// ownerOf is whose workspaces a secret is for. It is empty if that was one which is gone.
func (s *State) ownerOf(secret *api.Secret) string {
	if secret.GetEnv() != "" {
		return s.envs[secret.GetEnv()].GetOwner()
	}
	return cmp.Or(secret.GetTeam(), secret.GetMember())
}

// ownersOf is ownerOf, and for a secret that is for everywhere, its member's teams too.
func (s *State) ownersOf(secret *api.Secret) []string {
	if secret.GetEverywhere() {
		return Roster{s.roster}.Owners(secret.GetMember())
	}
	return []string{s.ownerOf(secret)}
}

// SecretsFor lists the secrets that may serve in a workspace. Of two with one name, the first counts
// if it serves: a member's own comes before a shared one, and then one for this workspace before one for many.
func (s *State) SecretsFor(env *api.Env) (found []*api.Secret) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, secret := range s.secrets {
		if secret.GetEnv() == env.GetId() || secret.GetEnv() == "" && slices.Contains(s.ownersOf(secret), env.GetOwner()) {
			found = append(found, secret)
		}
	}
	rank := func(secret *api.Secret) (n int) {
		if secret.GetShared() {
			n += 4
		}
		if secret.GetEverywhere() {
			n++
		}
		if secret.GetEnv() == "" {
			n++
		}
		return n
	}
	slices.SortStableFunc(found, func(a, b *api.Secret) int { return rank(a) - rank(b) })
	return found
}

// Serves reports whether one of a workspace's secrets may be used just now.
func Serves(secret *api.Secret, env *api.Env) bool {
	return !env.GetTeam() || secret.GetShared() || env.GetLease().GetHolder() == secret.GetMember()
}

// Box returns a secret's value as it is sealed to a node, or nil.
func Box(secret *api.Secret, node string) []byte {
	return find(secret.GetBoxes(), func(b *api.Secret_Box) bool { return b.GetNode() == node }).GetSealed()
}

// Lacking lists the nodes that are to have a secret and do not.
func (s *State) Lacking(secret *api.Secret) []*api.Node {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.DeleteFunc(slices.Clone(s.roster.GetNodes()), func(n *api.Node) bool { return !s.entitled(n, secret) || Box(secret, n.GetId()) != nil })
}

// entitled is true of the member's own nodes, and of the hosts that run or replicate a workspace that the secret is for.
func (s *State) entitled(node *api.Node, secret *api.Secret) bool {
	switch {
	case node == nil || node.GetMember() == secret.GetMember():
		return node != nil
	case secret.GetEnv() != "":
		return slices.Contains(s.envs[secret.GetEnv()].Keepers(), node.GetId())
	}
	return slices.ContainsFunc(s.ownersOf(secret), func(owner string) bool { return s.placed[envName{owner, node.GetId()}] > 0 })
}

// CleanSecret checks a secret's name and hosts, and writes those as they are stored.
func CleanSecret(secret *api.Secret) (err error) {
	name := secret.GetName()
	const letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"
	switch {
	case name == "" || len(name) > maxSecretName || strings.Trim(name, letters+"0123456789") != "" || !strings.Contains(letters, name[:1]):
		return fault.New(fault.Invalid, "%.20q is not a variable's name", strings.Split(name, "=")[0]).Fix("use up to %d letters, digits and _, and give the value on stdin", maxSecretName)
	case slices.Contains([]string{"PATH", "HOME", "USER", "SHELL"}, name) || strings.HasPrefix(name, "MESHD_"):
		return fault.New(fault.Invalid, "a workspace needs %s for itself", name).Fix("choose another name")
	case len(secret.GetHosts()) == 0 || len(secret.GetHosts()) > maxSecretHosts:
		return fault.New(fault.Invalid, "a secret is for 1 to %d hosts", maxSecretHosts).Fix("name them with --host")
	}
	secret.Hosts, err = destination.Clean(secret.GetHosts(), destination.NameOnly)
	return err
}

// sameSlot reports whether setting one secret replaces the other.
func sameSlot(a, b *api.Secret) bool {
	return a.GetName() == b.GetName() && a.GetEnv() == b.GetEnv() && a.GetTeam() == b.GetTeam() && a.GetShared() == b.GetShared() && a.GetEverywhere() == b.GetEverywhere() &&
		(a.GetShared() || a.GetMember() == b.GetMember())
}

// ownSecret returns a secret as the caller's, if they may use what it is for.
func (t *txn) ownSecret(given *api.Secret) (secret *api.Secret, err error) {
	secret = clone(given)
	secret.Member, secret.Boxes = t.member, nil
	switch {
	case secret.GetEnv() != "" && secret.GetTeam() != "", secret.GetShared() && secret.GetTeam() == "", secret.GetEverywhere() && secret.GetEnv()+secret.GetTeam() != "":
		err = fault.New(fault.Invalid, "a secret is for one workspace, for a team's or for everywhere, and only a team's is shared")
	case secret.GetEnv() != "":
		_, err = t.usable(secret.GetEnv(), false)
	case secret.GetTeam() != "":
		_, err = t.Roster.teamOf(t.member, secret.GetTeam(), false)
	}
	return secret, err
}

func (t *txn) setSecret(given *api.Secret) error {
	secret, err := t.ownSecret(given)
	if err := cmp.Or(err, CleanSecret(secret)); err != nil {
		return err
	}
	others, own := slices.DeleteFunc(slices.Clone(t.secrets), func(s *api.Secret) bool { return sameSlot(s, secret) }), 0
	for _, other := range others {
		if other.GetId() == secret.GetId() {
			return fault.New(fault.Conflict, "another secret has that id")
		} else if other.GetMember() == t.member {
			own++
		}
	}
	if own >= maxSecrets || len(secret.GetId()) > maxIDLength {
		return fault.New(fault.QuotaExceeded, "a member can have %d secrets", maxSecrets).Fix("`meshctl secret remove` makes room")
	}
	t.addBoxes(secret, given.GetBoxes())
	t.setSecrets(append(others, secret))
	t.record(t.member, "secret.set", t.envs[secret.GetEnv()], "%s for %s", secret.GetName(), strings.Join(secret.GetHosts(), " "))
	return nil
}

func (t *txn) addBoxes(secret *api.Secret, boxes []*api.Secret_Box) {
	for _, box := range boxes {
		if t.entitled(t.Roster.Node(box.GetNode()), secret) && Box(secret, box.GetNode()) == nil && len(box.GetSealed()) <= api.MaxSecret+boxOverhead {
			secret.Boxes = append(secret.Boxes, box)
		}
	}
}

func (t *txn) shareSecret(given *api.Secret) error {
	i := slices.IndexFunc(t.secrets, func(s *api.Secret) bool { return s.GetId() == given.GetId() })
	if i < 0 || Box(t.secrets[i], t.caller.GetId()) == nil {
		return fault.New(fault.NotFound, "this node has no such secret to pass on")
	}
	secrets := slices.Clone(t.secrets)
	secrets[i] = clone(secrets[i])
	t.addBoxes(secrets[i], given.GetBoxes())
	t.setSecrets(secrets)
	return nil
}

func (t *txn) removeSecret(given *api.Secret) error {
	secret, err := t.ownSecret(given)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(slices.Clone(t.secrets), func(s *api.Secret) bool { return sameSlot(s, secret) })
	if len(others) == len(t.secrets) {
		return fault.New(fault.NotFound, "there is no secret %.64q for those workspaces", secret.GetName()).
			Fix("give the flags that it was set with; `meshctl secret list` shows what each is for")
	}
	t.setSecrets(others)
	t.record(t.member, "secret.remove", t.envs[secret.GetEnv()], "%s", secret.GetName())
	return nil
}

// pruneSecrets drops the secrets whose member may no longer use what they are for, and the boxes of nodes that no longer need them.
func (t *txn) pruneSecrets() {
	var kept []*api.Secret
	for _, secret := range t.secrets {
		if _, err := t.Roster.Member(secret.GetMember()); err != nil || !slices.Contains(t.Roster.Owners(secret.GetMember()), t.ownerOf(secret)) {
			continue
		}
		if stale := func(b *api.Secret_Box) bool { return !t.entitled(t.Roster.Node(b.GetNode()), secret) }; slices.ContainsFunc(secret.GetBoxes(), stale) {
			secret = clone(secret)
			secret.Boxes = slices.DeleteFunc(secret.Boxes, stale)
		}
		kept = append(kept, secret)
	}
	if !slices.Equal(kept, t.secrets) {
		t.setSecrets(kept)
	}
}

// setSecrets makes followers start over, since only a whole view carries secrets.
func (t *txn) setSecrets(secrets []*api.Secret) {
	t.secrets = secrets
	t.setRoster(t.at, t.Roster)
}
