// Package lock serves etcd's Lock and Election services. Its keys are laid out
// as the Go client's concurrency package has them, so both can share a lock.
package lock

import (
	"context"
	"log/slog"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/node"
)

// Services is the Lock and Election services of one member.
type Services struct {
	lockpb.UnsafeLockServer
	lockpb.UnsafeElectionServer
	*backend.Backend
	node *node.Node
	log  *slog.Logger

	mu sync.Mutex
	// lines has a line for each queue, by prefix, in which a caller waits.
	lines map[string]*line
}

// New returns the services of n.
func New(n *node.Node, b *backend.Backend, log *slog.Logger) *Services {
	return &Services{Backend: b, node: n, log: log, lines: map[string]*line{}}
}

// Lock waits until the caller holds the lock.
func (s *Services) Lock(ctx context.Context, r *lockpb.LockRequest) (*lockpb.LockResponse, error) {
	p, revision, err := s.queue(r.Name).acquire(ctx, r.Lease, nil, false)
	if err != nil {
		return nil, err
	}
	return &lockpb.LockResponse{Header: s.Header(revision), Key: p.key}, nil
}

// Unlock releases a lock by its key.
func (s *Services) Unlock(ctx context.Context, r *lockpb.UnlockRequest) (*lockpb.UnlockResponse, error) {
	if len(r.Key) == 0 {
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	response, err := s.Delete(ctx, &pb.DeleteRangeRequest{Key: r.Key})
	if err != nil {
		return nil, err
	}
	return &lockpb.UnlockResponse{Header: response.Header}, nil
}
