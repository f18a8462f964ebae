package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	hugeKeys = 5_000_000
	// hugeMemoryLimit is the soft limit that Tenure sets itself in a container of 2 GiB.
	hugeMemoryLimit = "GOMEMLIMIT=1843MiB"

	steadyWritesPerSecond = 500
	steadyLeasesPerSecond = 20
	steadyTTL             = 2 * time.Second
	// stagePatience bounds one stage.
	stagePatience = 30 * time.Minute
)

// huge takes a store of 20 GB through the stages of its life, beside a steady
// writer and steady leases.
func (r *run) huge(ctx context.Context) ([]figure, error) {
	n := max(r.scaled(hugeKeys), 2*pageKeys)
	began := time.Now()
	if err := r.preloadShuffled(ctx, n); err != nil {
		return nil, err
	}
	figures := []figure{{"time to load, s", time.Since(began).Seconds()}}
	serve := func(ctx context.Context) ([]figure, error) { return r.serveReads(ctx, stretch{0, n}) }
	for _, stage := range []struct {
		name string
		// afterCrash means that the stage starts the moment that the member is back.
		afterCrash bool
		work       func(context.Context) ([]figure, error)
	}{
		{"serve", false, serve},
		{"serve again", true, serve},
		{"compact", false, func(ctx context.Context) ([]figure, error) { return nil, r.compactAway(ctx, stretch{n / 2, n}) }},
		{"fill", false, func(ctx context.Context) ([]figure, error) { return nil, r.fillNewMember(ctx) }},
	} {
		if stage.afterCrash {
			restart, err := r.restart(ctx, r.cluster.Members...)
			if err != nil {
				return nil, err
			}
			figures = append(figures, figure{"restart after SIGKILL, s", restart.Seconds()})
		}
		measured, err := r.besideSteadyLoad(ctx, n/2, stage.work)
		if err != nil {
			return nil, fmt.Errorf("%s: %w, after %v", stage.name, err, figures)
		}
		for _, f := range measured {
			figures = append(figures, figure{stage.name + ": " + f.name, f.value})
		}
	}
	return figures, nil
}

// besideSteadyLoad does some work, and reports how it was felt by a writer to the
// first of the keys and by the holders of leases.
func (r *run) besideSteadyLoad(ctx context.Context, keys int, work func(context.Context) ([]figure, error)) ([]figure, error) {
	ctx, cancel := context.WithTimeout(ctx, stagePatience)
	defer cancel()
	if err := r.awaitConnections(ctx); err != nil {
		return nil, err
	}
	e, err := watchExpiry(ctx, r.cluster.Endpoints())
	if err != nil {
		return nil, err
	}
	defer e.stop()
	writes := newGenerator(ctx)
	defer writes.stop()
	writes.offer(steadyWritesPerSecond, r.overwrite(keys, largeValue))
	leases := newGenerator(ctx)
	defer leases.stop()
	leases.offer(steadyLeasesPerSecond, func(ctx context.Context, client int) error {
		sent := time.Now()
		id, err := r.grant(ctx, client, int64(steadyTTL/time.Second))
		if err != nil {
			return err
		}
		return e.Attach(ctx, r.conn(client), load.Lease{ID: id, Key: leasedKey(id), TTL: steadyTTL}, sent)
	})

	began := time.Now()
	figures, err := work(ctx)
	if err := errors.Join(err, load.Sleep(ctx, steadyTTL-time.Since(began))); err != nil {
		return nil, err
	}
	took := time.Since(began)
	written := writes.drain()
	granted := leases.drain()
	late, _, errLate := e.lateness(ctx, patience)
	if len(late) == 0 {
		return nil, errors.Join(errors.New("no lease was granted"), errLate, granted.err())
	}
	_, peak, errMemory := r.memory()
	return append(figures,
		figure{"time, s", took.Seconds()},
		figure{"write p99, ms", written.p99()},
		figure{"slowest write, ms", millis(written.latency.quantile(1))},
		figure{"least lateness, ms", slices.Min(late)},
		figure{figureLateness, slices.Max(late)},
		figure{figureFailures, float64(written.failures.Load() + granted.failures.Load())},
		figure{"peak resident, MiB", mebibytes(peak)},
		figure{"disk, MiB", mebibytes(r.cluster.Members[0].DiskBytes())},
	), errors.Join(errLate, errMemory)
}

// awaitConnections returns once every connection has come back from a restart.
func (r *run) awaitConnections(ctx context.Context) error {
	return forEach(ctx, len(r.cluster.Conns), len(r.cluster.Conns), func(ctx context.Context, _, conn int) error {
		return poll(ctx, func() bool { return getKey(ctx, r.conn(conn), 0) == nil })
	})
}

// serveReads gets keys and pages as fast as they come, for the run's duration.
func (r *run) serveReads(ctx context.Context, s stretch) ([]figure, error) {
	gets := newGenerator(ctx)
	defer gets.stop()
	gets.repeat(listClients, r.getWithin(s))
	pages := newGenerator(ctx)
	defer pages.stop()
	pages.repeat(1, r.pageWithin(s))
	var got *tally
	paged, err := pages.measure(func() (err error) {
		got, err = gets.sample(r.duration)
		return err
	})
	return []figure{{"gets/s", got.rate()}, {"pages/s", paged.rate()}}, errors.Join(err, got.err(), paged.err())
}

// compactAway deletes keys a page at a time, compacts, and waits for their space to return.
func (r *run) compactAway(ctx context.Context, s stretch) error {
	kv := pb.NewKVClient(r.conn(0))
	var revision int64
	for from := s.from; from < s.to; from += pageKeys {
		deleted, err := kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: key(from), RangeEnd: key(min(from+pageKeys, s.to))})
		if err != nil {
			return err
		}
		revision = deleted.Header.GetRevision()
	}
	if _, err := kv.Compact(ctx, &pb.CompactionRequest{Revision: revision}); err != nil {
		return err
	}
	const slackBytes = 64 << 20
	return poll(ctx, func() bool {
		status, err := r.cluster.Status(ctx, 0)
		return err == nil && status.DbSize <= status.DbSizeInUse+status.DbSizeInUse/10+slackBytes
	})
}

// fillNewMember adds a learner, and promotes it once it has caught up.
func (r *run) fillNewMember(ctx context.Context) error {
	joiner, err := r.cluster.PlanJoiner()
	if err != nil {
		return err
	}
	members := pb.NewClusterClient(r.conn(0))
	added, err := members.MemberAdd(ctx, &pb.MemberAddRequest{PeerURLs: []string{joiner.PeerURL}, IsLearner: true})
	if err != nil {
		return err
	}
	if err := r.cluster.Join(joiner); err != nil {
		return err
	}
	var refusal error
	err = poll(ctx, func() bool {
		_, refusal = members.MemberPromote(ctx, &pb.MemberPromoteRequest{ID: added.Member.GetID()})
		return refusal == nil || r.cluster.Exited() != nil
	})
	if err := errors.Join(err, refusal); err != nil {
		return err
	}
	return r.cluster.WaitHealthy(ctx)
}

// poll returns once done does, or when ctx ends.
func poll(ctx context.Context, done func() bool) error {
	for !done() {
		if err := load.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}
