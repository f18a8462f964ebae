package sim

import (
	"flag"
	"testing"
)

var moves = flag.Uint64("moves", 50, "how many seeds of moves to simulate; with 1, the trace is printed")

var moveSimulation = simulation{RunMove, "-run MovesKeep -moves 1"}

func TestMovesKeepOneHistoryUnderFaults(t *testing.T) {
	moveSimulation.check(t, *moves, []string{
		"from loading to following", "from following to loading", "from fencing to following", "from fencing to guarding",
		"from guarding to own", "from leaving to frozen", "from paused to frozen", "from leaving to own", "from own to frozen",
		"from frozen to own", "from frozen to following", "from following to own", "handed over to etcd",
		"new leader while fencing", "new leader while frozen", "fence lifted", "write met the fence", "write held through a switch",
		"write passed on", "read passed on", "renewal on the fenced etcd", "lease held by the guard", "fenced write", "watch event",
		"link cut", "link slow", "election on etcd", "follower passed by a compaction",
	})
}

func TestOneSeedGivesOneMove(t *testing.T) { moveSimulation.wantSameTraces(t, 3) }
