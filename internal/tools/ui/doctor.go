package ui

import (
	"context"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/doctor"
	"github.com/tenure-db/tenure/internal/tools/inspect"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// findingsLife is long, because an examination samples the store's data.
const findingsLife = 5 * time.Minute

// examiner runs one examination at a time, and keeps the latest.
type examiner struct {
	options doctor.Options

	mu     sync.Mutex
	latest *findings
}

type findings struct {
	Time time.Time `json:"time"`
	*doctor.Report
}

func newExaminer(targets []probe.Target, access probe.Access) *examiner {
	// To compare hashes, each member reads all its data. A page should not cause that.
	return &examiner{options: doctor.Options{Targets: targets, Access: access, Discover: true, SkipHash: true, PrefixDepth: 2}}
}

// startingAt returns options that begin with the members that answer, since those
// that the operator named may be the ones that are down. Doctor finds the rest.
func (e *examiner) startingAt(answering []string) doctor.Options {
	o := e.options
	if len(answering) == 0 {
		return o
	}
	o.Targets = nil
	for _, endpoint := range answering {
		target := probe.Target{Endpoint: endpoint}
		for _, named := range e.options.Targets {
			if named.Endpoint == endpoint {
				target = named // It may have a URL for metrics.
			}
		}
		o.Targets = append(o.Targets, target)
	}
	return o
}

func (e *examiner) findings(ctx context.Context, answering []string, again bool) (*findings, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.latest != nil && !again && time.Since(e.latest.Time) < findingsLife {
		return e.latest, nil
	}
	e.latest = nil
	report, err := doctor.Examine(ctx, e.startingAt(answering))
	if err != nil {
		return nil, err
	}
	for _, check := range report.Checks {
		for i, line := range check.Evidence {
			check.Evidence[i] = probe.Printable(line)
		}
	}
	for i := range report.Prefixes.Top {
		p := &report.Prefixes.Top[i]
		p.Prefix = inspect.BytesOf([]byte(p.Prefix)).Text
	}
	e.latest = &findings{Time: time.Now(), Report: report}
	return e.latest, nil
}
