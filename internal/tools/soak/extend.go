package soak

import (
	"context"
	"fmt"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// maxLengths is how many times its default length a load may run, in all.
const maxLengths = 4

// untilConclusive runs a load and returns judge's checks of all samples so far.
// A default run repeats the load while the worst of them is inconclusive: a
// buffer that grew once then falls into the warm-up, and a leak only gets plainer.
//
// A length that the user gave is kept to. So is the default on a cluster that
// soak did not start, where an answer can take hours.
func (r *rig) untilConclusive(ctx context.Context, drive func(), judge func() []Check) []Check {
	mayExtend := r.defaultLength() && !r.guest()
	for length := 1; ; length++ {
		drive()
		checks := judge()
		if !mayExtend || worst(checks) != probe.Inconclusive || length == maxLengths || ctx.Err() != nil {
			return checks
		}
		fmt.Fprintf(r.o.Progress, "%s: inconclusive so far, so the load goes on (%d of at most %d times)\n", r.name, length+1, maxLengths)
	}
}

// judgeMembers returns a judge of each member's samples from the given second on.
func (r *rig) judgeMembers(from float64, judge func(stretch) []Check) func() []Check {
	return func() []Check {
		var checks []Check
		for _, s := range r.stretches(from) {
			checks = append(checks, judge(s)...)
		}
		return checks
	}
}

func (r *rig) defaultLength() bool { return r.o.Duration == 0 && r.o.Count == 0 }

func worst(checks []Check) probe.Verdict {
	var verdict probe.Verdict
	for _, c := range checks {
		verdict = probe.Worse(verdict, c.Verdict)
	}
	return verdict
}
