package node

import (
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// In periodic mode the revision is noted this many times a period.
	samplesPerPeriod = 10
	// In revision mode, it is noted this often.
	revisionCheckInterval = 5 * time.Second
)

// autoCompact compacts up to a revision that was noted a while ago. Every member
// takes notes, so that a change of leader does not put compaction off.
func (n *Node) autoCompact() error {
	// Even by revision, the cut lags by one check: a list in progress must not
	// lose its revision to a burst of writes.
	interval := revisionCheckInterval
	lag := 1
	if n.cfg.CompactPeriod > 0 {
		interval = max(n.cfg.CompactPeriod/samplesPerPeriod+1, 10*time.Millisecond)
		lag = samplesPerPeriod
	} else if n.cfg.CompactRevisions <= 0 {
		return nil
	}
	noted := []int64{n.View().KV.Revision()}
	return n.every(interval, func() error {
		kv := n.View().KV
		noted = append(noted, kv.Revision())
		if len(noted) <= lag {
			return nil
		}
		cut := noted[0] - n.cfg.CompactRevisions
		noted = noted[1:]
		if !n.leads() || !n.View().Move.Mode.Compacts() || cut <= max(kv.Compacted(), 1) {
			return nil
		}
		err := n.doOwn(wire.Compact, &pb.CompactionRequest{Revision: cut})
		if err != nil && !errors.Is(err, rpctypes.ErrGRPCCompacted) {
			n.logger.Warn("auto-compaction failed and will be tried again", "revision", cut, "error", err)
		}
		return nil
	})
}

// doOwn replicates a request of the member's own.
func (n *Node) doOwn(kind wire.Kind, request proto.Message) error {
	body, err := proto.Marshal(request)
	if err == nil {
		_, err = n.Do(n.ctx, wire.Command{Kind: kind, Caller: wire.Caller{System: true}, Body: body})
	}
	return err
}

// setAlarm raises or clears an alarm, and reports whether it did.
func (n *Node) setAlarm(action pb.AlarmRequest_AlarmAction, alarm pb.AlarmType, id uint64) bool {
	err := n.doOwn(wire.Alarm, &pb.AlarmRequest{Action: action, Alarm: alarm, MemberID: id})
	if err != nil {
		n.logger.Warn("could not change an alarm", "alarm", alarm.String(), "member", hex(id), "error", err)
	}
	return err == nil
}
