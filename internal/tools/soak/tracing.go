package soak

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/localcluster"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	keepAlivePause = 100 * time.Millisecond
	// floodSpans is four times OpenTelemetry's default queue, and twice Tenure's.
	floodSpans = 8192
)

type tracingPhase struct {
	name  string
	begin func()
}

func runTracing(ctx context.Context, r *rig) error {
	if r.guest() {
		if err := r.open(ctx); err != nil {
			return err
		}
		r.traceThrough(ctx, tracingPhase{"tracing as configured", func() {}})
		r.add(Check{Name: "collector", Verdict: probe.Skipped, Detail: "soak sets sampling and the collector only on a cluster that it starts"})
		return nil
	}
	help, err := r.serverHelp(ctx)
	if err != nil {
		return err
	}
	addrs, err := localcluster.FreeAddresses(1)
	if err != nil {
		return err
	}
	flags, err := tracingFlags(help, addrs[0])
	if err != nil {
		return err
	}
	c, err := startCollector(addrs[0])
	if err != nil {
		return err
	}
	defer c.stop()
	if err := r.open(ctx, flags...); err != nil {
		return err
	}
	// Healthy comes first, which proves that the server traces at all.
	r.traceThrough(ctx,
		tracingPhase{"collector healthy", func() {}},
		tracingPhase{"collector slow", func() {
			c.slow.Store(true)
			r.flood(ctx)
		}},
		tracingPhase{"collector absent", func() {
			c.stop()
			r.flood(ctx)
		}})
	r.add(judgeExports(c.exports.Load()))
	return nil
}

// tracingFlags turns on full sampling, in the spelling that the server's help shows.
func tracingFlags(help, collector string) ([]string, error) {
	for _, prefix := range []string{"--", "--experimental-"} {
		if strings.Contains(help, prefix+"distributed-tracing-sampling-rate") {
			return []string{
				prefix + "enable-distributed-tracing",
				prefix + "distributed-tracing-address=" + collector,
				prefix + "distributed-tracing-sampling-rate=1000000",
			}, nil
		}
	}
	return nil, errors.New("this server's --help shows no flags for tracing")
}

func judgeExports(exports int64) Check {
	if exports == 0 {
		return Check{Name: "collector", Verdict: probe.NotMeasured, Detail: "no span arrived, so the server may not have been tracing"}
	}
	return Check{Name: "collector", Verdict: probe.OK, Detail: fmt.Sprintf("received %d batches of spans", exports)}
}

// traceThrough keeps the same streams open across the phases, and judges memory in each.
func (r *rig) traceThrough(ctx context.Context, phases ...tracingPhase) {
	r.tendHistory(ctx)
	streams := r.untilClose(ctx)
	for _, m := range r.voters {
		r.background.Go(func() { r.holdWatch(streams, m) })
		r.background.Go(func() { r.holdKeepAlive(streams, m) })
	}
	put := r.rewrite(256)
	l := r.steady(func(ctx context.Context, m *probe.Member, n int64) error {
		if err := put(ctx, m, n); err != nil {
			return err
		}
		_, err := m.Get(ctx, r.rewrittenKey(n))
		return err
	})
	l.duration = max(l.duration/time.Duration(len(phases)), time.Millisecond)

	defer r.record(ctx, l.duration, true)()
	for _, p := range phases {
		if ctx.Err() != nil {
			r.add(Check{Name: p.name, Verdict: probe.NotMeasured, Detail: "interrupted"})
			continue
		}
		r.beginPhase(p.name)
		p.begin()
		from := time.Since(r.began).Seconds()
		judge := r.judgeMembers(from, func(s stretch) []Check { return []Check{s.judgeMemory(p.name + ": memory")} })
		r.add(r.untilConclusive(ctx, func() { r.drive(ctx, l) }, judge)...)
	}
	r.add(judgeRequests(r.tally.ops.Load(), r.tally.failures()))
}

// flood fills each member's span queue with cheap reads. At the steady rate a
// bounded queue would take the whole phase to fill, and look like a leak.
func (r *rig) flood(ctx context.Context) {
	const readers = 32
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for _, m := range r.voters {
		for range readers {
			wg.Go(func() {
				for range floodSpans / readers {
					if _, err := m.Get(ctx, r.prefix, clientv3.WithSerializable()); err != nil {
						return // the steady load reports a member that fails
					}
				}
			})
		}
	}
	wg.Wait()
}

// holdWatch receives every write. A watch that compaction overtakes is opened again.
func (r *rig) holdWatch(ctx context.Context, m *probe.Member) {
	load.Repeat(ctx, time.Second, func() {
		for resp := range m.Watch(ctx, r.prefix, clientv3.WithPrefix()) {
			if resp.Err() != nil {
				break
			}
		}
	})
}

func (r *rig) holdKeepAlive(ctx context.Context, m *probe.Member) {
	load.Repeat(ctx, time.Second, func() {
		if err := r.keepAlive(ctx, m); err != nil && ctx.Err() == nil {
			r.tally.count(fmt.Errorf("keep-alive: %w", err))
		}
	})
}

// keepAlive renews one lease on one stream until either fails.
func (r *rig) keepAlive(ctx context.Context, m *probe.Member) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	id, _, _, err := r.grant(ctx, m, lockTTL)
	if err != nil {
		return err
	}
	stream, err := clientv3.RetryLeaseClient(m.Client).LeaseKeepAlive(ctx)
	for err == nil && load.Sleep(ctx, keepAlivePause) == nil {
		err = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)})
		if err == nil {
			_, err = stream.Recv()
		}
	}
	return err
}
