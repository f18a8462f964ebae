package member

import (
	"cmp"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// MaxAlarms bounds the alarms that requests can raise, since a request may
// name any member ID. One more is refused with "too many requests".
const MaxAlarms = 1024

// Alarm is a condition raised for one member that restricts the whole cluster.
type Alarm struct {
	Member uint64       `json:"member"`
	Type   pb.AlarmType `json:"type"`
}

// Proto returns the alarm as clients see it.
func (a Alarm) Proto() *pb.AlarmMember { return &pb.AlarmMember{MemberID: a.Member, Alarm: a.Type} }

// Alarmed reports whether any member has an alarm of the given type.
func (c *Cluster) Alarmed(t pb.AlarmType) bool {
	return slices.ContainsFunc(c.Alarms, func(a Alarm) bool { return a.Type == t })
}

// ListAlarms returns the alarms of one type, or all of them for AlarmType_NONE.
func (c *Cluster) ListAlarms(t pb.AlarmType) []*pb.AlarmMember {
	var list []*pb.AlarmMember
	for _, a := range c.Alarms {
		if t == pb.AlarmType_NONE || t == a.Type {
			list = append(list, a.Proto())
		}
	}
	return list
}

// Raise returns the cluster with the alarm raised, and saves it if that is a change.
func (c *Cluster) Raise(b store.Batch, memberID uint64, t pb.AlarmType) *Cluster {
	alarm := Alarm{Member: memberID, Type: t}
	i, raised := c.findAlarm(alarm)
	if raised {
		return c
	}
	next := c.clone()
	next.Alarms = slices.Insert(next.Alarms, i, alarm)
	next.Save(b)
	return next
}

func (c *Cluster) findAlarm(alarm Alarm) (int, bool) {
	return slices.BinarySearchFunc(c.Alarms, alarm, func(a, b Alarm) int {
		return cmp.Or(cmp.Compare(a.Type, b.Type), cmp.Compare(a.Member, b.Member))
	})
}

func (c *Cluster) applyAlarm(b store.Batch, body []byte) (*Cluster, proto.Message, error) {
	var req pb.AlarmRequest
	if err := proto.Unmarshal(body, &req); err != nil {
		return c, nil, fmt.Errorf("decode alarm command: %w", err)
	}
	alarm := Alarm{Member: req.MemberID, Type: req.Alarm}
	i, raised := c.findAlarm(alarm)
	changed := &pb.AlarmResponse{Alarms: []*pb.AlarmMember{alarm.Proto()}}
	switch {
	case req.Action == pb.AlarmRequest_GET:
		return c, &pb.AlarmResponse{Alarms: c.ListAlarms(req.Alarm)}, nil
	case req.Action == pb.AlarmRequest_ACTIVATE && req.Alarm != pb.AlarmType_NONE:
		if !raised && len(c.Alarms) >= MaxAlarms {
			return c, nil, rpctypes.ErrGRPCRequestTooManyRequests
		}
		return c.Raise(b, alarm.Member, alarm.Type), changed, nil
	case req.Action == pb.AlarmRequest_DEACTIVATE && raised:
		next := c.clone()
		next.Alarms = slices.Delete(next.Alarms, i, i+1)
		next.Save(b)
		return next, changed, nil
	default:
		return c, &pb.AlarmResponse{}, nil
	}
}
