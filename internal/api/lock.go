package api

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/lockpb"
)

type lockService struct {
	*API
	lockpb.UnsafeLockServer
}

func (s lockService) Lock(ctx context.Context, r *lockpb.LockRequest) (*lockpb.LockResponse, error) {
	p, revision, err := s.queue(r.Name).acquire(ctx, r.Lease, nil, false)
	if err != nil {
		return nil, err
	}
	return &lockpb.LockResponse{Header: s.header(revision), Key: p.key}, nil
}

func (s lockService) Unlock(ctx context.Context, r *lockpb.UnlockRequest) (*lockpb.UnlockResponse, error) {
	response, err := s.delete(ctx, &pb.DeleteRangeRequest{Key: r.Key})
	if err != nil {
		return nil, err
	}
	return &lockpb.UnlockResponse{Header: response.Header}, nil
}
