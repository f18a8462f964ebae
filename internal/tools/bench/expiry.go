package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

const fewLeases = 100

// A trackedLease has one key. It is due its TTL after its last acknowledged
// grant or renewal was sent, and is gone when a watcher sees the deletion.
type trackedLease struct {
	id        int64
	due, gone time.Time
}

// An expiry is a set of leases being watched until they go.
type expiry struct {
	leases []trackedLease
	// over is closed when all are gone, or the watch has failed with err.
	over chan struct{}
	err  error
	stop func()
}

// watchExpiry gives each lease its key and starts to watch them through the
// given members. The Go client does the watching, because it resumes by itself.
func (r *run) watchExpiry(ctx context.Context, leases []trackedLease, endpoints []string) (*expiry, error) {
	revisions, err := r.putAll(ctx, len(leases), func(i int) *pb.PutRequest { return &pb.PutRequest{Key: key(i), Lease: leases[i].id} })
	if err != nil {
		return nil, err
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{quickRedial}})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	e := &expiry{leases: leases, over: make(chan struct{})}
	e.stop = sync.OnceFunc(func() { cancel(); <-e.over; client.Close() })
	go func() {
		defer close(e.over)
		e.err = e.note(client.Watch(ctx, keyPrefix, clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithRev(slices.Min(revisions))))
	}()
	return e, nil
}

func (e *expiry) note(deletions clientv3.WatchChan) error {
	left := len(e.leases)
	for resp := range deletions {
		if err := resp.Err(); err != nil {
			return err
		}
		for _, event := range resp.Events {
			i, err := strconv.Atoi(string(event.Kv.Key[len(keyPrefix):]))
			if err != nil {
				return err
			}
			e.leases[i].gone = time.Now()
		}
		if left -= len(resp.Events); left == 0 {
			return nil
		}
	}
	return fmt.Errorf("%d of %d keys had not gone when the watch ended", left, len(e.leases))
}

// lateness waits for the leases to go. A negative figure means early.
func (e *expiry) lateness() ([]figure, error) {
	select {
	case <-e.over:
	case <-time.After(patience):
	}
	if e.stop(); e.err != nil {
		return nil, e.err
	}
	late := make([]float64, len(e.leases))
	for i, l := range e.leases {
		late[i] = millis(l.gone.Sub(l.due))
	}
	return []figure{{"least lateness, ms", slices.Min(late)}, {"median lateness, ms", median(late)}, {"most lateness, ms", slices.Max(late)}}, nil
}

// grantAll grants n leases, each with the TTL that ttl returns just before.
func (r *run) grantAll(ctx context.Context, clients, n int, ttl func() time.Duration) ([]trackedLease, error) {
	leases := make([]trackedLease, n)
	return leases, forEach(ctx, clients, n, func(ctx context.Context, client, i int) (err error) {
		life := ttl()
		leases[i].due = time.Now().Add(life)
		leases[i].id, err = r.grant(ctx, client, int64(life/time.Second))
		return err
	})
}

// expireFew grants 5 s leases over about a second, and runs fault while they
// wait to expire.
func (r *run) expireFew(ctx context.Context, fault func(*expiry) error) ([]figure, error) {
	leases, err := r.grantAll(ctx, 2, fewLeases, func() time.Duration {
		time.Sleep(2 * time.Second / fewLeases)
		return 5 * time.Second
	})
	if err != nil {
		return nil, err
	}
	e, err := r.watchExpiry(ctx, leases, r.cluster.Endpoints())
	if err != nil {
		return nil, err
	}
	defer e.stop()
	if err := fault(e); err != nil {
		return nil, err
	}
	return e.lateness()
}

func (r *run) expiryAtRest(ctx context.Context) ([]figure, error) {
	return r.expireFew(ctx, func(*expiry) error { return nil })
}

// expiryInBurst picks each TTL so that all fall due in the same second.
func (r *run) expiryInBurst(ctx context.Context) ([]figure, error) {
	n := r.scaled(20_000)
	burst := time.Now().Add(4*time.Second + time.Duration(n)*400*time.Microsecond)
	leases, err := r.grantAll(ctx, 64, n, func() time.Duration {
		return time.Duration(math.Ceil(time.Until(burst).Seconds())) * time.Second
	})
	if err != nil {
		return nil, err
	}
	if time.Until(burst) < 2*time.Second { // A shorter TTL is rounded up.
		return nil, errors.New("the grants took too long for the leases to fall due together")
	}
	e, err := r.watchExpiry(ctx, leases, r.cluster.Endpoints())
	if err != nil {
		return nil, err
	}
	return e.lateness()
}

// disturbLeader acts on the leader every two seconds, until the leases are gone
// or the run's duration has passed.
func (r *run) disturbLeader(ctx context.Context, act func(leader int) error) ([]figure, error) {
	return r.expireFew(ctx, func(e *expiry) error {
		tick := time.NewTicker(2 * time.Second)
		defer tick.Stop()
		for end := time.Now().Add(r.duration); time.Now().Before(end); {
			leader, err := r.leader(ctx)
			if err != nil {
				return err
			}
			if err := act(leader); err != nil {
				return err
			}
			select {
			case <-e.over:
				return nil
			case <-tick.C:
			}
		}
		return nil
	})
}

func (r *run) expiryDuringMoves(ctx context.Context) ([]figure, error) {
	return r.disturbLeader(ctx, func(leader int) error {
		heir, err := r.status(ctx, r.next(leader))
		if err == nil {
			_, err = pb.NewMaintenanceClient(r.conns[leader]).MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: heir.Header.GetMemberId()})
		}
		return err
	})
}

func (r *run) expiryDuringKills(ctx context.Context) ([]figure, error) {
	return r.disturbLeader(ctx, func(leader int) error {
		r.cluster.Members[leader].Kill()
		return r.cluster.Members[leader].Start()
	})
}

func (r *run) expiryAcrossRestart(ctx context.Context) ([]figure, error) {
	var outage time.Duration
	figures, err := r.expireFew(ctx, func(*expiry) (err error) {
		if err = sleep(ctx, 3*time.Second); err == nil {
			outage, err = r.restart(ctx)
		}
		return err
	})
	return append(figures, figure{"outage, ms", millis(outage)}), err
}

// expiryAcrossPause renews through a follower until two seconds after the
// leader wakes, and then lets the leases go.
func (r *run) expiryAcrossPause(ctx context.Context) ([]figure, error) {
	const ttl = 4 * time.Second
	leases, err := r.grantAll(ctx, 8, fewLeases, func() time.Duration { return ttl })
	if err != nil {
		return nil, err
	}
	leader, err := r.leader(ctx)
	if err != nil {
		return nil, err
	}
	follower := r.next(leader)
	e, err := r.watchExpiry(ctx, leases, r.cluster.Endpoints()[follower:follower+1])
	if err != nil {
		return nil, err
	}
	defer e.stop()

	renewals := newLoad(ctx)
	renewals.loop(len(leases), func(ctx context.Context, i int) error {
		if sent := time.Now(); r.renewOnce(ctx, follower, leases[i].id) {
			leases[i].due = sent.Add(ttl)
		}
		return sleep(ctx, 500*time.Millisecond)
	})
	paused := r.cluster.Members[leader]
	err = errors.Join(sleep(ctx, time.Second), paused.Pause(), sleep(ctx, 5*time.Second), paused.Resume(), sleep(ctx, 2*time.Second))
	if renewals.stop(); err != nil {
		return nil, err
	}
	return e.lateness()
}

// renewOnce reports whether a renewal was acknowledged within a second.
func (r *run) renewOnce(ctx context.Context, member int, id int64) bool {
	// Stopping must not abandon a renewal that the server will still apply.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	stream, err := pb.NewLeaseClient(r.conns[member]).LeaseKeepAlive(ctx)
	if err != nil {
		return false
	}
	h := holder{stream: stream, ids: []int64{id}}
	return h.renew() == nil && h.lost == 0
}
