package continuous_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/load"
)

var measure = flag.Bool("measure", false, "take the figures in docs/continuous-backup.md, and fail if one misses its target")

const (
	writesPerSecond = 1000
	// writers is enough to keep the rate through a slow sync.
	writers = 64
)

// writeSteadily calls write so many times a second, in bursts of a given size, until stop is called.
func writeSteadily(t testing.TB, rate, burst int, write func(ctx context.Context, n int)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	turns := make(chan int, rate)
	var running sync.WaitGroup
	running.Go(func() {
		defer close(turns)
		schedule := load.NewSchedule(float64(rate) / float64(burst))
		for n := 0; ; {
			if _, err := schedule.Wait(ctx); err != nil {
				return
			}
			for range burst {
				turns <- n
				n++
			}
		}
	})
	for range writers {
		running.Go(func() {
			for n := range turns {
				write(ctx, n)
			}
		})
	}
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// mixedWrite is usually a put, and sometimes a deletion of a range or a transaction of several changes.
func mixedWrite(n int) clientv3.Op {
	key := fmt.Sprintf("/load/%03d", rand.N(500))
	put := clientv3.OpPut(key, fmt.Sprint(n))
	switch n % 20 {
	case 0:
		return clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpDelete(key[:len(key)-1], clientv3.WithPrefix()), clientv3.OpPut("/deleted", key)}, nil)
	case 1:
		return clientv3.OpTxn(nil, []clientv3.Op{put, clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut(key+"/nested", "")}, nil)}, nil)
	}
	return put
}

// killUnderLoad kills the members and the runner during writes, and compares
// what can be restored with what the members have when they are started again.
func killUnderLoad(t *testing.T, r *rig) {
	interval := 50 * time.Millisecond
	writes := 500
	samples := 2
	if *measure {
		interval = time.Second
		writes = 10*writesPerSecond + rand.N(writesPerSecond)
		samples = 100
	}
	backup := r.run("--interval", interval.String())
	backup.awaitRevision(1)
	var mu sync.Mutex
	acknowledged := map[int64]time.Time{}
	enough := make(chan struct{})
	began := time.Now()
	stop := writeSteadily(t, writesPerSecond, 1, func(ctx context.Context, n int) {
		response, err := r.client.Txn(ctx).Then(mixedWrite(n)).Commit()
		if n == writes {
			close(enough)
		}
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			acknowledged[response.Header.Revision] = time.Now()
		}
	})
	<-enough
	rate := float64(writes) / time.Since(began).Seconds()
	if !*measure {
		backup.awaitRevision(int64(writes) / 2)
	}
	killed := time.Now()
	backup.Kill()
	r.cluster.Kill()
	stop()

	spans := r.list().Spans
	if len(spans) != 1 {
		t.Fatalf("the spans are %+v", spans)
	}
	newest := spans[0].To.Revision
	var lost time.Duration
	for revision, at := range acknowledged {
		if revision > newest {
			lost = max(lost, killed.Sub(at))
		}
	}
	t.Logf("at %.0f writes/s, the last %s were lost", rate, lost.Round(time.Millisecond))
	if *measure && lost > 2*time.Second {
		t.Error("that is more than 2 s")
	}

	r.cluster.Start()
	r.wantRestored(portrait(t, r.cluster, newest))
	for range samples {
		revision := 1 + rand.N(newest)
		r.wantRestored(portrait(t, r.cluster, revision), atRevision(revision))
	}
}

func TestAfterAllIsKilledAnyRevisionHasTheSourcesKeysAndHash(t *testing.T) {
	onBoth(t, 1, killUnderLoad)
}
