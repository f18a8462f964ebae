package ui

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/inspect"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	// overviewLife is how long one look serves, however many pages are open.
	overviewLife = time.Second
	// statusPatience is short, so that a member that hangs does not freeze the charts.
	statusPatience = 2 * time.Second
)

// overview is one look at every member.
type overview struct {
	Time    time.Time `json:"time"`
	Members []member  `json:"members"`
	// Problem is set if no member answered.
	Problem string `json:"problem,omitempty"`

	// source is the best member to read from. It has no Member if all are down.
	source inspect.Source
	// answering holds the endpoints at which members answered.
	answering []string
}

type member struct {
	ID       string `json:"id"`
	Name     string `json:"name"`
	Endpoint string `json:"endpoint"`
	Learner  bool   `json:"learner"`
	// Down says why the member did not answer. The fields after it are then zero.
	Down string `json:"down,omitempty"`

	Leader    bool   `json:"leader"`
	HasLeader bool   `json:"has_leader"`
	Release   string `json:"release"`
	Revision  int64  `json:"revision"`
	// Lag is how many committed entries it has yet to apply.
	Lag    uint64   `json:"lag"`
	Errors []string `json:"errors,omitempty"`
	// Readings feed the charts. One that the member does not expose is left out.
	Readings map[string]float64 `json:"readings"`

	status *clientv3.StatusResponse
}

// readings names the series that Tenure and etcd both export.
var readings = map[string]string{
	"requests":   "grpc_server_started_total",
	"sent_bytes": "etcd_network_client_grpc_sent_bytes_total",
	"memory":     "process_resident_memory_bytes",
	"keys":       "etcd_debugging_mvcc_keys_total",
	"watchers":   "etcd_debugging_mvcc_watcher_total",
}

const syncHistogram = "etcd_disk_wal_fsync_duration_seconds"

// members looks at the cluster when a page asks, and at no other time.
type members struct {
	mu      sync.Mutex
	cluster *probe.Cluster
	latest  atomic.Pointer[overview]
}

func newMembers(targets []probe.Target, access probe.Access) *members {
	return &members{cluster: probe.NewCluster(targets, access)}
}

func (ms *members) close() {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	ms.cluster.Close()
}

// source returns the member to read from. It does not wait for a look in progress,
// which a member that hangs can make long.
func (ms *members) source(ctx context.Context) (inspect.Source, error) {
	o := ms.latest.Load()
	if o == nil || o.source.Member == nil || time.Since(o.Time) > 10*overviewLife {
		o = ms.look(ctx)
	}
	if o.source.Member == nil {
		return inspect.Source{}, errors.New("no member answers")
	}
	return o.source, nil
}

func (ms *members) look(ctx context.Context) *overview {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if o := ms.latest.Load(); o != nil && time.Since(o.Time) < overviewLife {
		return o
	}
	o, lapsed := ms.lookAtAll(ctx)
	if lapsed {
		o, _ = ms.lookAtAll(ctx)
	}
	// To a request that was cancelled, every member seems to be down.
	if ctx.Err() == nil {
		ms.latest.Store(o)
	}
	return o
}

// lookAtAll drops each connection whose token has lapsed, and reports whether
// there was one. The next look dials again, which logs in.
func (ms *members) lookAtAll(ctx context.Context) (o *overview, lapsed bool) {
	listed, err := ms.cluster.Members(ctx)
	o = &overview{Members: make([]member, len(listed))}
	if err != nil {
		o.Problem = probe.OneLine(err)
	}
	var wg sync.WaitGroup
	for i, l := range listed {
		wg.Go(func() { o.Members[i] = lookAt(ctx, l) })
	}
	wg.Wait()
	o.Time = time.Now()
	o.compare(listed)
	for i, m := range o.Members {
		if m.Down == rpctypes.ErrInvalidAuthToken.Error() {
			ms.cluster.Forget(listed[i].ID)
			lapsed = true
		}
	}
	return o, lapsed
}

func lookAt(ctx context.Context, l probe.Listed) member {
	m := member{ID: fmt.Sprintf("%x", l.ID), Learner: l.IsLearner}
	m.Name = probe.Printable(cmp.Or(l.Name, m.ID))
	if len(l.ClientURLs) > 0 {
		m.Endpoint = probe.Printable(l.ClientURLs[0])
	}
	if l.Conn == nil {
		m.Down = probe.Printable(l.Err.Error())
		return m
	}
	ctx, cancel := context.WithTimeout(ctx, statusPatience)
	defer cancel()
	began := time.Now()
	st, err := l.Conn.Status(ctx)
	if err != nil {
		m.Down = probe.Printable(err.Error())
		if time.Since(began) >= statusPatience-10*time.Millisecond {
			m.Down = fmt.Sprintf("no answer within %v", statusPatience)
		}
		return m
	}
	m.status = st
	m.HasLeader = st.Leader != 0
	m.Revision = st.Header.GetRevision()
	for _, text := range st.Errors {
		m.Errors = append(m.Errors, probe.Printable(text))
	}
	m.Release = probe.Printable(st.Version)
	m.Readings = map[string]float64{"revision": float64(m.Revision), "database": float64(st.DbSize), "time": float64(time.Now().UnixMilli())}
	if metrics, err := l.Conn.Metrics(ctx); err == nil {
		m.read(metrics)
	}
	return m
}

func (m *member) read(metrics probe.Metrics) {
	if version := metrics.Label("tenure_version", "version"); version != "" {
		m.Release = "Tenure " + probe.Printable(version)
	} else {
		m.Release = "etcd " + m.Release
	}
	for name, series := range readings {
		if value, exported := metrics.Value(series); exported {
			m.Readings[name] = value
		}
	}
	for _, series := range metrics[syncHistogram].GetMetric() {
		m.Readings["sync_seconds"] += series.GetHistogram().GetSampleSum()
		m.Readings["syncs"] += float64(series.GetHistogram().GetSampleCount())
	}
}

// compare works out what takes more than one member's answer. One that still
// thinks that it leads an earlier term is not shown as the leader.
func (o *overview) compare(listed []probe.Listed) {
	var term, committed uint64
	for _, m := range o.Members {
		if m.status != nil {
			term = max(term, m.status.RaftTerm)
			committed = max(committed, m.status.RaftIndex)
		}
	}
	best := 0
	for i := range o.Members {
		m := &o.Members[i]
		if m.status == nil {
			continue
		}
		o.answering = append(o.answering, listed[i].Conn.Endpoint)
		m.Leader = m.status.Leader == listed[i].ID && m.status.RaftTerm == term
		m.Lag = committed - min(m.status.RaftAppliedIndex, committed)
		if rank := m.rank(); rank > best {
			best = rank
			o.source = inspect.Source{Member: listed[i].Conn, Leaderless: !m.HasLeader}
		}
	}
}

// rank says how good a member is to read from. etcd's learners refuse most reads.
func (m *member) rank() int {
	switch {
	case m.Leader:
		return 4
	case m.Learner:
		return 1
	case m.HasLeader:
		return 3
	default:
		return 2
	}
}
