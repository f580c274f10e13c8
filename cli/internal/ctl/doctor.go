package ctl

import (
	"cmp"
	"fmt"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/meshd-project/meshd/cli/internal/app"
	"github.com/meshd-project/meshd/cli/internal/clients"
	"github.com/meshd-project/meshd/cli/internal/userfile"
	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/client"
	"github.com/meshd-project/meshd/mesh/statedir"
)

const (
	// slowTrip is near what Raft's timeouts ride out.
	slowTrip = 300 * time.Millisecond
	// maxSkew is a tenth of a hold's default time to live.
	maxSkew    = 2 * time.Second
	keyWarning = 14 * 24 * time.Hour
)

func doctorCommand() *command {
	return &command{Name: "doctor", Usage: "check this machine, the mesh and the MCP clients, and say how to fix what is wrong", Example: "meshctl doctor", Run: doctor}
}

func problem(name, fix, format string, args ...any) fault.Finding {
	return fault.Finding{Name: name, Status: fault.Failed, Detail: fmt.Sprintf(format, args...), Fix: fix}
}

func doctor(c *app.Call) (result, error) {
	// Not openClient: looking must not start anything.
	node, err := client.New(c.StateDir())
	if err != nil {
		return result{}, err
	}
	defer node.Close()
	dir, err := statedir.ForNode(c.StateDir())
	if err != nil {
		return result{}, err
	}
	mesh, down := node.Mesh.Status(c.Ctx(), client.Empty)
	findings := checkMachine(c, dir, mesh)
	switch {
	case fault.Is(down, fault.NodeNotRunning) && dir.IsDevice():
		findings = append(findings, problem("node", "any other meshctl command starts it", "not running, so the mesh was not checked").Warning())
	case down != nil:
		findings = append(findings, fault.Found("node", "", down))
	default:
		pings, _ := node.Mesh.Ping(c.Ctx(), &api.PingRequest{})
		findings = slices.Concat(findings, checkMesh(mesh), checkHosts(mesh, pings))
	}
	findings = append(findings, checkClients()...)

	var text strings.Builder
	styles := map[fault.Status]app.Style{fault.OK: app.Green, fault.Warning: app.Yellow, fault.Failed: app.Red}
	width := len(slices.MaxFunc(findings, func(a, b fault.Finding) int { return len(a.Name) - len(b.Name) }).Name)
	for _, f := range findings {
		fmt.Fprintf(&text, "%s  %-*s  %s\n", app.Paint(styles[f.Status], fmt.Sprintf("%-7s", f.Status)), width, app.Clean(f.Name), app.Clean(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(&text, "%*s  fix: %s\n", width+9, "", app.Clean(f.Fix))
		}
	}
	r := result{Data: app.List[fault.Finding]{Items: findings}, Text: text.String()}
	if err := fault.FirstFailure(findings); err != nil {
		return r, app.Exit{Error: fault.From(err), Code: 1, Quiet: true}.Err()
	}
	return r, nil
}

func checkMachine(c *app.Call, dir statedir.Dir, mesh *api.MeshStatus) []fault.Finding {
	if c.StateDir() == "" && !dir.IsMember() && runtime.GOOS == "linux" {
		dir = statedir.Machine()
	}
	found, err := runMeshd[app.List[fault.Finding]]("check", "--state-dir", string(dir))
	if err != nil {
		return []fault.Finding{fault.Found("machine", "", err)}
	}
	if mesh != nil && !mesh.GetSelf().IsHost() {
		// Root's device, whose directory this user cannot look into.
		return views(found.Items, fault.Finding.Warning)
	}
	return found.Items
}

func checkMesh(s *api.MeshStatus) []fault.Finding {
	self := s.GetSelf()
	findings := []fault.Finding{fault.Found("node", fmt.Sprintf("%s, a %s of %s", self.GetName(), self.GetRole().Word(), self.GetMember()), nil)}
	var voters, missing, others []string
	for _, n := range views(s.GetNodes(), viewNode) {
		if n.Voter {
			if voters = append(voters, n.Name); !n.Online {
				missing = append(missing, n.Name)
			}
		}
		if n.Version != s.GetVersion() && n.Id != self.GetId() {
			others = append(others, n.Name+" has "+n.Version)
		}
	}
	quorum := fault.Found("quorum", fmt.Sprintf("can lose %d of its %d voters", max(s.GetTolerance(), 0), len(voters)), nil)
	if lost := strings.Join(missing, ", "); s.GetStale() {
		quorum = problem("quorum", "bring voters back or, if they are gone for good, run `meshd recover` on a host", "none; missing %s", cmp.Or(lost, "a leader"))
	} else if lost != "" {
		quorum = problem("quorum", "bring it back, or remove it with `meshctl node remove`", "%s; missing %s", quorum.Detail, lost).Warning()
	}
	versions := fault.Found("versions", api.Version+" everywhere", nil)
	if s.GetVersion() != api.Version {
		versions = problem("versions", "restart the node, or install the two together", "meshctl is %s, and the running node %s", api.Version, s.GetVersion()).Warning()
	} else if len(others) > 0 {
		versions = problem("versions", "upgrade the older ones, hosts first and one at a time", "this node has %s, and %s", api.Version, strings.Join(others, ", ")).Warning()
	}
	findings = append(findings, quorum, versions)
	if s.GetTailnet() {
		findings = append(findings, checkKey(moment(s.GetKeyExpiry())))
	}
	return findings
}

func checkKey(expiry *time.Time) fault.Finding {
	const name, fix = "tailnet key", "turn its expiry off in the tailnet's admin console, or restart meshd with a new TS_AUTHKEY once it has expired"
	switch {
	case expiry == nil:
		return fault.Found(name, "does not expire, or is the machine's own Tailscale's", nil)
	case time.Until(*expiry) < 0:
		return problem(name, fix, "expired %s", humanize.Time(*expiry))
	case time.Until(*expiry) < keyWarning:
		return problem(name, fix, "expires %s", humanize.Time(*expiry)).Warning()
	}
	return fault.Found(name, "expires "+humanize.Time(*expiry), nil)
}

// checkHosts only warns: a desktop may well be off, and the quorum has a check of its own.
func checkHosts(s *api.MeshStatus, pings *api.PingReply) []fault.Finding {
	return views(pings.GetResults(), func(r *api.PingReply_Result) fault.Finding {
		name, trip, ahead := "host "+r.GetNode(), r.GetRoundTrip().AsDuration(), r.GetClockAhead().AsDuration()
		detail := fmt.Sprintf("round trip %.2f ms, clock %+.3f s", trip.Seconds()*1000, ahead.Seconds())
		switch {
		case r.GetRoundTrip() == nil:
			i := slices.IndexFunc(s.GetNodes(), func(n *api.NodeStatus) bool { return n.GetNode().GetName() == r.GetNode() })
			return problem(name, "check that meshd runs there, and that the firewall or the tailnet's rules let this machine in", "no answer at %s",
				strings.Join(s.GetNodes()[max(i, 0)].GetNode().GetAddrs(), ", ")).Warning()
		case ahead.Abs() > maxSkew+trip:
			return problem(name, "turn on time synchronization on both machines; leases end early or late until then", "%s", detail).Warning()
		case trip > slowTrip:
			return problem(name, "look for a relayed or congested link; voters should be nearer than this", "%s", detail).Warning()
		}
		return fault.Found(name, detail, nil)
	})
}

func checkClients() []fault.Finding {
	installed, _ := chosenClients(nil)
	return views(installed, func(c clients.Client) fault.Finding {
		name, fix := "client "+c.Name, "run `meshctl config "+c.Name+"`"
		data, readErr := userfile.Read(c.Path)
		argv, err := c.Command(string(data))
		if err := cmp.Or(readErr, err); err != nil {
			return fault.Found(name, "", err).Warning()
		}
		if len(argv) == 0 {
			return problem(name, fix, "has no entry for meshd").Warning()
		}
		if _, err := exec.LookPath(argv[0]); err != nil {
			return problem(name, fix, "its entry runs %s, which is not there", argv[0])
		}
		return fault.Found(name, "runs "+strings.Join(argv, " "), nil)
	})
}
