package replica

import (
	"slices"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/wire"
)

// lifetime grants a lease, and returns how long after that it is gone. It calls
// eachSecond meanwhile.
func (s *script) lifetime(ttl int64, eachSecond func()) time.Duration {
	began := s.now
	s.a.submit(grant(1, ttl))
	s.until(func() bool { return s.b.hasLease(1) })
	s.until(func() bool {
		if (s.now-began)%time.Second == 0 {
			eachSecond()
		}
		return !s.b.hasLease(1)
	})
	return s.now - began
}

func TestLeaseEndsExactlyWhenDue(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.wantBetween("the lease's life", s.lifetime(3, func() {}), 3*time.Second, 3*time.Second)
}

func TestLatenessFollowsTheCommitDelayAndNotTheTTL(t *testing.T) {
	for _, ttl := range []int64{5, 60} {
		s := newScript(t, wire.NewestFormat)
		s.slowAllSyncs(700 * ms)
		late := s.lifetime(ttl, func() {}) - time.Duration(ttl)*time.Second
		s.wantBetween("lateness", late, 700*ms, 3*700*ms)
		s.wantBetween("measured lateness", s.b.lateness[0], late-10*ms, late+10*ms)
	}
}

func TestStallsThatComeAndGoDoNotAddUp(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	seconds := 0
	life := s.lifetime(60, func() {
		seconds++
		s.slowAllSyncs([]time.Duration{0, 0, 1500 * ms, 1500 * ms}[seconds%4])
	})
	s.wantBetween("lateness", life-time.Minute, 0, 3*1500*ms)
}

func TestCrowdOfLeasesDoesNotWaitForManySlowCommits(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	const crowd = 8 * expiryBatch
	for id := int64(1); id <= crowd; id++ {
		s.a.submit(grant(id, 5))
		if id%1000 == 0 {
			s.wait(0)
		}
	}
	s.wait(0)
	s.slowAllSyncs(300 * ms)
	s.wantBetween("the last lease's life", s.until(func() bool { return s.a.view.Leases.Len() == 0 }), 5*time.Second, 5*time.Second+3*300*ms)
}

func TestHolderThatCouldNotRenewDuringAStallStillCan(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.b.submit(grant(1, 3))
	s.wait(time.Second)
	s.slowAllSyncs(hung)
	s.wait(6 * time.Second)
	s.slowAllSyncs(0)
	s.wait(time.Second)
	renewal := s.b.submit(renewal(1))
	s.wait(0)
	if !slices.Equal(renewal.Result.TTLs, []int64{3}) {
		t.Errorf("the renewal gave %+v", renewal.Result)
	}
}

func TestLeaderOutOfTouchUsesUpAtMostTheWindowAndTheLossIsMeasured(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.a.submit(grant(1, 2))
	s.wait(0)
	s.isolate(s.a)
	s.b.paused, s.c.paused = true, true
	s.wait(900 * ms)
	s.lose = nil
	s.b.paused, s.c.paused = false, false
	late := 900*ms + s.until(func() bool { return !s.a.hasLease(1) }) - 2*time.Second
	s.wantBetween("lateness", late, 900*ms-ClockWindow, 900*ms)
	s.wantBetween("measured lateness", s.b.lateness[0], late-10*ms, late+10*ms)
}

func TestRenewalDoesNotWaitForItsMembersDisk(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.a.submit(grant(1, 5))
	s.wait(0)
	s.b.syncTime = hung
	renewal := s.b.submit(renewal(1, 2))
	s.wait(0)
	s.b.want(renewal, "ok")
	if !slices.Equal(renewal.Result.TTLs, []int64{5, 0}) {
		t.Errorf("the renewal gave %v", renewal.Result.TTLs)
	}
}

func TestLeaderAtFormat1SendsNothingThatTheOldReleaseLacks(t *testing.T) {
	s := newScript(t, wire.Format1)
	renewal := s.b.submit(renewal(1))
	s.wait(0)
	s.b.want(renewal, "ok")
	if slices.ContainsFunc(s.sent, func(e Envelope) bool { return e.Renewed != nil }) {
		t.Error("the leader answered the renewal itself")
	}
}

func TestTimelineStaysBoundedAndKeepsTheLargeLosses(t *testing.T) {
	var line timeline
	var by time.Duration
	for i := range int64(10 * maxOffsets) {
		by += offsetStep
		if i == 7 {
			by += time.Minute
		}
		line.record(offset{i, by})
	}
	if len(line.offsets) != maxOffsets || !slices.ContainsFunc(line.offsets, func(o offset) bool { return o.afterMicros == 7 }) {
		t.Errorf("it has %d records, starting with %v", len(line.offsets), line.offsets[:3])
	}
}
