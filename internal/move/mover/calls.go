package mover

import (
	"cmp"
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

func methodOf(request proto.Message) (method string, response proto.Message) {
	switch request.(type) {
	case *pb.RangeRequest:
		return pb.KV_Range_FullMethodName, new(pb.RangeResponse)
	case *pb.PutRequest:
		return pb.KV_Put_FullMethodName, new(pb.PutResponse)
	case *pb.DeleteRangeRequest:
		return pb.KV_DeleteRange_FullMethodName, new(pb.DeleteRangeResponse)
	case *pb.TxnRequest:
		return pb.KV_Txn_FullMethodName, new(pb.TxnResponse)
	case *pb.CompactionRequest:
		return pb.KV_Compact_FullMethodName, new(pb.CompactionResponse)
	case *pb.LeaseGrantRequest:
		return pb.Lease_LeaseGrant_FullMethodName, new(pb.LeaseGrantResponse)
	case *pb.LeaseRevokeRequest:
		return pb.Lease_LeaseRevoke_FullMethodName, new(pb.LeaseRevokeResponse)
	case *pb.LeaseTimeToLiveRequest:
		return pb.Lease_LeaseTimeToLive_FullMethodName, new(pb.LeaseTimeToLiveResponse)
	case *pb.LeaseLeasesRequest:
		return pb.Lease_LeaseLeases_FullMethodName, new(pb.LeaseLeasesResponse)
	case *pb.AlarmRequest:
		return pb.Maintenance_Alarm_FullMethodName, new(pb.AlarmResponse)
	}
	return "", nil
}

func (l *link) Call(ctx context.Context, request proto.Message) (proto.Message, error) {
	method, response := methodOf(request)
	if response == nil {
		return nil, fmt.Errorf("a %s cannot be passed to the source", proto.MessageName(request))
	}
	l.metrics.passed.Inc()
	return response, l.use(ctx, func(c *conn) error {
		if method == pb.Lease_LeaseLeases_FullMethodName {
			// A member of etcd lists what it has applied.
			if _, err := c.read(ctx); err != nil {
				return err
			}
		}
		return c.Invoke(ctx, method, request, response)
	})
}

// Hash names no revision, since etcd 3.4 and 3.5 refuse the one at which they are
// compacted. They then give the revision only in the header.
func (l *link) Hash(ctx context.Context) (hash mvcc.Hash, err error) {
	err = l.use(ctx, func(c *conn) error {
		if _, err := c.read(ctx); err != nil {
			return err
		}
		response, err := pb.NewMaintenanceClient(c).HashKV(ctx, &pb.HashKVRequest{})
		if err != nil {
			return err
		}
		hash = mvcc.Hash{Sum: response.Hash, Revision: cmp.Or(response.HashRevision, response.Header.GetRevision()), Compacted: response.CompactRevision}
		return nil
	})
	return hash, err
}

func (l *link) Ask(ctx context.Context, ask state.Ask) error {
	return l.use(ctx, func(c *conn) error {
		_, err := adminpb.NewMoveClient(c).HandOver(ctx, &adminpb.HandOverRequest{
			Action: ask.Action, Fence: ask.Fence, Urls: ask.Source.URLs, ClusterId: ask.Source.ClusterID, Standby: ask.Standby,
		})
		return err
	})
}

func (l *link) Snapshot(ctx context.Context) (*move.Snapshot, error) {
	snapshot, err := l.feed.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	return snapshotOf(snapshot), nil
}

func (l *link) Start(ctx context.Context) (*move.Snapshot, move.Feed, error) {
	snapshot, updates, err := l.feed.Start(ctx)
	if err != nil {
		return nil, nil, err
	}
	return snapshotOf(snapshot), updates, nil
}

func (l *link) Resume(from feed.Position) (move.Feed, error) {
	updates, err := l.feed.Resume(from)
	if err != nil {
		return nil, err
	}
	return updates, nil
}

func snapshotOf(s *feed.Snapshot) *move.Snapshot {
	return &move.Snapshot{Contents: s.Contents, Position: s.Position, Auth: s.Auth, History: s.History, Close: s.Close}
}
