package load

import (
	"testing"
	"testing/synctest"
	"time"
)

// dueAtOnce takes turns until one has to wait, and returns those before it.
func dueAtOnce(t *testing.T, p *Pacer) []Turn {
	var turns []Turn
	for now := time.Now(); ; {
		turn, err := p.Wait(t.Context())
		if err != nil || time.Now().After(now) {
			return turns
		}
		turns = append(turns, turn)
	}
}

func TestPacerDoesNotMakeUpForAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		p := NewPacer(100)
		if turns := dueAtOnce(t, p); len(turns) != 1 || time.Since(start) != 10*time.Millisecond {
			t.Errorf("%d turns came at the start, and the next after %v", len(turns), time.Since(start))
		}
		time.Sleep(time.Minute)
		if turns := dueAtOnce(t, p); len(turns) != 10 {
			t.Errorf("%d turns came at once after a stall, want 10", len(turns))
		}
	})
}

func TestScheduleKeepsEveryTurnAndItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		p := NewSchedule(100)
		time.Sleep(time.Second)
		turns := dueAtOnce(t, p)
		if len(turns) != 101 || turns[50].Number != 50 || turns[50].Due.Sub(start) != 500*time.Millisecond {
			t.Errorf("after a stall of 1 s came %v", turns)
		}
	})
}
