// Package bench measures servers that speak etcd's API, side by side.
//
// Every run gets a new cluster of real processes on loopback, with default
// settings and fsync on. Servers take turns within a round and swap order
// between rounds, so that drift in the machine favours none of them. It uses
// only the public API, and reads the servers' CPU and memory as Linux shows them.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"
)

// Server is a program that takes etcd's flags.
type Server struct{ Name, Binary string }

// Options adjusts the runs. A zero field leaves the choice to each scenario.
type Options struct {
	// Servers are compared in this order: a ratio is the first over the second.
	Servers []Server
	// Members lists the sizes of cluster to run on.
	Members []int
	Rounds  int
	// Duration is how long a run measures, after its warm-up.
	Duration time.Duration
	// Scale multiplies the numbers of keys, leases and snapshots.
	Scale float64
	// Flags go to every member of every server.
	Flags []string
	// Dir is where the clusters keep their data while they run.
	Dir string
	// ProfileDir, if set, gets a CPU profile of each member for each workload.
	ProfileDir string
	// KubeAPIServer is the program that the scenario "kube" runs.
	KubeAPIServer string
	// Progress gets a line for each run. It must not be nil.
	Progress io.Writer
}

// Run measures each scenario. A run that fails is noted in the report and in
// the error, and the others go on. If ctx ends, the report has what was finished.
func Run(ctx context.Context, scenarios []Scenario, o Options) (*Report, error) {
	report := &Report{servers: o.Servers}
	var failures error
	for _, s := range scenarios {
		for _, members := range s.sizes(o.Members) {
			row := report.add(s, members)
			for round := range cmp.Or(o.Rounds, s.rounds) {
				for _, server := range turns(len(o.Servers), round) {
					label := fmt.Sprintf("%s-%d-%s-round%d", s.Name, members, o.Servers[server].Name, round+1)
					figures, err := runOnce(ctx, s, o, o.Servers[server], members, label)
					if ctx.Err() != nil {
						return report, errors.Join(failures, ctx.Err())
					}
					if err != nil {
						err = fmt.Errorf("%s: %w", label, err)
						failures = errors.Join(failures, err)
						report.failed = append(report.failed, label)
						fmt.Fprintln(o.Progress, err)
						continue
					}
					row.record(server, round, figures)
					fmt.Fprintln(o.Progress, label, figures)
				}
			}
		}
	}
	return report, failures
}

func turns(servers, round int) []int {
	order := make([]int, servers)
	for i := range order {
		order[i] = i
	}
	if round%2 == 1 {
		slices.Reverse(order)
	}
	return order
}
