package replica

import (
	"testing"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/wire"
)

// keepWriting makes a write through member b every 50 ms.
func (s *script) keepWriting(d time.Duration) (writes []*Request) {
	for end := s.now + d; s.now < end; s.wait(50 * ms) {
		writes = append(writes, s.b.submit(put(1)))
	}
	return writes
}

func TestLeaderMuchSlowerThanItsFollowersHandsOverAndNoWriteFails(t *testing.T) {
	for name, slow := range map[string]func(*actor){
		"slow log":   func(m *actor) { m.syncTime = 100 * ms },
		"hung log":   func(m *actor) { m.syncTime = hung },
		"slow state": func(m *actor) { m.applyTime = 800 * ms },
		"hung state": func(m *actor) { m.applyTime = hung },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, wire.NewestFormat)
			slow(s.a)
			writes := s.keepWriting(5 * time.Second)
			s.wantLeader(s.b, s.c)
			for _, write := range writes {
				s.b.want(write, "ok")
			}
		})
	}
}

func TestLeaderStaysWhenMovingWouldNotHelp(t *testing.T) {
	for name, slow := range map[string]func(*script){
		"a little slower": func(s *script) { s.a.syncTime = 20 * ms },
		"all logs slow":   func(s *script) { s.a.syncTime, s.b.syncTime, s.c.syncTime = 900*ms, 700*ms, 700*ms },
		"all in a long apply": func(s *script) {
			s.a.applyTime, s.b.applyTime, s.c.applyTime = 9*time.Second, 8*time.Second, 8*time.Second
		},
		"needed for a quorum": func(s *script) { s.a.syncTime, s.c.paused = 700*ms, true },
		"a follower hangs":    func(s *script) { s.c.syncTime = hung },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, wire.NewestFormat)
			slow(s)
			s.keepWriting(20 * time.Second)
			if s.wantLeader(s.a); s.a.Status().Term != 2 {
				t.Errorf("the term is %d", s.a.Status().Term)
			}
		})
	}
}

func TestLeaderStaysWhenAFollowerIsAheadOnlyByTheEntryBeforeALongOne(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.a.applyTime = 8 * time.Second
	s.b.submit(put(1))
	s.wait(0)
	s.b.applyTime, s.c.applyTime = 6*time.Second, 6*time.Second
	s.b.submit(put(1))
	s.wait(7900 * ms)
	s.wantLeader(s.a)
}

func TestHiccupsDoNotAddUpToAHandover(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	for range 10 {
		s.a.syncTime = 400 * ms
		s.keepWriting(400 * ms)
		s.a.syncTime = 0
		s.keepWriting(200 * ms)
	}
	s.wantLeader(s.a)
}

func TestSuccessorIsNotAMemberWhoseStateHangs(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.b.applyTime = hung
	s.keepWriting(time.Second)
	if got := s.a.Successor(); got != 3 {
		t.Errorf("the successor is %d", got)
	}
}

func TestNextInLineLeadsAtOnceWhenTheLeaderIsGone(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.a.paused = true
	s.b.Gone(1)
	s.c.Gone(1)
	s.wait(0)
	s.wantLeader(s.b)
}

func TestOneMembersFalseAlarmUnseatsNobody(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.b.Gone(1)
	s.wait(3 * time.Second)
	if s.wantLeader(s.a); s.b.Status().Term != 2 {
		t.Errorf("the term is %d", s.b.Status().Term)
	}
}

func TestDisksSlowerThanTheElectionTimeoutStillElectALeader(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(2500 * ms)
	s.a.paused = true
	s.until(func() bool { return s.b.leader != nil || s.c.leader != nil })
}

func TestMemberInALaterTermIsHeardEvenIfItsFirstAnswerIsLost(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.lose = func(from uint64, _ Envelope) bool { return from == 3 }
	s.must(s.c.Receive(1, wire.Message{Raft: &raftpb.Message{
		Type: raftpb.MsgTimeoutNow.Enum(), From: new(uint64(1)), To: new(uint64(3)), Term: new(uint64(2)),
	}}))
	s.wait(300 * ms)
	s.lose = nil
	s.wait(5 * time.Second)
	write := s.c.submit(put(1))
	s.wait(time.Second)
	s.c.want(write, "ok")
}
