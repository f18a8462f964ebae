package sim

import (
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	floodValueBytes = 1 << 10
	// The flooder first measures the cluster's capacity, and then offers
	// floodFactor times as much. Neither count starts before its warm-up is over.
	floodFactor     = 5
	capacityTime    = 9 * time.Second
	capacityWarmUp  = 2 * time.Second
	floodWarmUp     = 9 * time.Second
	leastFloodShare = 0.8
)

// flooder is a few greedy clients that never slow down, whatever they are told.
type flooder struct {
	*world
	put      wire.Command
	targets  []*process
	clients  int
	patience time.Duration
	// tellsPatience is set if the calls carry their deadline.
	tellsPatience bool
	began         time.Duration
	// successes holds when each write succeeded while its client still waited.
	successes []time.Duration
}

func (w *world) startFlood() *flooder {
	f := &flooder{
		world:         w,
		put:           w.command(wire.Put, &pb.PutRequest{Key: []byte("flood"), Value: make([]byte, floodValueBytes)}),
		targets:       pick(w, w.running(), []*process{w.leader()}, []*process{w.follower()}),
		clients:       pick(w, 1, 4),
		patience:      pick(w, 5*time.Second, time.Minute),
		tellsPatience: w.chance(0.5),
		began:         w.now,
	}
	for range w.pipelineBytes / floodValueBytes {
		f.keepWriting()
	}
	w.after(capacityTime, func() {
		capacity := f.rate(f.began+capacityWarmUp, f.now)
		if capacity == 0 {
			w.check(fmt.Errorf("progress: no write succeeded in %v", capacityTime))
			return
		}
		f.offer(time.Duration(float64(time.Second) / capacity / floodFactor))
	})
	return f
}

// keepWriting is one of as many writers as it takes to fill the pipeline.
func (f *flooder) keepWriting() {
	if f.now < f.began+capacityTime {
		f.write(func() { f.after(ms, f.keepWriting) })
	}
}

func (f *flooder) offer(interval time.Duration) {
	if !f.stopping {
		f.write(func() {})
		f.after(f.upTo(2*interval), func() { f.offer(interval) })
	}
}

func (f *flooder) write(then func()) {
	sent := f.now
	req := &replica.Request{Command: f.put, Client: fmt.Sprint("greedy ", f.rand.IntN(f.clients))}
	if f.tellsPatience {
		req.Patience = f.patience
	}
	abandoned := make(chan struct{})
	req.Abandoned = abandoned
	f.after(f.patience, func() { close(abandoned) })
	pick(f.world, f.targets...).submit(req, func(r state.Result) {
		if r.Err == nil && f.now <= sent+f.patience {
			f.successes = append(f.successes, f.now)
		}
		then()
	})
}

// rate returns the successes a second between two times.
func (f *flooder) rate(from, to time.Duration) float64 {
	count := 0
	for _, at := range f.successes {
		if from < at && at <= to {
			count++
		}
	}
	return float64(count) / (to - from).Seconds()
}

func (f *flooder) verdict() error {
	capacity := f.rate(f.began+capacityWarmUp, f.began+capacityTime)
	flooded := f.rate(f.began+capacityTime+floodWarmUp, f.now)
	f.log("capacity %.1f writes a second, and %.1f in a flood", capacity, flooded)
	if flooded < leastFloodShare*capacity {
		return fmt.Errorf("progress: %.1f writes a second succeed in a flood, and the capacity is %.1f", flooded, capacity)
	}
	return nil
}
