package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/localcluster"
	"github.com/tenure-db/tenure/internal/tools/network"
)

// Conditions is the group of scenarios that run one mixed load on slow disks or links.
const Conditions = "conditions"

const (
	conditionWriters = 64
	conditionKeys    = 1000
	readsPerSecond   = 100
	conditionLeases  = 20
	// conditionTTL is long enough to show a lease clock that runs slow.
	conditionTTL = 10 * time.Second
	// conditionTimeout bounds a request, and the wait for a key that is overdue.
	conditionTimeout = 10 * time.Second
)

// The figures that make the columns of the conditions' table.
const (
	figureWrites    = "writes/s"
	figureReadP99   = "read p99, ms"
	figureLateness  = "most lateness, ms"
	figureElections = "elections"
)

var conditionFigures = []string{figureWrites, figureReadP99, figureLateness, figureElections, figureFailures, figureDisk}

// A condition is what is wrong with a cluster's disks or links.
type condition struct {
	syncDelay  time.Duration
	leaderOnly bool
	link       network.Shape
	valueBytes int
}

func conditionScenarios() []Scenario {
	var all []Scenario
	add := func(name, about string, c condition) {
		all = append(all, Scenario{
			Name: name, Group: Conditions, About: about, measure: c.measure,
			members: []int{3}, rounds: 1, duration: 15 * time.Second, faults: true, proxy: c.link != network.Shape{},
		})
	}
	for _, delay := range []time.Duration{10 * time.Millisecond, 100 * time.Millisecond, 700 * time.Millisecond} {
		add(fmt.Sprintf("sync-%v-leader", delay), fmt.Sprintf("The leader's syncs take %v more; needs strace", delay),
			condition{syncDelay: delay, leaderOnly: true, valueBytes: smallValue})
		add(fmt.Sprintf("sync-%v-all", delay), "The same on every member",
			condition{syncDelay: delay, valueBytes: smallValue})
	}
	for _, trip := range []time.Duration{2 * time.Millisecond, 50 * time.Millisecond, 500 * time.Millisecond} {
		add(fmt.Sprintf("rtt-%v", trip), fmt.Sprintf("A round trip between members takes %v", trip),
			condition{link: network.Shape{Delay: trip / 2}, valueBytes: smallValue})
	}
	add("link-100mbit", "Links between members carry 100 Mbit/s, and values of 16 KiB fill them",
		condition{link: network.Shape{BitsPerSecond: 100e6}, valueBytes: 16 << 10})
	return all
}

// measure runs writers, readers and leases together, for the run's duration or
// until the leases are gone, whichever is later.
func (c condition) measure(r *run, ctx context.Context) ([]figure, error) {
	if _, err := r.preload(ctx, conditionKeys, smallValue); err != nil {
		return nil, err
	}
	if err := c.impose(ctx, r); err != nil {
		return nil, err
	}
	var eachMember [][]string
	for _, url := range r.cluster.Endpoints() {
		eachMember = append(eachMember, []string{url})
	}
	e, err := watchExpiry(ctx, eachMember...)
	if err != nil {
		return nil, err
	}
	defer e.stop()
	firstTerm, err := c.startingTerm(ctx, r)
	if err != nil {
		return nil, err
	}
	diskBefore, err := r.written()
	if err != nil {
		return nil, err
	}

	began := time.Now()
	writes := newGenerator(ctx)
	defer writes.stop()
	writes.repeat(conditionWriters, within(conditionTimeout, r.overwrite(conditionKeys, c.valueBytes)))
	reads := newGenerator(ctx)
	defer reads.stop()
	reads.offer(readsPerSecond, within(conditionTimeout, func(ctx context.Context, client int) error {
		return getKey(ctx, r.conn(client), client%conditionKeys)
	}))
	failedLeases := r.plantUnderLoad(ctx, e)
	late, remaining, err := e.lateness(ctx, conditionTimeout)
	if err := errors.Join(err, load.Sleep(ctx, r.duration-time.Since(began))); err != nil {
		return nil, err
	}
	written := writes.tally.Swap(&tally{})
	elapsed := time.Since(began)
	diskAfter, errDisk := r.written()
	read := reads.drain()
	writes.stop()

	_, lastTerm, err := r.leaderAndTerm(ctx)
	latest := math.NaN()
	if len(late) > 0 {
		latest = slices.Max(late)
	}
	early := slices.DeleteFunc(late, func(ms float64) bool { return ms >= 0 })
	return []figure{
		{figureWrites, float64(written.latency.count()) / elapsed.Seconds()},
		{figureReadP99, read.p99()},
		{figureLateness, latest},
		{figureElections, float64(lastTerm - firstTerm)},
		{figureFailures, float64(written.failures.Load() + read.failures.Load() + failedLeases)},
		{figureDisk, perOperation(diskAfter-diskBefore, written.latency.count())},
		{figureEarly, float64(len(early))},
		{figureRemaining, float64(remaining)},
	}, errors.Join(err, errDisk)
}

// impose slows the disks or the links. The slow leader is to be the first member.
func (c condition) impose(ctx context.Context, r *run) error {
	switch {
	case c.syncDelay == 0:
		r.cluster.ShapeLinks(c.link)
		return nil
	case c.leaderOnly:
		return r.slowDisks(ctx, c.syncDelay, r.cluster.Members[0])
	default:
		return r.slowDisks(ctx, c.syncDelay, r.cluster.Members...)
	}
}

// slowDisks restarts members with their syncs delayed. Founding a cluster takes
// so many syncs that it is better done first, at full speed.
func (r *run) slowDisks(ctx context.Context, delay time.Duration, members ...*localcluster.Member) error {
	wrapper, err := localcluster.SlowSyncs(delay)
	if err != nil {
		return err
	}
	for _, m := range members {
		m.Wrapper = wrapper
	}
	_, err = r.restart(ctx, members...)
	return err
}

// startingTerm returns the term after which elections count. If only the leader
// is to be slow, it first makes the slow member lead.
func (c condition) startingTerm(ctx context.Context, r *run) (uint64, error) {
	const slow = 0
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		leader, term, err := r.leaderAndTerm(ctx)
		if err != nil {
			return 0, err
		}
		if !c.leaderOnly || leader == slow {
			return term, nil
		}
		// The slow member may hand over again before it can be asked for its term.
		if r.cluster.Transfer(ctx, leader, slow) == nil {
			return term + 1, nil
		}
		_ = load.Sleep(ctx, 100*time.Millisecond) // An interruption ends the next step too.
	}
}

func (r *run) leaderAndTerm(ctx context.Context) (int, uint64, error) {
	for {
		leader, err := r.cluster.Leader(ctx)
		if err != nil {
			return 0, 0, err
		}
		status, err := r.cluster.Status(ctx, leader)
		if err == nil && status.Leader == status.Header.GetMemberId() {
			return leader, status.RaftTerm, nil
		}
	}
}

// plantUnderLoad gives e its leases, each with a key, and returns how many
// failed. They are spread over a second, because etcd expires leases on a timer.
func (r *run) plantUnderLoad(ctx context.Context, e *expiry) int64 {
	// A short run gets a TTL that fits in it, down to the least that etcd grants.
	ttl := min(conditionTTL, max(r.duration*2/3, 2*time.Second)).Truncate(time.Second)
	plant := within(conditionTimeout, func(ctx context.Context, client int) error {
		sent := time.Now()
		id, err := r.grant(ctx, client, int64(ttl/time.Second))
		if err != nil {
			return err
		}
		return e.Attach(ctx, r.conn(client), load.Lease{ID: id, Key: leasedKey(id), TTL: ttl}, sent)
	})
	var failed atomic.Int64
	var planters sync.WaitGroup
	for client := range conditionLeases {
		planters.Go(func() {
			_ = load.Sleep(ctx, time.Duration(client)*time.Second/conditionLeases)
			if plant(ctx, client) != nil {
				failed.Add(1)
			}
		})
	}
	planters.Wait()
	return failed.Load()
}
