package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const fewLeases = 100

// An expiry is a set of leased keys that are watched until they go.
type expiry struct {
	load.Deadlines
	cancel   context.CancelFunc
	watchers errgroup.Group
}

// watchExpiry starts one watcher for each list of endpoints. A key is gone when
// the first of them sees its deletion.
func watchExpiry(ctx context.Context, endpoints ...[]string) (*expiry, error) {
	ctx, cancel := context.WithCancel(ctx)
	e := &expiry{cancel: cancel}
	for _, urls := range endpoints {
		client, err := clientv3.New(clientv3.Config{Endpoints: urls, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{quickRedial}})
		if err != nil {
			e.stop()
			return nil, err
		}
		deletions, err := load.WatchDeletions(ctx, client, leasedPrefix, patience)
		if err != nil {
			e.stop()
			return nil, errors.Join(err, client.Close())
		}
		e.watchers.Go(func() error {
			defer client.Close()
			return deletions.Each(func(key string, at time.Time) { e.Saw(key, at) })
		})
	}
	return e, nil
}

func (e *expiry) stop() {
	e.cancel()
	_ = e.watchers.Wait() // Wait returns the same error again to lateness.
}

// lateness waits until the keys are gone or overdue by limit. It returns how
// many milliseconds each outlived its TTL, counted from when its last
// acknowledged grant or renewal was sent. A key that remains counts as gone now.
func (e *expiry) lateness(ctx context.Context, limit time.Duration) (late []float64, remaining int, err error) {
	e.Wait(ctx, limit)
	e.stop()
	if err := errors.Join(ctx.Err(), e.watchers.Wait()); err != nil {
		return nil, 0, err
	}
	for _, deadline := range e.Take() {
		if deadline.Seen.IsZero() {
			deadline.Seen = time.Now()
			remaining++
		}
		late = append(late, millis(deadline.Seen.Sub(deadline.NotBefore)))
	}
	return late, remaining, nil
}

// figures waits for every key to go. A negative lateness means early.
func (e *expiry) figures(ctx context.Context) ([]figure, error) {
	late, remaining, err := e.lateness(ctx, patience)
	if err != nil {
		return nil, err
	}
	if remaining > 0 {
		return nil, fmt.Errorf("%d of %d keys had not gone %v after they were due", remaining, len(late), patience)
	}
	return []figure{
		{"least lateness, ms", slices.Min(late)},
		{"median lateness, ms", median(late)},
		{figureLateness, slices.Max(late)},
	}, nil
}

func leasedKey(id int64) string { return fmt.Sprintf("%s%x", leasedPrefix, id) }

// plant grants n leases, each with the TTL that ttl returns just before, and
// then gives each a key for e to follow.
func (r *run) plant(ctx context.Context, e *expiry, clients, n int, ttl func() time.Duration) ([]load.Lease, error) {
	leases := make([]load.Lease, n)
	err := forEach(ctx, clients, n, func(ctx context.Context, client, i int) error {
		life := ttl()
		sent := time.Now()
		id, err := r.grant(ctx, client, int64(life/time.Second))
		leases[i] = load.Lease{ID: id, Key: leasedKey(id), TTL: life}
		e.Expect(leases[i].Key, sent.Add(life), time.Now().Add(life))
		return err
	})
	if err != nil {
		return nil, err
	}
	_, err = r.putAll(ctx, n, func(i int) *pb.PutRequest {
		return &pb.PutRequest{Key: []byte(leases[i].Key), Lease: leases[i].ID}
	})
	return leases, err
}

// expireFew grants 5 s leases over about a second, and runs fault while they
// wait to expire.
func (r *run) expireFew(ctx context.Context, fault func(*expiry) error) ([]figure, error) {
	e, err := watchExpiry(ctx, r.cluster.Endpoints())
	if err != nil {
		return nil, err
	}
	defer e.stop()
	_, err = r.plant(ctx, e, 2, fewLeases, func() time.Duration {
		time.Sleep(2 * time.Second / fewLeases)
		return 5 * time.Second
	})
	if err != nil {
		return nil, err
	}
	if err := fault(e); err != nil {
		return nil, err
	}
	return e.figures(ctx)
}

func (r *run) expiryAtRest(ctx context.Context) ([]figure, error) {
	return r.expireFew(ctx, func(*expiry) error { return nil })
}

// expiryInBurst picks each TTL so that all fall due in the same second.
func (r *run) expiryInBurst(ctx context.Context) ([]figure, error) {
	e, err := watchExpiry(ctx, r.cluster.Endpoints())
	if err != nil {
		return nil, err
	}
	defer e.stop()
	n := r.scaled(20_000)
	burst := time.Now().Add(4*time.Second + time.Duration(n)*400*time.Microsecond)
	var tooLate atomic.Bool
	_, err = r.plant(ctx, e, 64, n, func() time.Duration {
		if time.Until(burst) < 2*time.Second { // A shorter TTL is rounded up.
			tooLate.Store(true)
		}
		return time.Duration(math.Ceil(time.Until(burst).Seconds())) * time.Second
	})
	if tooLate.Load() {
		return nil, errors.New("the grants took too long for the leases to fall due together")
	}
	if err != nil {
		return nil, err
	}
	return e.figures(ctx)
}

// disturbLeader repeats a fault every two seconds, until the leases are gone or
// the run's duration has passed.
func (r *run) disturbLeader(ctx context.Context, fault func(context.Context) error) ([]figure, error) {
	return r.expireFew(ctx, func(e *expiry) error {
		pacer := load.NewPacer(0.5)
		for end := time.Now().Add(r.duration); ; {
			if _, err := pacer.Wait(ctx); err != nil {
				return err
			}
			if _, remain := e.LastDue(); !remain || time.Now().After(end) {
				return nil
			}
			if err := fault(ctx); err != nil {
				return err
			}
		}
	})
}

func (r *run) expiryDuringMoves(ctx context.Context) ([]figure, error) {
	return r.disturbLeader(ctx, r.cluster.MoveLeader)
}

func (r *run) expiryDuringKills(ctx context.Context) ([]figure, error) {
	return r.disturbLeader(ctx, func(ctx context.Context) error { return r.cluster.KillLeader(ctx, 0) })
}

func (r *run) expiryAcrossRestart(ctx context.Context) ([]figure, error) {
	var outage time.Duration
	figures, err := r.expireFew(ctx, func(*expiry) error {
		err := load.Sleep(ctx, 3*time.Second)
		if err != nil {
			return err
		}
		outage, err = r.restart(ctx, r.cluster.Members...)
		return err
	})
	return append(figures, figure{"outage, ms", millis(outage)}), err
}

// expiryAcrossPause renews through a follower until two seconds after the
// leader wakes, and then lets the leases go.
func (r *run) expiryAcrossPause(ctx context.Context) ([]figure, error) {
	leader, err := r.cluster.Leader(ctx)
	if err != nil {
		return nil, err
	}
	follower := r.cluster.Next(leader)
	e, err := watchExpiry(ctx, []string{r.cluster.Members[follower].ClientURL})
	if err != nil {
		return nil, err
	}
	defer e.stop()
	leases, err := r.plant(ctx, e, 8, fewLeases, func() time.Duration { return 4 * time.Second })
	if err != nil {
		return nil, err
	}

	renewals := newGenerator(ctx)
	renewals.loop(len(leases), func(ctx context.Context, i int) error {
		e.Renew(ctx, r.conn(follower), leases[i], time.Second)
		return load.Sleep(ctx, 500*time.Millisecond)
	})
	err = errors.Join(
		load.Sleep(ctx, time.Second),
		r.cluster.PauseLeader(ctx, 5*time.Second),
		load.Sleep(ctx, 2*time.Second),
	)
	renewals.stop()
	if err != nil {
		return nil, err
	}
	return e.figures(ctx)
}
