package previews

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/meshd-project/meshd/mesh/api"
)

// visit is what a request is for, and how it has come in. It does not change once visitOf has returned it.
type visit struct {
	env     *api.Env
	preview *api.Preview
	// origin is that of any of the workspace's previews by the same way in. It is empty for one that has none.
	origin func(*api.Env, *api.Preview) string
	// public means that the viewer has no identity to be misused.
	public bool
	// marked means that browsers say where requests come from, which they do for HTTPS and localhost.
	marked bool
	// sharedJar means that other workspaces have the same name, and so the same cookies.
	sharedJar bool
	// prefix is a start of the path that has named the preview.
	prefix string

	// The rest is derived.

	// own has every origin of the workspace's previews, and framing is the policy that lets only those show it.
	own     map[string]*api.Preview
	framing string
	// target is the address to dial, and seen the origin that the server is told of.
	target, seen string
	// The visit holds for requests to host, until stale closes.
	host  string
	stale <-chan struct{}
}

// finder says what a request is for, or why it is refused. Unless it sets a prefix, it goes only by the connection, the Host header and the directory.
type finder func(*http.Request) (*visit, error)

type lastVisitKey struct{}

func withLastVisit(ctx context.Context, _ net.Conn) context.Context {
	return context.WithValue(ctx, lastVisitKey{}, new(atomic.Pointer[visit]))
}

// visitOf reuses the last visit on the request's connection for as long as that holds.
func (e *Edge) visitOf(r *http.Request, find finder) (*visit, error) {
	last, stale := r.Context().Value(lastVisitKey{}).(*atomic.Pointer[visit]), e.Directory.Changed()
	// A node that is removed may be told so with no change to its directory.
	if v := last.Load(); v != nil && v.stale == stale && v.host == r.Host && v.prefix == "" && e.Directory.Self() != nil {
		return v, nil
	}
	v, err := find(r)
	if err != nil {
		return nil, err
	}
	v.host, v.stale, v.own = r.Host, stale, map[string]*api.Preview{}
	for _, p := range v.env.GetPreviews() {
		v.own[v.origin(v.env, p)], v.own[e.publicOrigin(v.env, p)] = p, p
	}
	delete(v.own, "")
	v.framing = "frame-ancestors " + strings.Join(slices.Sorted(maps.Keys(v.own)), " ")
	if v.target, v.seen = fmt.Sprint(v.env.GetId(), ":", v.preview.GetPort()), inside(v.preview); v.preview.GetPreserveHost() {
		v.seen = v.origin(v.env, v.preview)
	}
	last.Store(v)
	return v, nil
}
