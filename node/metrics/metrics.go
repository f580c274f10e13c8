// Package metrics serves a node's figures to Prometheus, and its profiles to `go tool pprof`.
package metrics

import (
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/directory"
)

// Server collects and serves them.
type Server struct {
	http.Server
	calls *prometheus.HistogramVec
}

// Serve listens on an address. hosted lists the workspaces that live on the node.
func Serve(addr string, dir *directory.Directory, hosted func() []*api.EnvStatus) (*Server, error) {
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fault.New(fault.Setup, "cannot serve metrics: %v", err).Fix("choose another address with --metrics")
	}
	mux, registry := http.NewServeMux(), prometheus.NewRegistry()
	s := &Server{http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}, prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "meshd_call_seconds", Help: "The calls that this node has routed or served.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
	}, []string{"method", "code"})}
	registry.MustRegister(s.calls, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		figures{dir, hosted})
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	// Not the command line, which may have an invite.
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	go func() { _ = s.Serve(l) }()
	return s, nil
}

// Observe counts a call.
func (s *Server) Observe(method string, took time.Duration, err error) {
	code := fault.Code("OK")
	if err != nil {
		// A guest can make codes up.
		if code = fault.From(err).Code; fault.Meanings[code].Text == "" {
			code = fault.Internal
		}
	}
	s.calls.WithLabelValues(strings.TrimPrefix(method, "/meshd.v1."), string(code)).Observe(took.Seconds())
}

// figures are read from the node at each request.
type figures struct {
	dir    *directory.Directory
	hosted func() []*api.EnvStatus
}

// Describe promises nothing, since hosts and workspaces come and go.
func (figures) Describe(chan<- *prometheus.Desc) {}

func (f figures) Collect(out chan<- prometheus.Metric) {
	d := f.dir
	send := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("meshd_"+name, help, nil, labels), kind, value)
	}
	const gauge = prometheus.GaugeValue
	truth := map[bool]float64{true: 1}
	send(gauge, "build_info", "The running version.", 1, prometheus.Labels{"version": api.Version})
	send(gauge, "has_leader", "Whether this node knows of a leader.", truth[d.Quorum().GetLeader() != ""], nil)
	send(gauge, "quorum_tolerance", "How many more voters can be lost.", float64(directory.Tolerance(d.Quorum(), d.Links.Online)), nil)
	send(gauge, "log_index", "The last entry that this node has applied.", float64(d.Index()), nil)
	for _, host := range d.Roster().Hosts() {
		send(gauge, "host_connected", "Whether this node has a connection with a host.", truth[d.Links.Online(host.GetId())], prometheus.Labels{"host": host.GetName()})
	}
	states := map[api.EnvState]float64{}
	for _, s := range f.hosted() {
		states[s.GetState()]++
		// By id, since names are for a workspace's users to know.
		if id := (prometheus.Labels{"id": s.GetEnv().GetId()}); s.GetCpuTime() != nil {
			send(gauge, "workspace_memory_bytes", "A workspace's memory, less its file cache.", float64(s.GetMemoryBytes()), id)
			send(prometheus.CounterValue, "workspace_cpu_seconds_total", "A workspace's processor time since it started.", s.GetCpuTime().AsDuration().Seconds(), id)
		}
	}
	for state := api.EnvState_ENV_STATE_STARTING; state <= api.EnvState_ENV_STATE_FAILED; state++ {
		send(gauge, "workspaces", "This host's workspaces.", states[state], prometheus.Labels{"state": state.Word()})
	}
}
