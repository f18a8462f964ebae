package lock

import (
	"bytes"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/state/watch"
)

// The errors of an election have etcd's texts.
var (
	ErrNotElected  = status.Error(codes.Unknown, "election: not leader")
	ErrNoneElected = status.Error(codes.Unknown, "election: no leader")
	ErrNoLeaderKey = status.Error(codes.Unknown, `"leader" field must be provided`)
)

// Campaign waits until the caller leads.
func (s *Services) Campaign(ctx context.Context, r *lockpb.CampaignRequest) (*lockpb.CampaignResponse, error) {
	p, revision, err := s.queue(r.Name).acquire(ctx, r.Lease, r.Value, true)
	if errors.Is(err, ErrSessionExpired) {
		err = ErrNotElected
	}
	if err != nil {
		return nil, err
	}
	return &lockpb.CampaignResponse{
		Header: s.Header(revision),
		Leader: &lockpb.LeaderKey{Name: r.Name, Key: p.key, Rev: p.created, Lease: p.lease},
	}, nil
}

// Proclaim changes the leader's value.
func (s *Services) Proclaim(ctx context.Context, r *lockpb.ProclaimRequest) (*lockpb.ProclaimResponse, error) {
	op := putOp(r.Leader.GetKey(), r.Value, r.Leader.GetLease())
	// Without this, a leader that names no lease would never expire.
	op.GetRequestPut().IgnoreLease = r.Leader.GetLease() == 0
	response, err := s.asLeader(ctx, r.Leader, op)
	if err != nil {
		return nil, err
	}
	if !response.Succeeded {
		return nil, ErrNotElected
	}
	return &lockpb.ProclaimResponse{Header: response.Header}, nil
}

// Resign gives up the lead.
func (s *Services) Resign(ctx context.Context, r *lockpb.ResignRequest) (*lockpb.ResignResponse, error) {
	response, err := s.asLeader(ctx, r.Leader, deleteOp(r.Leader.GetKey()))
	if err != nil {
		return nil, err
	}
	return &lockpb.ResignResponse{Header: response.Header}, nil
}

// asLeader runs op if the leader's key still stands.
func (s *Services) asLeader(ctx context.Context, leader *lockpb.LeaderKey, op *pb.RequestOp) (*pb.TxnResponse, error) {
	switch {
	case leader == nil:
		return nil, ErrNoLeaderKey
	case len(leader.Key) == 0:
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	return s.Commit(ctx, place{key: leader.Key, created: leader.Rev}.ifHeld(op), nil)
}

// Leader returns the leader's key and value.
func (s *Services) Leader(ctx context.Context, r *lockpb.LeaderRequest) (*lockpb.LeaderResponse, error) {
	response, err := s.queue(r.Name).leader(ctx)
	if err == nil && response.Kv == nil {
		return nil, ErrNoneElected
	}
	return response, err
}

// leader reads the queue's holder, if it has one, linearizably.
func (q queue) leader(ctx context.Context) (*lockpb.LeaderResponse, error) {
	view, err := q.View(ctx, false)
	for err == nil {
		var kv *mvccpb.KeyValue
		kv, err = q.holder(ctx, view)
		if err == nil {
			return &lockpb.LeaderResponse{Header: q.Header(view.KV.Revision()), Kv: kv}, nil
		}
		if errors.Is(err, mvcc.ErrStale) {
			view, err = q.ViewAfter(ctx, view)
		}
	}
	return nil, err
}

// Observe sends the current leader, each value that it proclaims, and then
// whoever leads when its end is noticed.
func (s *Services) Observe(r *lockpb.LeaderRequest, client lockpb.Election_ObserveServer) error {
	q := s.queue(r.Name)
	for {
		current, err := q.leader(client.Context())
		if err == nil && current.Kv != nil {
			err = client.Send(current)
		}
		if err == nil {
			err = q.follow(client, current.Kv.GetKey(), current.Header.Revision+1)
		}
		if err != nil {
			return err
		}
	}
}

// follow sends a leader's values from a revision on, until its key is deleted.
// With no leader, it follows the first to campaign.
func (q queue) follow(client lockpb.Election_ObserveServer, leader []byte, from int64) error {
	ctx := client.Context()
	stream := q.node.Watches().NewStream()
	defer stream.Close()
	if _, _, err := stream.Add(watch.Request{Key: q.prefix, End: q.end, Start: from}); err != nil {
		return err
	}
	for ctx.Err() == nil {
		r, due, err := stream.NextWithin(batchBytes, batchBytes)
		if err == nil {
			err = q.node.View().Auth.CheckRange(backend.Caller(ctx), q.prefix, q.end)
		}
		if err != nil || r.Compacted != 0 {
			return err
		}
		for _, e := range r.Events {
			if leader == nil {
				leader = e.Key
			}
			if !bytes.Equal(e.Key, leader) {
				continue
			}
			if e.Deleted {
				return nil
			}
			response := &lockpb.LeaderResponse{Header: q.Header(e.Revision), Kv: new(mvccpb.KeyValue)}
			if err := proto.Unmarshal(e.KV, response.Kv); err != nil {
				return err
			}
			if err := client.Send(response); err != nil {
				return err
			}
		}
		if !due {
			select {
			case <-stream.Ready():
			case <-ctx.Done():
			}
		}
	}
	return ctx.Err()
}
