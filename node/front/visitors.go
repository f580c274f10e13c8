package front

import (
	"slices"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/node/holds"
)

// visitors are the agents on this machine that have changed workspaces. They are
// one member's, so no lease keeps them apart, and all that can be done is to tell them.
type visitors struct {
	mu  sync.Mutex
	all []visitor
}

type visitor struct {
	session *holds.Session
	env     string
	*api.Visitor
}

func (v *visitors) join(session *holds.Session, env, name string) (others []*api.Visitor) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.all = slices.DeleteFunc(v.all, func(known visitor) bool { return known.session.Closed.Load() })
	joined := false
	for _, known := range v.all {
		if known.env == env && known.session != session {
			others = append(others, known.Visitor)
		}
		joined = joined || known.env == env && known.session == session
	}
	if !joined && name != "" {
		v.all = append(v.all, visitor{session, env, &api.Visitor{Name: name, Since: timestamppb.Now()}})
	}
	return others
}
