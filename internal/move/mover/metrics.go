package mover

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/state"
)

type metrics struct{ passed prometheus.Counter }

// newMetrics takes the gauges from the leader's report, so every member has them.
func newMetrics(n *node.Node, reg prometheus.Registerer) metrics {
	f := promauto.With(reg)
	gauge := func(name, help string, value func(*state.View) float64) {
		f.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 {
			if view := n.View(); view.Move.Mode != state.Own {
				return value(view)
			}
			return 0
		})
	}
	gauge("tenure_move_mode", "0 own, 1 loading, 2 following, 3 fencing, 4 guarding, 5 leaving, 6 paused, 7 frozen.",
		func(v *state.View) float64 { return float64(v.Move.Mode) })
	gauge("tenure_move_lag_seconds", "How far this cluster is behind the source that it follows.", func(v *state.View) float64 {
		if !v.Move.Mode.Follows() {
			return 0
		}
		return v.Move.Report.LagAt(time.Now()).Seconds()
	})
	gauge("tenure_move_problems", "The problems that `tenure move status` lists.", func(v *state.View) float64 {
		problems := len(v.Move.Report.Problems)
		if v.Move.Diverged != "" {
			problems++
		}
		return float64(problems)
	})
	gauge("tenure_move_spool_bytes", "Changes that the leader has taken from the source, and has yet to apply.",
		func(v *state.View) float64 { return float64(v.Move.Report.SpoolBytes) })
	gauge("tenure_move_held_leases", "Inherited leases that are due, and are kept until the old source agrees.",
		func(v *state.View) float64 { return float64(v.Move.Report.Held) })
	return metrics{passed: f.NewCounter(prometheus.CounterOpts{
		Name: "tenure_move_passed_total", Help: "Requests and renewals that this member has sent to the other cluster of a move.",
	})}
}
