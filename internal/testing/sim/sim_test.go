package sim

import (
	"bytes"
	"flag"
	"io"
	"os"
	"testing"
	"testing/cryptotest"
)

var (
	first = flag.Uint64("seed", 1, "the first seed to simulate")
	seeds = flag.Uint64("seeds", 150, "how many seeds to simulate; with 1, the trace is printed")
)

// A simulation is one kind of run.
type simulation struct {
	run func(seed uint64, trace io.Writer) (Counts, error)
	// replayFlags select its test and a single seed.
	replayFlags string
}

func (s simulation) once(t *testing.T, seed uint64, trace io.Writer) Counts {
	cryptotest.SetGlobalRandom(t, seed)
	counts, err := s.run(seed, trace)
	if err != nil {
		t.Errorf("seed %d failed %v\nreplay: go test ./internal/testing/sim %s -seed %d", seed, err, s.replayFlags, seed)
	}
	return counts
}

// check runs so many seeds, which must between them reach all that is wanted. A
// simulator that has stopped reaching something passes for no reason.
func (s simulation) check(t *testing.T, count uint64, wanted []string) {
	if count == 1 {
		s.once(t, *first, os.Stdout)
		return
	}
	total := Counts{}
	for seed := *first; seed < *first+count; seed++ {
		for what, n := range s.once(t, seed, nil) {
			total[what] += n
		}
	}
	t.Log(total)
	for _, what := range wanted {
		if total[what] == 0 {
			t.Errorf("no seed reached: %s", what)
		}
	}
}

func (s simulation) wantSameTraces(t *testing.T, count uint64) {
	for seed := range count {
		var once, again bytes.Buffer
		s.once(t, seed, &once)
		s.once(t, seed, &again)
		if once.Len() == 0 || !bytes.Equal(once.Bytes(), again.Bytes()) {
			t.Errorf("seed %d gave traces of %d and %d bytes that differ", seed, once.Len(), again.Len())
		}
	}
}

var clusterSimulation = simulation{Run, "-run Promises -seeds 1"}

func TestPromisesHoldUnderFaults(t *testing.T) {
	clusterSimulation.check(t, *seeds, []string{
		"operation", "renewal", "expiry", "watch event", "watcher compacted", "fenced write", "compaction",
		"storm", "one-way partition", "isolation", "pause", "log stall", "state stall", "crash", "crash of all",
		"handover", "flap", "membership change", "snapshot installed", "crash during an install",
		"shortage of space", "full disk on one", "slow read of the log",
		"upgrade", "rollback", "hold lifted", "format raised", "old member stopped by the raise",
		"lease from a TTL", "failed Txn with a TTL", "auth change", "caller refused", "caller admitted by a role",
		"grant recorded", "renewal recorded", "expiry recorded", "revocation recorded", "lock handed on",
		"voter replaced", "promotion after a join", "join under a name in use", "answer to a join lost", "crash while joining",
		"slow spell", "slow syncs on all", "long steps on all", "long round trips", "slow disk on one", "hung disk on one",
		"thin link to one", "overloaded disks", "overloaded links",
	})
}

func TestOneSeedGivesOneTrace(t *testing.T) { clusterSimulation.wantSameTraces(t, 10) }
