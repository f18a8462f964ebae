package differential

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var (
	firstSeed = flag.Uint64("seed", 0, "the first seed to run")
	seedCount = flag.Uint64("seeds", 4, "how many seeds to run")
)

const (
	rounds        = 2
	stepsPerRound = 800
	maxWatchers   = 8
)

// A seed picks its setup as well as its requests.
var setups = []struct {
	keys    [][]byte
	options testbed.Options
}{
	{keys: awkwardKeys()},
	{keys: awkwardKeys(), options: testbed.Options{Size: 3, Flags: []string{"--election-timeout=3000"}}},
	{keys: numberedKeys(150)},
	{keys: numberedKeys(40), options: testbed.Options{Flags: []string{"--snapshot-count=50", "--cache-bytes=1MiB"}}},
}

func TestRandomRequestsGetTheSameAnswers(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			t.Logf("replay with: go test ./test/differential -run Random -seed %d -seeds 1", seed)
			setup := setups[seed%uint64(len(setups))]
			p := startPair(t, setup.options)
			g := &generator{Rand: rand.New(rand.NewPCG(seed, 0)), p: p, keys: setup.keys}
			for round := range rounds {
				if round > 0 {
					p.crashTenure()
				}
				g.round()
			}
		})
	}
}

func (g *generator) round() {
	p, watches := g.p, g.p.watch()
	defer watches.close()
	// The first watcher is never cancelled, and replays all the history there is.
	watches.create(&pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, PrevKv: true, StartRevision: p.compacted + 1})
	for range stepsPerRound {
		switch n := g.IntN(100); {
		case n < 82:
			g.keyStep()
		case n < 94:
			g.leaseStep()
		case n < 96:
			// For a revision that it was compacted at, etcd returns the hash it took back then.
			if revision := max(0, g.revision()); !slices.Contains(p.compactions, revision) {
				p.same(&pb.HashKVRequest{Revision: revision})
			}
		case n < 97:
			watches.settle() // or the compaction would race with delivery
			p.same(&pb.CompactionRequest{Revision: g.revision(), Physical: true})
		case len(watches.open) < maxWatchers:
			watches.create(g.watchRequest())
		default:
			watches.cancel(pick(g, watches.open[1:]...))
		}
	}
	watches.settle()
	p.same(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	p.same(&pb.HashKVRequest{Revision: p.revision})
	if watches.compared < stepsPerRound/8 {
		p.fail("only %d events were compared: most writes must have been refused", watches.compared)
	}
}

func (g *generator) keyStep() {
	switch n := g.IntN(100); {
	case n < 30:
		g.p.same(g.putRequest())
	case n < 36:
		g.p.same(g.deleteRequest())
	case n < 66:
		g.p.same(g.txnRequest())
	case n < 92:
		g.p.same(g.rangeRequest())
	default:
		g.p.sameStream(g.streamRequest())
	}
}

func (g *generator) leaseStep() {
	switch n := g.IntN(10); {
	case n < 4:
		g.p.same(&pb.LeaseGrantRequest{ID: g.lease(), TTL: longTTL + g.Int64N(100)})
	case n < 5:
		g.p.same(&pb.LeaseRevokeRequest{ID: g.lease()})
	case n < 6:
		g.p.same(&pb.LeaseKeepAliveRequest{ID: g.lease()})
	case n < 7:
		g.p.same(&pb.LeaseLeasesRequest{})
	default:
		g.p.same(&pb.LeaseTimeToLiveRequest{ID: g.lease(), Keys: !g.oneIn(4)})
	}
}
