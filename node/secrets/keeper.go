// Package secrets seals members' secrets to the nodes that need them, and opens
// them there. The log holds only the sealed values.
package secrets

import (
	"context"
	"crypto/ecdh"
	"crypto/hpke"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc"

	"github.com/meshd-project/meshd/leases/state"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
)

const (
	// arrivalTime is how long a request waits for a secret to be sealed to a host that has only just got the workspace.
	arrivalTime = 5 * time.Second
	retryPause  = 2 * time.Second
	// batchBytes of boxes fit in one entry of the log.
	batchBytes = 48 << 10
)

// Keeper is one node's dealings with secrets.
type Keeper struct {
	dir *directory.Directory
	key *ecdh.PrivateKey
}

// New returns a keeper, and registers its service.
func New(dir *directory.Directory, key *ecdh.PrivateKey, services grpc.ServiceRegistrar) *Keeper {
	k := &Keeper{dir, key}
	api.RegisterSecretsServer(services, service{Keeper: k})
	return k
}

// label ties a box to what the secret is for, so that it does not open for other hosts.
func label(s *api.Secret) []byte {
	return fmt.Appendf(nil, "meshd secret %q %q %q %q", s.GetId(), s.GetName(), s.GetMember(), s.GetHosts())
}

// seal makes a batch of boxes, for the first of some nodes. Run sees to the rest.
func seal(s *api.Secret, value []byte, to []*api.Node) (boxes []*api.Secret_Box, _ error) {
	size := 0
	for _, node := range to {
		key, err := hpke.DHKEM(ecdh.X25519()).NewPublicKey(node.GetSealKey())
		if err != nil {
			// One node's bad key must not keep a secret from the rest.
			continue
		}
		sealed, err := hpke.Seal(key, hpke.HKDFSHA256(), hpke.AES256GCM(), label(s), value)
		if err != nil {
			return nil, err
		}
		if size += len(sealed) + len(node.GetId()); size > batchBytes {
			break
		}
		boxes = append(boxes, &api.Secret_Box{Node: node.GetId(), Sealed: sealed})
	}
	return boxes, nil
}

func (k *Keeper) open(s *api.Secret) ([]byte, error) {
	key, err := hpke.NewDHKEMPrivateKey(k.key)
	if err != nil {
		return nil, err
	}
	return hpke.Open(key, hpke.HKDFSHA256(), hpke.AES256GCM(), label(s), state.Box(s, k.dir.Links.Self))
}

func (k *Keeper) has(s *api.Secret) bool { return state.Box(s, k.dir.Links.Self) != nil }

// Value opens a secret on a host.
func (k *Keeper) Value(ctx context.Context, s *api.Secret) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, arrivalTime)
	defer cancel()
	arrived := k.has(s) || k.dir.Until(ctx, func() bool {
		for _, now := range k.dir.Secrets(state.Everyone) {
			if now.GetId() == s.GetId() {
				s = now
			}
		}
		return k.has(s)
	})
	if !arrived {
		return "", fmt.Errorf("the secret %s reaches this host when one of %s's machines is online", s.GetName(), s.GetMember())
	}
	value, err := k.open(s)
	return string(value), err
}

// Run passes on each secret that this node has to the nodes that have come to need it, until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	for {
		changed, again := k.dir.Changed(), (<-chan time.Time)(nil)
		for _, s := range k.dir.Secrets(state.Everyone) {
			if err := k.share(ctx, s); err != nil {
				if again = time.After(retryPause); !fault.Is(err, fault.NoQuorum, fault.NotFound, fault.Cancelled) {
					slog.Warn("cannot pass a secret on", "name", s.GetName(), "error", err)
				}
				// A refusal is a change too.
				changed = nil
			}
		}
		select {
		case <-changed:
			time.Sleep(state.BurstPause)
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

func (k *Keeper) share(ctx context.Context, s *api.Secret) error {
	if !k.has(s) {
		return nil
	}
	lacking := k.dir.Lacking(s)
	if len(lacking) == 0 {
		return nil
	}
	value, err := k.open(s)
	if err != nil {
		return err
	}
	boxes, err := seal(s, value, lacking)
	if err == nil && len(boxes) > 0 {
		_, err = k.dir.Propose(ctx, &api.Command{Op: &api.Command_ShareSecret{ShareSecret: &api.Secret{Id: s.GetId(), Boxes: boxes}}})
		k.dir.Fresh(ctx)
	}
	return err
}
