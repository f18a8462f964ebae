// Package soak puts a Tenure or etcd cluster under steady load and judges
// whether its memory, CPU, disk and lease expiry hold up.
//
// It sees the cluster only through the public API, /metrics and pprof. On a
// cluster that it did not start it keeps to its own prefix and a stated rate,
// cleans up, and never compacts or injects a fault. Verdicts are pure functions
// of the samples, and the samples take bounded memory however long the run.
package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Options says what to run, and against what.
type Options struct {
	// Scenarios names the scenarios to run, in order. Empty means all.
	Scenarios []string
	// Duration is the length of each scenario. Zero means its default, which on
	// soak's own cluster is extended for as long as it is inconclusive, within a limit.
	Duration time.Duration
	// Rate is operations a second. Zero means the scenario's default, which
	// is low on a cluster that soak did not start.
	Rate int
	// Count, if positive, ends the load after that many operations instead
	// of after the default duration. Tracing and expiry do not take it.
	Count int64

	// Targets is an existing cluster. If it is empty, each scenario gets a
	// fresh cluster of Members processes of Server, under Dir.
	Targets []probe.Target
	Access  probe.Access
	// Prefix is where the run's keys go, under a name of their own.
	Prefix string

	Server      string
	ServerFlags []string
	Members     int
	Dir         string

	// Progress receives a line now and then. Nil means none.
	Progress io.Writer
}

// guestRate is the default rate on a cluster that may be serving others.
const guestRate = 80

type scenario struct {
	name, about string
	unit        string // what one operation is called
	duration    time.Duration
	rate        int
	counted     bool // honours Options.Count
	run         func(context.Context, *rig) error
}

var scenarios = []scenario{
	{"leases", "Grant a lease, put a key on it, read it, let it expire.", "lease", 270 * time.Second, 500, true, runLeases},
	{"tracing", "Steady load and long-lived streams, with every request traced.", "write", 90 * time.Second, 300, false, runTracing},
	{"locks", "Take and release unique locks on 5 s leases.", "lock", 45 * time.Second, 300, true, runLocks},
	{"snapshots", "Steady writes under repeated snapshots.", "write", 45 * time.Second, 300, true, runSnapshots},
	{"expiry", "How early or late keys go, at rest, in a burst and under faults.", "lease", 45 * time.Second, 20, false, runExpiry},
}

func (o Options) selected() ([]scenario, error) {
	var names []string
	for _, s := range scenarios {
		names = append(names, s.name)
	}
	wanted := o.Scenarios
	if len(wanted) == 0 {
		wanted = names
	}
	var chosen []scenario
	for _, name := range wanted {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("unknown scenario %q: choose from %s", name, strings.Join(names, ", "))
		}
		if o.Count > 0 && !scenarios[i].counted {
			return nil, fmt.Errorf("the %s scenario runs for a time, not a count: name leases, locks or snapshots", name)
		}
		chosen = append(chosen, scenarios[i])
	}
	return chosen, nil
}

// Validate reports the first option that Run would refuse.
func (o Options) Validate() error {
	switch {
	case o.Duration < 0 || o.Rate < 0 || o.Count < 0:
		return errors.New("duration, rate and count cannot be negative")
	case o.Rate > int(time.Second):
		return fmt.Errorf("a rate of %d a second is too high to pace", o.Rate)
	case len(o.Targets) == 0 && (o.Members < 1 || o.Members > 9):
		return fmt.Errorf("a cluster of %d members is out of range: choose 1 to 9", o.Members)
	case o.Access.Timeout <= 0:
		return errors.New("the request timeout must be positive")
	}
	_, err := o.selected()
	return err
}

// Run runs the scenarios. Cancelling ctx ends the run early, and the report
// then judges what was measured so far. Only bad options are an error: a
// scenario that cannot run is reported as not measured.
func Run(ctx context.Context, o Options) (*Report, error) {
	if err := o.Validate(); err != nil {
		return nil, err
	}
	chosen, _ := o.selected()
	if o.Progress == nil {
		o.Progress = io.Discard
	}
	report := &Report{Started: time.Now().UTC().Truncate(time.Second), Target: o.describeTarget()}
	for _, s := range chosen {
		result := s.execute(ctx, o)
		report.Version = cmp.Or(report.Version, result.version)
		report.Verdict = probe.Worse(report.Verdict, result.Verdict)
		report.Scenarios = append(report.Scenarios, result)
		fmt.Fprintf(o.Progress, "%s: %s\n", s.name, result.Verdict)
	}
	report.Interrupted = ctx.Err() != nil
	return report, nil
}

func (o Options) describeTarget() string {
	if len(o.Targets) == 0 {
		return fmt.Sprintf("a local %d-member cluster of %s", o.Members, filepath.Base(o.Server))
	}
	var endpoints []string
	for _, t := range o.Targets {
		endpoints = append(endpoints, t.Endpoint)
	}
	return strings.Join(endpoints, ", ")
}

func (s scenario) execute(ctx context.Context, o Options) *Result {
	r := newRig(s, o)
	err := ctx.Err()
	if err == nil {
		err = s.run(ctx, r)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		r.add(Check{Name: "run", Verdict: probe.NotMeasured, Detail: "interrupted"})
	case err != nil:
		r.add(Check{Name: "run", Verdict: probe.NotMeasured, Detail: err.Error()})
	}
	return r.close(context.WithoutCancel(ctx))
}
