package ctl

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
)

func leaseCommands() []*command {
	return []*command{{Name: "lease", Usage: "reserve a team workspace for yourself", Sub: []*command{
		{
			Name: "acquire", Args: "ENV", Usage: "take the lease until you release it or it expires", Example: "meshctl lease acquire api --ttl 2h --wait", Run: online(acquireLease),
			Flags: flags{
				duration("ttl", "it lasts `DURATION` from each heartbeat", "30m"),
				toggle("wait", "queue behind the holder, first come first served"), toggle("force", "take it from the holder, as an admin"),
			},
		},
		{
			Name: "heartbeat", Args: "ENV", Usage: "start your lease's time anew", Example: "meshctl lease heartbeat api",
			Flags: flags{duration("ttl", "it lasts `DURATION` from now on", "as it is")},
			Run: online(func(c *call) (result, error) {
				s, err := c.named().Leases.Heartbeat(c.Ctx(), &api.LeaseRequest{Ttl: c.span("ttl")})
				return held(s), err
			}),
		},
		{
			Name: "give", Args: "ENV MEMBER", Usage: "hand the lease straight to a teammate", Example: "meshctl lease give api bob", Run: online(giveLease),
			Flags: flags{duration("ttl", "it lasts `DURATION` unless they renew it", "30m")},
		},
		{Name: "release", Args: "ENV", Usage: "give your lease up", Example: "meshctl lease release api", Run: online(releaseLease)},
		{Name: "list", Usage: "list who holds your teams' workspaces, and who waits", Example: "meshctl lease list", Run: online(listLeases)},
	}}}
}

type leaseView struct {
	Env, EnvId, Holder string
	Token              uint64
	ExpiresAt          *time.Time
	Waiting            []string
}

func viewLease(s *api.EnvStatus) leaseView {
	lease := s.GetEnv().GetLease()
	v := leaseView{Env: s.GetEnv().GetName(), EnvId: s.GetEnv().GetId(), Holder: lease.GetHolder(), Token: lease.GetToken()}
	v.Waiting = slices.Compact(views(lease.GetWaiting(), (*api.Hold).GetMember))
	if lease != nil {
		v.ExpiresAt = new(lease.Expiry())
	}
	return v
}

func (v leaseView) until() string {
	if v.ExpiresAt == nil {
		return ""
	}
	return v.ExpiresAt.Local().Format(time.DateTime)
}

func (v leaseView) String() string { return fmt.Sprintf("held by %s until %s", v.Holder, v.until()) }

func held(s *api.EnvStatus) result {
	v := viewLease(s)
	return app.Say(v, "%s is %s", v.Env, v)
}

func (c *call) warnOfTasks(tasks []*api.Task) {
	for _, t := range tasks {
		c.Warn("still running from an earlier lease: %s of %s: %.80s", t.GetId(), t.GetMember(), t.GetCommand())
	}
}

func acquireLease(c *call) (result, error) {
	w, r := c.named(), &api.LeaseRequest{Ttl: c.span("ttl"), Force: c.Bool("force")}
	s, err := w.Leases.Acquire(c.Ctx(), r)
	if r.Wait = c.Bool("wait"); r.GetWait() && fault.Is(err, fault.LeaseHeld) {
		c.Progress(fault.From(err).Message + "; waiting")
		s, err = w.Leases.Acquire(c.Ctx(), r)
	}
	if err != nil {
		return result{}, err
	}
	c.client.Introduce(c.Ctx())
	c.warnOfTasks(c.stillRunning(w, s))
	return held(s), nil
}

// stillRunning lists what earlier leases have left. Nothing runs in a stopped workspace, and asking would start it.
func (c *call) stillRunning(w *client.Workspace, s *api.EnvStatus) []*api.Task {
	if now, _ := w.Envs.Get(c.Ctx(), client.Empty); now.GetState() != api.EnvState_ENV_STATE_RUNNING && now.GetState() != api.EnvState_ENV_STATE_SLEEPING {
		return nil
	}
	return w.RunningBefore(c.Ctx(), s.GetEnv().GetLease().GetToken())
}

func giveLease(c *call) (result, error) {
	w := c.named()
	s, err := w.Leases.Give(c.Ctx(), &api.Handover{To: c.Arg(1), Ttl: c.span("ttl")})
	if err == nil {
		c.warnOfTasks(c.stillRunning(w, s))
	}
	return held(s), err
}

func releaseLease(c *call) (result, error) {
	s, err := c.named().Leases.Release(c.Ctx(), client.Empty)
	v := viewLease(s)
	if v.Holder != "" {
		return app.Say(v, "released %s, which is now %s", v.Env, v), err
	}
	return app.Say(v, "released %s", v.Env), err
}

func listLeases(c *call) (result, error) {
	list, err := c.client.List(c.Ctx(), false)
	c.warnIfStale(list.GetStale())
	leased := slices.DeleteFunc(list.GetItems(), func(s *api.EnvStatus) bool { return s.GetEnv().GetLease() == nil })
	return app.Table(views(leased, viewLease), "no leases are held", "ENV HOLDER TOKEN EXPIRES WAITING", func(v leaseView) []string {
		return []string{v.Env, v.Holder, strconv.FormatUint(v.Token, 10), v.until(), strings.Join(v.Waiting, ",")}
	}), err
}
