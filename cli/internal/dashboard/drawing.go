package dashboard

import (
	"fmt"
	"math"

	"github.com/meshd-project/meshd/mesh/api"
)

// The drawing's view box is 420 by 300.
const centreX, centreY, radiusX, radiusY = 210, 138, 150, 104

// drawing is the nodes on a ring, and the connections that hosts report.
type drawing struct {
	Nodes []*dot
	Links []link
	// Crowded leaves the second line out of labels.
	Crowded bool
}

type dot struct {
	*api.NodeStatus
	X, Y      int
	RoundTrip string
}

type link struct{ From, To *dot }

func draw(mesh *api.MeshStatus, pings *api.PingReply) drawing {
	d := drawing{Crowded: len(mesh.GetNodes()) > 10}
	byID, byName := map[string]*dot{}, map[string]*dot{}
	for i, n := range mesh.GetNodes() {
		sin, cos := math.Sincos(2 * math.Pi * float64(i) / float64(len(mesh.GetNodes())))
		at := &dot{NodeStatus: n, X: centreX + int(radiusX*sin), Y: centreY - int(radiusY*cos)}
		if len(mesh.GetNodes()) == 1 {
			at.Y = centreY
		}
		d.Nodes, byID[n.GetNode().GetId()], byName[n.GetNode().GetName()] = append(d.Nodes, at), at, at
	}
	drawn := map[link]bool{}
	for _, ping := range pings.GetResults() {
		from := byName[ping.GetNode()]
		if from == nil || ping.GetRoundTrip() == nil {
			continue
		}
		from.RoundTrip = fmt.Sprintf("%.0f ms", math.Ceil(ping.GetRoundTrip().AsDuration().Seconds()*1000))
		for _, id := range ping.GetConnected() {
			if to := byID[id]; to != nil && !drawn[link{to, from}] {
				drawn[link{from, to}], d.Links = true, append(d.Links, link{from, to})
			}
		}
	}
	return d
}
