package sim

import (
	"bytes"
	"flag"
	"io"
	"os"
	"testing"
	"testing/cryptotest"
)

var moves = flag.Uint64("moves", 50, "how many seeds of moves to simulate; with 1, the trace is printed")

func runMove(t *testing.T, seed uint64, trace io.Writer) Counts {
	cryptotest.SetGlobalRandom(t, seed)
	counts, err := RunMove(seed, trace)
	if err != nil {
		t.Errorf("seed %d failed %v\nreplay: go test ./internal/testing/sim -run MovesKeep -seed %d -moves 1", seed, err, seed)
	}
	return counts
}

func TestMovesKeepOneHistoryUnderFaults(t *testing.T) {
	if *moves == 1 {
		runMove(t, *first, os.Stdout)
		return
	}
	total := Counts{}
	for seed := *first; seed < *first+*moves; seed++ {
		for what, n := range runMove(t, seed, nil) {
			total[what] += n
		}
	}
	t.Log(total)
	for _, what := range []string{
		"from loading to following", "from following to loading", "from fencing to following", "from fencing to guarding",
		"from guarding to own", "from leaving to frozen", "from paused to frozen", "from leaving to own", "from own to frozen",
		"from frozen to own", "from frozen to following", "from following to own", "handed over to etcd",
		"new leader while fencing", "new leader while frozen", "fence lifted", "write met the fence", "write held through a switch",
		"write passed on", "read passed on", "renewal on the fenced etcd", "lease held by the guard", "fenced write", "watch event",
		"link cut", "link slow", "election on etcd", "follower passed by a compaction",
	} {
		if total[what] == 0 {
			t.Errorf("no seed reached: %s", what)
		}
	}
}

func TestOneSeedGivesOneMove(t *testing.T) {
	for seed := range uint64(3) {
		var once, again bytes.Buffer
		runMove(t, seed, &once)
		runMove(t, seed, &again)
		if once.Len() == 0 || !bytes.Equal(once.Bytes(), again.Bytes()) {
			t.Errorf("seed %d gave traces of %d and %d bytes that differ", seed, once.Len(), again.Len())
		}
	}
}
