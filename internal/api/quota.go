package api

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

// quota counts things that are refused once there are too many.
type quota struct {
	limit   int64
	used    atomic.Int64
	refused prometheus.Counter
}

func (q *quota) take(n int) bool {
	if q.used.Add(int64(n)) > q.limit {
		q.release(n)
		q.refused.Inc()
		return false
	}
	return true
}

func (q *quota) release(n int) { q.used.Add(-int64(n)) }
