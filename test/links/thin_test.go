package links_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func shapeAll(c *testbed.Cluster, shape testbed.Shape) {
	for _, m := range c.Members {
		c.ShapeLinks(m, shape)
	}
}

// keepCalling makes one call after another until ctx ends, and returns how long
// each success took. A cluster may refuse writes that it cannot keep up with.
func keepCalling(ctx context.Context, t *testing.T, call func() error) (times []time.Duration) {
	for ctx.Err() == nil {
		began := time.Now()
		switch err := call(); {
		case err == nil:
			times = append(times, time.Since(began))
		case ctx.Err() == nil && !errors.Is(err, rpctypes.ErrTooManyRequests):
			t.Error(err)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return times
}

// Eight writes of 1 MiB keep a line of 20 Mbit/s busy for 3.4 s. A read that had
// to queue behind them would take as long as they do.
func TestReadsAreAnsweredBesideLargeWritesOnThinLinks(t *testing.T) {
	writes, flags := int64(10), patient
	if *timed {
		writes, flags = 50, nil
	}
	c := layOut(t, testbed.Options{Proxy: true, Flags: flags})
	c.Start()
	awaitLinks(t, c)
	leader := c.Leader()
	term := leader.Status().RaftTerm
	shapeAll(c, testbed.Shape{Delay: time.Millisecond, BitsPerSecond: 20e6})

	ctx, stop := context.WithCancel(testbed.Context(t))
	defer stop()
	var callers sync.WaitGroup
	var written atomic.Int64
	began := time.Now()
	writeTimes := make([][]time.Duration, 8)
	for i := range writeTimes {
		client := c.Members[i%len(c.Members)].Client()
		callers.Go(func() {
			writeTimes[i] = keepCalling(ctx, t, func() error {
				_, err := client.Put(ctx, fmt.Sprint("large", i), strings.Repeat("v", 1<<20))
				if err == nil && written.Add(1) == writes {
					stop()
				}
				return err
			})
		})
	}
	readTimes := make([][]time.Duration, len(c.Members))
	for i, m := range c.Members {
		client := m.Client()
		callers.Go(func() {
			readTimes[i] = keepCalling(ctx, t, func() error {
				_, err := client.Get(ctx, "small")
				return err
			})
		})
	}
	callers.Wait()
	if written.Load() < writes {
		t.Fatalf("only %d writes succeeded", written.Load())
	}

	write := percentile(slices.Concat(writeTimes...), 0.5)
	t.Logf("writes: %.1f Mbit/s, median %v", float64(written.Load()<<23)/1e6/time.Since(began).Seconds(), write)
	for i, m := range c.Members {
		times := readTimes[i]
		if len(times) == 0 {
			t.Fatalf("%s answered no read", m.Name)
		}
		t.Logf("%s (leads: %v): %d reads, median %v, p99 %v", m.Name, m == leader, len(times), percentile(times, 0.5), percentile(times, 0.99))
		if percentile(times, 0.5) > write/3 || *timed && percentile(times, 1) > time.Second {
			t.Errorf("the reads on %s waited for the writes", m.Name)
		}
	}
	if after := leader.Status().RaftTerm; after != term {
		t.Errorf("the term went from %d to %d", term, after)
	}
}

func TestClusterFormsAndGrowsOverRoundTripsOf500ms(t *testing.T) {
	if !*timed {
		t.Skip("needs -timed")
	}
	far := testbed.Shape{Delay: 250 * time.Millisecond, BitsPerSecond: 100e6}
	flags := []string{"--heartbeat-interval=500", "--election-timeout=5000", "--feature-gates=InitialCorruptCheck=true"}
	c := layOut(t, testbed.Options{Proxy: true, TLS: true, Flags: flags})
	shapeAll(c, far)
	c.Start()
	grow(t, c, func(m *testbed.Member) { c.ShapeLinks(m, far) })
	wantService(t, c.Members...)
}
