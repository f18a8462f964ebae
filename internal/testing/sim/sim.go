// Package sim runs a cluster of real replicas, logs, state machines and watch
// hubs in one goroutine, on a simulated network, disks and clock.
//
// A seed picks the cluster, its settings, the workload and the faults. Faults
// come first; then they stop, and the cluster must converge. One seed gives one
// trace, provided that crypto/rand, which raft draws from, is seeded too.
package sim

import (
	"container/heap"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"github.com/tenure-db/tenure/internal/testing/history"
)

const ms = time.Millisecond

// settleTime is how long the cluster has to converge once faults stop.
const settleTime = 60 * time.Second

// settings are what a seed decides before the run starts.
type settings struct {
	members                      int
	heartbeat, requestTimeout    time.Duration
	pipelineBytes                int
	network, disk                time.Duration // The longest delays on a good day.
	flushEntries, catchUpEntries uint64
	cacheBytes, ringBytes        int64
	writers, holders, lockers    int
	think                        time.Duration
	faultGap, duration           time.Duration
	underConditions              bool
}

// Counts says how often each notable thing happened in a run.
type Counts map[string]int

// world is one run.
type world struct {
	settings
	rand   *rand.Rand
	trace  io.Writer
	counts Counts

	now     time.Duration
	agenda  agenda
	planned int
	failure error
	// stopping is set once faults and clients have stopped.
	stopping bool

	hosts   []*host // By ID less one.
	weather weather
	oracle  *oracle
	leases  *ledger
	ops     []*history.Op
	serial  int64

	upgrades upgrades
	access   access
	joins    joins
	// migration is nil unless the cluster is one side of a move.
	migration *migration
}

// Run simulates one seed. It writes what happens to trace, unless that is nil.
func Run(seed uint64, trace io.Writer) (counts Counts, err error) {
	w := &world{rand: rand.New(rand.NewPCG(seed, 0)), trace: trace, counts: Counts{}, leases: newLedger()}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("at %v: panic: %v\n%s", w.now, cause, debug.Stack())
		}
	}()
	w.chooseSettings()
	if seed%conditionsEvery == 0 {
		w.chooseConditionSettings()
	}
	w.log("%+v", w.settings)
	w.found()
	if w.underConditions {
		w.runUnderConditions(seed / conditionsEvery)
	} else {
		w.startClients()
		w.startFaults()
		w.auditLeadership()
		w.runUntil(w.duration)
	}

	w.stopFaults()
	for w.failure == nil && w.unsettled() != nil && w.now < w.duration+settleTime {
		w.runUntil(w.now + 200*ms)
	}
	for _, check := range []func() error{w.unsettled, w.checkStores, w.checkHistory, w.checkLeases, w.checkFailedTxns, w.checkLocks} {
		if w.failure == nil {
			w.check(check())
		}
	}
	return w.counts, w.failure
}

func (w *world) chooseSettings() {
	w.settings = settings{
		members:        pick(w, 1, 2, 3, 3, 3, 3, 5, 5),
		heartbeat:      pick(w, 50*ms, 100*ms, 100*ms),
		requestTimeout: 4 * time.Second,
		pipelineBytes:  pick(w, 256, 16<<10, 4<<20),
		network:        pick(w, ms/5, 2*ms, 10*ms),
		disk:           pick(w, ms/5, 2*ms, 15*ms),
		flushEntries:   pick[uint64](w, 2, 20, 10_000),
		catchUpEntries: pick[uint64](w, 0, 5, 5000),
		cacheBytes:     pick[int64](w, 0, 1<<10, 1<<20),
		ringBytes:      pick[int64](w, 1, 2<<10, 1<<20),
		writers:        pick(w, 0, 2, 3, 4),
		holders:        pick(w, 1, 2, 4),
		lockers:        pick(w, 0, 0, 2),
		think:          pick(w, 150*ms, 400*ms, 1000*ms),
		faultGap:       pick(w, 700*ms, 1500*ms, 3000*ms),
		duration:       w.between(5*time.Second, 10*time.Second),
	}
}

func (w *world) electionTimeout() time.Duration { return 10 * w.heartbeat }

func pick[T any](w *world, from ...T) T { return from[w.rand.IntN(len(from))] }

func (w *world) chance(p float64) bool { return w.rand.Float64() < p }

func (w *world) between(least, most time.Duration) time.Duration {
	return least + time.Duration(w.rand.Int64N(int64(most-least)+1))
}

func (w *world) upTo(most time.Duration) time.Duration { return w.between(time.Microsecond, most) }

// unique returns a number that it has not returned before.
func (w *world) unique() int64 {
	w.serial++
	return w.serial
}

func (w *world) log(format string, args ...any) {
	if w.trace != nil {
		_, _ = fmt.Fprintf(w.trace, "%10.6f "+format+"\n", append([]any{w.now.Seconds()}, args...)...)
	}
}

// note counts and logs something that a set of seeds is expected to reach.
func (w *world) note(what string, details ...any) {
	w.counts[what]++
	w.log("%s %v", what, details)
}

// check ends the run at the first error, and reports whether all is well.
func (w *world) check(err error) bool {
	if err != nil && w.failure == nil {
		w.failure = fmt.Errorf("at %v: %w", w.now, err)
	}
	return w.failure == nil
}

type event struct {
	at    time.Duration
	order int
	run   func()
}

type agenda []*event

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(e any)   { *a = append(*a, e.(*event)) }

func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].order < a[j].order
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func (w *world) after(delay time.Duration, run func()) {
	w.planned++
	heap.Push(&w.agenda, &event{w.now + max(delay, 0), w.planned, run})
}

func (w *world) runUntil(end time.Duration) {
	for w.failure == nil && len(w.agenda) > 0 && w.agenda[0].at <= end {
		e := heap.Pop(&w.agenda).(*event)
		w.now = e.at
		e.run()
	}
	if w.failure == nil {
		w.now = end
	}
}
