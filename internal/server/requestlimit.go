package server

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

const (
	// maxScrapes is low because a scrape holds most of a megabyte, for its
	// series and its compressor, until the client has taken the answer.
	maxScrapes = 16
	// takeTimeout is how long a client has to take a scrape, or the last bytes
	// of any other answer.
	takeTimeout = time.Minute
)

// requestLimit bounds the HTTP requests of one kind that are in progress. These
// are the ones that the API's budgets do not see.
type requestLimit struct {
	limit   int64
	open    atomic.Int64
	refused prometheus.Counter
}

func newRequestLimit(listener, kind string, limit int64, reg prometheus.Registerer) *requestLimit {
	l := &requestLimit{limit: limit}
	metrics := promauto.With(reg)
	labels := prometheus.Labels{"listener": listener, "kind": kind}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_http_requests_open", Help: "HTTP requests whose answers have yet to be taken.", ConstLabels: labels,
	}, func() float64 { return float64(l.open.Load()) })
	metrics.NewGauge(prometheus.GaugeOpts{
		Name: "tenure_http_requests_limit", Help: "The most HTTP requests that are served at once.", ConstLabels: labels,
	}).Set(float64(limit))
	l.refused = metrics.NewCounter(prometheus.CounterOpts{
		Name: "tenure_http_requests_refused_total", Help: "HTTP requests refused because too many were open.", ConstLabels: labels,
	})
	return l
}

// enter counts a request until leave, or else refuses it. The refusal has no
// body, which would wait for the client like any other answer.
func (l *requestLimit) enter(w http.ResponseWriter) bool {
	if l.open.Add(1) <= l.limit {
		return true
	}
	l.leave()
	l.refused.Inc()
	w.WriteHeader(http.StatusTooManyRequests)
	return false
}

func (l *requestLimit) leave() { l.open.Add(-1) }

// limitScrapes bounds the number of scrapes, and the time that each may take.
func limitScrapes(next http.Handler, listener string, reg prometheus.Registerer) http.Handler {
	scrapes := newRequestLimit(listener, "scrape", maxScrapes, reg)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !scrapes.enter(w) {
			return
		}
		defer scrapes.leave()
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(takeTimeout))
		next.ServeHTTP(w, r)
	})
}

// limitAnswers keeps answers that nobody takes from piling up. Under HTTP/1 the
// limit on connections bounds their number. One HTTP/2 connection can have any
// number, so those requests have a limit of their own.
func limitAnswers(next http.Handler, listener string, limit int64, reg prometheus.Registerer) http.Handler {
	streams := newRequestLimit(listener, "http2", limit, reg)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := http.NewResponseController(w)
		if r.ProtoMajor == 2 {
			if !streams.enter(w) {
				return
			}
			defer streams.leave()
		}
		next.ServeHTTP(w, r)
		_ = answer.SetWriteDeadline(time.Now().Add(takeTimeout))
		if r.ProtoMajor == 2 {
			_ = answer.Flush() // net/http would wait for this after the request had ceased to count.
		}
	})
}
