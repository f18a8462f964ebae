package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/localcluster"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const cacheBytes = 8 << 20

// rig is one scenario's cluster, connections and measurements.
type rig struct {
	scenario // with the duration and rate in force
	o        Options
	prefix   string
	leases   leaseIDs

	local   *localcluster.Cluster // nil on a cluster that soak did not start
	cached  bool                  // soak's own cluster, with caches that it has sized
	members []*probe.Member
	ids     []uint64
	voters  []*probe.Member // the members that take load

	// background runs until close.
	background     sync.WaitGroup
	stopBackground context.CancelFunc

	quiet     sync.RWMutex // shared by operations; held alone to measure heaps
	began     time.Time
	tally     tally
	turnovers atomic.Int64
	lateness  peaks

	mu     sync.Mutex // guards result.Members while recording
	result *Result
}

func newRig(s scenario, o Options) *rig {
	r := &rig{scenario: s, o: o, result: &Result{Name: s.name, About: s.about, Unit: s.unit}, stopBackground: func() {}}
	if r.guest() {
		r.rate = min(r.rate, guestRate)
	}
	r.rate = cmp.Or(o.Rate, r.rate)
	if !r.defaultLength() {
		r.duration = o.Duration
	}
	r.leases.base = (1 + rand.Int64N(1<<26)) << 36
	r.prefix = fmt.Sprintf("%s%s-%08x/", o.Prefix, s.name, rand.Uint32())
	return r
}

func (r *rig) guest() bool { return len(r.o.Targets) > 0 }

func (r *rig) add(checks ...Check) { r.result.Checks = append(r.result.Checks, checks...) }

func (r *rig) beginPhase(name string) {
	fmt.Fprintf(r.o.Progress, "%s: %s\n", r.name, name)
	r.result.Phases = append(r.result.Phases, Phase{name, time.Since(r.began).Seconds()})
}

// stretches returns each member's samples from the given second on.
func (r *rig) stretches(from float64) []stretch {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []stretch
	for _, m := range r.result.Members {
		samples := slices.DeleteFunc(slices.Clone(m.Samples), func(s Sample) bool { return s.Seconds < from })
		all = append(all, stretch{member: m.Name, samples: samples, unit: r.unit, guest: r.guest(), cached: r.cached})
	}
	return all
}

// serverHelp returns the server's --help, which tells what flags it takes.
func (r *rig) serverHelp(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, r.o.Server, "--help").CombinedOutput()
	if err != nil && len(out) == 0 {
		return "", fmt.Errorf("running %s --help: %w", r.o.Server, err)
	}
	return string(out), nil
}

// open starts the cluster, if it is soak's own, and connects to each member.
func (r *rig) open(ctx context.Context, flags ...string) error {
	targets := r.o.Targets
	if r.guest() {
		fmt.Fprintf(r.o.Progress, "%s: up to %d %ss a second on %s, under %s\n", r.name, r.rate, r.unit, r.o.describeTarget(), probe.Printable(r.prefix))
	} else {
		fmt.Fprintf(r.o.Progress, "%s: starting %s\n", r.name, r.o.describeTarget())
		if err := r.launch(ctx, flags); err != nil {
			return err
		}
		for _, url := range r.local.Endpoints() {
			targets = append(targets, probe.Target{Endpoint: url})
		}
	}
	for _, t := range targets {
		m, st, err := probe.Dial(ctx, t, r.o.Access)
		if err != nil {
			return err
		}
		r.members = append(r.members, m)
		r.ids = append(r.ids, st.Header.GetMemberId())
		r.result.version = st.Version
		r.result.Members = append(r.result.Members, Series{Name: t.Endpoint})
		if !st.IsLearner {
			r.voters = append(r.voters, m)
		}
	}
	if len(r.voters) == 0 {
		return errors.New("every endpoint is a learner, and learners take no writes")
	}
	if err := r.introduce(ctx); err != nil {
		r.voters = nil // nothing was written, so there is nothing to clean up
		return err
	}
	if r.cached {
		return r.fillBuffers(ctx)
	}
	return nil
}

// launch shrinks what a server holds on purpose, so that it reaches its steady
// state in seconds and whatever still grows after that is a leak.
func (r *rig) launch(ctx context.Context, flags []string) error {
	help, err := r.serverHelp(ctx)
	if err != nil {
		return err
	}
	flags = append(flags, "--enable-pprof", "--snapshot-count=1000")
	r.cached = strings.Contains(help, "cache-bytes")
	if r.cached {
		flags = append(flags, fmt.Sprintf("--cache-bytes=%d", cacheBytes))
	}
	r.local, err = localcluster.Start(ctx, localcluster.Options{
		Binary: r.o.Server, Members: r.o.Members, Dir: r.o.Dir, Flags: append(flags, r.o.ServerFlags...),
		Env: []string{"GODEBUG=memprofilerate=32768"}, // sixteen times the usual detail
	})
	return err
}

// fillBuffers writes enough to take caches and write buffers to their full
// size, which a scenario's small requests would take minutes to do.
func (r *rig) fillBuffers(ctx context.Context) error {
	const valueBytes = 256 << 10
	put := r.rewrite(valueBytes)
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for range 4 * cacheBytes / valueBytes {
		if err := put(ctx, r.voters[0], 0); err != nil {
			return fmt.Errorf("warming up: %w", err)
		}
	}
	_, err := r.voters[0].Delete(ctx, r.rewrittenKey(0))
	return err
}

// introduce learns the members' names, and that the prefix may be used.
func (r *rig) introduce(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
	defer cancel()
	if _, err := r.voters[0].Delete(ctx, r.prefix, clientv3.WithPrefix()); err != nil {
		return fmt.Errorf("writing under %s: %w", r.prefix, err)
	}
	list, err := r.voters[0].MemberList(ctx)
	if err != nil {
		return fmt.Errorf("listing members: %w", err)
	}
	for _, m := range list.Members {
		if i := slices.Index(r.ids, m.ID); i >= 0 && m.Name != "" {
			r.result.Members[i].Name = m.Name
		}
	}
	return nil
}

// untilClose returns a context for goroutines in r.background.
func (r *rig) untilClose(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	previous := r.stopBackground
	r.stopBackground = func() {
		cancel()
		previous()
	}
	return ctx
}

// tendHistory compacts soak's own cluster each second. On any cluster it counts
// how often compaction has turned history over.
func (r *rig) tendHistory(ctx context.Context) {
	ctx = r.untilClose(ctx)
	m := r.voters[0]
	var compactor load.Compactor
	var awaited int64 // History has turned over once all before this revision is compacted.
	step := func() {
		ctx, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
		defer cancel()
		if !r.guest() {
			_ = compactor.Step(ctx, m.ActiveConnection()) // The next step makes up for a failure.
		}
		_, err := m.Get(ctx, r.prefix, clientv3.WithRev(max(awaited-1, 0)), clientv3.WithCountOnly())
		turned := errors.Is(err, rpctypes.ErrCompacted)
		if turned {
			r.turnovers.Add(1)
		}
		if turned || awaited <= 1 {
			if st, err := m.Status(ctx); err == nil {
				awaited = st.Header.GetRevision()
			}
		}
	}
	r.background.Go(func() { load.Repeat(ctx, time.Second, step) })
}

// close cleans up and returns the result.
func (r *rig) close(ctx context.Context) *Result {
	r.stopBackground()
	r.background.Wait()
	var err error
	if r.guest() && len(r.voters) > 0 {
		err = r.cleanUp(ctx)
	}
	for _, m := range r.members {
		m.Close()
	}
	if r.local != nil {
		if exit := r.local.Exited(); exit != nil {
			r.add(Check{Name: "members", Verdict: probe.Finding, Detail: exit.Error()})
		}
		err = r.local.Close()
	}
	if err != nil {
		r.add(Check{Name: "clean-up", Verdict: probe.NotMeasured, Detail: err.Error()})
	}
	r.result.Ops = r.tally.ops.Load()
	r.result.Verdict = worst(r.result.Checks)
	return r.result
}
