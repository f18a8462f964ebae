package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/prometheus/procfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	largeKeys  = 400_000
	largeValue = 4096
	// hotShare makes the hot set one part in this many of the keys.
	hotShare    = 50
	pageClients = 4
)

// A stretch is the keys with the numbers [from, to).
type stretch struct{ from, to int }

// large reads a store that is several times the size of the default cache.
func (r *run) large(ctx context.Context) ([]figure, error) {
	n := max(r.scaled(largeKeys), 2*pageKeys)
	if err := r.preloadShuffled(ctx, n); err != nil {
		return nil, err
	}
	all := stretch{0, n}
	hot := stretch{n / 2, n/2 + max(n/hotShare, pageKeys)}
	label := r.label
	var figures []figure
	for _, read := range []struct {
		name    string
		clients int
		op      operation
	}{
		{"get-any", manyClients, r.getWithin(all)},
		{"get-hot", manyClients, r.getWithin(hot)},
		{"page-any", pageClients, r.pageWithin(all)},
		{"page-hot", pageClients, r.pageWithin(hot)},
	} {
		r.label = label + "-" + read.name // Each has a profile of its own.
		g := newGenerator(ctx)
		g.repeat(read.clients, read.op)
		measured, err := r.throughput(ctx, g)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", read.name, err)
		}
		for _, f := range measured {
			figures = append(figures, figure{read.name + ": " + f.name, f.value})
		}
	}
	anonymous, err := r.anonymousMemory()
	return append(figures, figure{"anonymous memory, MiB", mebibytes(anonymous)}), err
}

// preloadShuffled writes large values to the keys 0 to n-1 in random order, so
// that neighbouring keys lie far apart in the history, as they do in a store that
// has been in use.
func (r *run) preloadShuffled(ctx context.Context, n int) error {
	order := rand.Perm(n)
	_, err := r.putAll(ctx, n, func(i int) *pb.PutRequest {
		return &pb.PutRequest{Key: key(order[i]), Value: load.Noise(largeValue)}
	})
	if err != nil {
		return err
	}
	return r.cluster.WaitHealthy(ctx)
}

func (r *run) getWithin(s stretch) operation {
	return func(ctx context.Context, client int) error {
		return getKey(ctx, r.conn(client), s.from+rand.IntN(s.to-s.from))
	}
}

// pageWithin reads a range of exactly one page, so that no server has to count
// the keys after it.
func (r *run) pageWithin(s stretch) operation {
	return func(ctx context.Context, client int) error {
		from := s.from + rand.IntN(s.to-s.from-pageKeys+1)
		var got int
		request := &pb.RangeRequest{Key: key(from), RangeEnd: key(from + pageKeys)}
		err := r.conn(client).Invoke(ctx, pb.KV_Range_FullMethodName, request, scanner(func(message []byte) {
			eachField(message, fieldKVs, func([]byte) { got++ })
		}))
		if err == nil && got != pageKeys {
			return fmt.Errorf("a page has %d keys, want %d", got, pageKeys)
		}
		return err
	}
}

// anonymousMemory returns the largest member's resident size without the files
// that it has mapped, which in etcd are the whole store.
func (r *run) anonymousMemory() (most uint64, err error) {
	for _, m := range r.cluster.Members {
		proc, errProc := procfs.NewProc(m.PID())
		status, errStatus := proc.NewStatus()
		if err := errors.Join(errProc, errStatus); err != nil {
			return 0, err
		}
		most = max(most, status.RssAnon)
	}
	return most, nil
}
