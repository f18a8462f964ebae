package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/version"
)

var errStarting = errors.New("the member has not yet joined its cluster and caught up")

// probes answers /health, /livez, /readyz and /version. The paths, parameters,
// check names and bodies are etcd's.
type probes struct {
	node    *node.Node
	serving <-chan struct{} // closed once the API is
	// delay says what keeps the API closed, if that is more than the start.
	delay func() error

	healthy, unhealthy prometheus.Counter
	lastResult         *prometheus.GaugeVec
	results            *prometheus.CounterVec
}

// check is one named condition of /livez or /readyz.
type check struct {
	name string
	run  func(context.Context) error
}

func newProbes(n *node.Node, serving <-chan struct{}, delay func() error, reg prometheus.Registerer) *probes {
	metrics := promauto.With(reg)
	return &probes{
		node: n, serving: serving, delay: delay,
		healthy: metrics.NewCounter(prometheus.CounterOpts{
			Name: "etcd_server_health_success", Help: "Requests to /health that found the member healthy.",
		}),
		unhealthy: metrics.NewCounter(prometheus.CounterOpts{
			Name: "etcd_server_health_failures", Help: "Requests to /health that found the member unhealthy.",
		}),
		lastResult: metrics.NewGaugeVec(prometheus.GaugeOpts{
			Name: "etcd_server_healthcheck", Help: "1 if a check of /livez or /readyz passed when it last ran.",
		}, []string{"type", "name"}),
		results: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "etcd_server_healthchecks_total", Help: "Runs of each check of /livez and /readyz, by result.",
		}, []string{"type", "name", "status"}),
	}
}

func (p *probes) handle(mux *http.ServeMux) {
	mux.HandleFunc("GET /health", p.serveHealth)
	mux.HandleFunc("GET /version", serveVersion)
	local := check{"serializable_read", p.localRead}
	for kind, checks := range map[string][]check{
		"livez":  {local},
		"readyz": {{"data_corruption", p.notCorrupt}, local, {"linearizable_read", p.quorumRead}, {"non_learner", p.notLearner}, {"disk_space", p.hasRoom}},
	} {
		mux.Handle("GET /"+kind, p.serveChecks(kind, checks))
		for _, c := range checks {
			mux.Handle("GET /"+kind+"/"+c.name, p.serveChecks(kind, []check{c}))
		}
	}
}

// localRead passes while the node runs: a local read takes the last published
// view, and waits for nothing.
func (p *probes) localRead(context.Context) error {
	if isClosed(p.node.Done()) {
		return fmt.Errorf("the member has stopped: %w", p.node.Err())
	}
	return nil
}

func (p *probes) quorumRead(ctx context.Context) error {
	if !isClosed(p.serving) {
		if why := p.delay(); why != nil {
			return fmt.Errorf("%w: %w", errStarting, why)
		}
		return errStarting
	}
	if p.node.Status().Leader == 0 {
		return errors.New("etcdserver: no leader") // now, rather than after the prober's timeout
	}
	ctx, cancel := context.WithTimeout(ctx, p.node.RequestTimeout())
	defer cancel()
	if _, err := p.node.Read(ctx); err != nil {
		return errors.New(status.Convert(err).Message())
	}
	return nil
}

func (p *probes) notCorrupt(context.Context) error {
	if p.node.View().Cluster.Alarmed(pb.AlarmType_CORRUPT) {
		return errors.New("alarm activated: CORRUPT")
	}
	return nil
}

func (p *probes) hasRoom(context.Context) error { return p.node.CheckDisk() }

func (p *probes) notLearner(context.Context) error {
	if p.node.Status().Learner {
		return errors.New("not supported for learner")
	}
	return nil
}

func (p *probes) serveChecks(kind string, checks []check) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		var report strings.Builder
		failed := false
		for _, c := range checks {
			if slices.Contains(query["exclude"], c.name) {
				continue
			}
			if err := c.run(r.Context()); err != nil {
				failed = true
				fmt.Fprintf(&report, "[-]%s failed: %v\n", c.name, err)
				p.record(kind, c.name, "error", 0)
			} else {
				fmt.Fprintf(&report, "[+]%s ok\n", c.name)
				p.record(kind, c.name, "success", 1)
			}
		}
		if failed {
			http.Error(w, report.String(), http.StatusServiceUnavailable)
			return
		}
		if !query.Has("verbose") {
			report.Reset()
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, report.String()+"ok\n")
	}
}

func (p *probes) record(kind, name, result string, value float64) {
	p.lastResult.WithLabelValues(kind, name).Set(value)
	p.results.WithLabelValues(kind, name, result).Inc()
}

func (p *probes) serveHealth(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	reason := p.unhealthyReason(r.Context(), query["exclude"], query.Get("serializable") == "true")
	code := http.StatusOK
	if reason == "" {
		p.healthy.Inc()
	} else {
		p.unhealthy.Inc()
		code = http.StatusServiceUnavailable
	}
	writeJSON(w, code, struct {
		Health bool   `json:"health,string"`
		Reason string `json:"reason"`
	}{reason == "", reason})
}

// unhealthyReason returns why the member is unhealthy, or "".
func (p *probes) unhealthyReason(ctx context.Context, excusedAlarms []string, serializable bool) string {
	for _, alarm := range []pb.AlarmType{pb.AlarmType_CORRUPT, pb.AlarmType_NOSPACE} {
		if p.node.View().Cluster.Alarmed(alarm) && !slices.Contains(excusedAlarms, alarm.String()) {
			return "ALARM " + alarm.String()
		}
	}
	read := p.localRead
	if !serializable {
		if p.node.Status().Leader == 0 {
			return "RAFT NO LEADER"
		}
		read = p.quorumRead
	}
	if err := read(ctx); err != nil {
		return "RANGE ERROR:" + err.Error()
	}
	return ""
}

func serveVersion(w http.ResponseWriter, _ *http.Request) {
	writeJSON(w, http.StatusOK, json.RawMessage(version.EtcdJSON))
}

func writeJSON(w http.ResponseWriter, code int, body any) {
	document, _ := json.Marshal(body) // flat structs of strings cannot fail
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_, _ = w.Write(document)
}
