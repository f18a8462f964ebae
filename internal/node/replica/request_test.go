package replica

import (
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/wire"
)

func forwards(_ uint64, e Envelope) bool { return e.Forward != nil }

func TestWriteIsAnsweredOnlyOnceAQuorumHasSyncedIt(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.b.syncTime, s.c.syncTime = 30*ms, 50*ms
	write := s.a.submit(put(1))
	s.wait(29 * ms)
	s.a.want(write, "waiting")
	s.wait(ms)
	s.a.want(write, "ok")
}

func TestWriteLostWithALinkIsSentAgain(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.lose = forwards
	write := s.b.submit(put(1))
	s.wait(50 * ms)
	s.lose = nil
	s.b.Connected(1)
	s.wait(0)
	s.b.want(write, "ok")
}

func TestWriteSentTwiceAppliesOnce(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(100 * ms)
	write := s.b.submit(put(1))
	s.wait(50 * ms)
	s.b.Connected(1)
	s.wait(time.Second)
	s.b.want(write, "ok")
	s.b.wantPuts(1)
}

func TestWriteThatMissedItsTermGoesToTheNextLeader(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.lose = forwards
	write := s.b.submit(put(1))
	s.wait(50 * ms)
	s.lose = nil
	s.a.TransferLeadership(3)
	s.wait(0)
	s.wantLeader(s.c)
	s.b.want(write, "ok")
	s.b.wantPuts(1)
}

func TestWriteWhoseFateIsUnknownTimesOut(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.lose = forwards
	write := s.b.submit(put(1))
	s.wait(6900 * ms)
	s.b.want(write, "waiting")
	s.wait(200 * ms)
	s.b.want(write, rpctypes.ErrGRPCTimeout)
}

func TestReadWaitsUntilItsMemberHasAppliedAnAcknowledgedWrite(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.b.applyTime = 80 * ms
	write := s.a.submit(put(1))
	s.wait(0)
	s.a.want(write, "ok")
	read := s.b.read()
	s.wait(79 * ms)
	s.b.want(read, "waiting")
	s.wait(ms)
	s.b.want(read, "ok")
	s.b.wantPuts(1)
}

func TestLeaderThatIsCutOffAnswersNoRead(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.isolate(s.a)
	read := s.a.read()
	s.wait(8 * time.Second)
	s.a.want(read, rpctypes.ErrGRPCTimeout)
}

func TestReadDoesNotWaitForTheAnswerToAnEarlierOne(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.lose = func(_ uint64, e Envelope) bool { return e.Raft.GetType() == raftpb.MsgReadIndexResp }
	first := s.b.read()
	s.wait(ms)
	s.lose = nil
	second := s.b.read()
	s.wait(maxLinger)
	s.b.want(first, "ok")
	s.b.want(second, "ok")
}

func TestAnswerToAnEarlierQuestionDoesNotServeALaterRead(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	var held Envelope
	s.lose = func(_ uint64, e Envelope) bool {
		if e.Raft.GetType() == raftpb.MsgReadIndexResp && held.Raft == nil {
			held = e
		}
		return e.Raft.GetType() == raftpb.MsgReadIndexResp
	}
	first := s.b.read()
	s.wait(ms)
	second := s.b.read()
	s.must(s.b.Receive(1, held.Message))
	s.wait(50 * ms)
	s.b.want(first, "ok")
	s.b.want(second, "waiting")
}
