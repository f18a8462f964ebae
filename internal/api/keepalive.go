package api

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
)

const (
	// renewalsAhead bounds the keep-alives that one stream has waiting behind the
	// batch being committed.
	renewalsAhead = 4096
	// renewalBytes is what the answer to one keep-alive takes until it is written.
	renewalBytes = queuedBytes + 64
)

// LeaseKeepAlive renews in batches: whatever arrives while one batch commits
// forms the next. It answers in order, and after a half-close answers the rest.
func (s leaseService) LeaseKeepAlive(stream pb.Lease_LeaseKeepAliveServer) error {
	c := callOf(stream.Context())
	ctx := stream.Context()
	var request pb.LeaseKeepAliveRequest
	requests := readAhead(c, renewalsAhead, func() (id, weight int64, err error) {
		err = c.RecvMsg(&request)
		return request.ID, 1, err
	})
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-requests.ready:
		}
		ids, ended := requests.take()
		if err := s.renew(ctx, c, ids); err != nil {
			return err
		}
		c.accountSoFar(len(ids), nil, nil)
		if errors.Is(ended, io.EOF) {
			return nil
		}
		if ended != nil {
			return ended
		}
	}
}

// renew renews and answers the IDs up to the first that the caller may not renew.
func (s leaseService) renew(ctx context.Context, c *call, ids []int64) error {
	ids, denied := s.renewable(ctx, c, ids)
	if len(ids) == 0 {
		return denied
	}
	result, err := s.Renew(ctx, ids)
	if err != nil {
		return err
	}
	// The renewal comes first, so that only its answer waits for room.
	loan := s.budgets.calls.NewLoan(c.client)
	if err := loan.Cover(ctx, int64(len(ids))*renewalBytes+includedBytes); err != nil {
		loan.Repay()
		return err
	}
	loan.AwaitClient() // gRPC holds up a send once 64 KiB are unread.
	member := s.node.Status()
	for i, id := range ids {
		m := reply.NewMessage(0)
		m.Varint(leaseID, id)
		m.Varint(leaseTTL, result.TTLs[i])
		m.Header(member, result.Revision)
		var loans share.Loans
		if i == len(ids)-1 {
			loans[0] = loan
		}
		if err := c.send(m, loans); err != nil {
			loan.Repay()
			return err
		}
	}
	return denied
}

func (s leaseService) renewable(ctx context.Context, c *call, ids []int64) ([]int64, error) {
	if len(ids) == 0 || !s.node.View().Auth.Enabled() {
		return ids, nil
	}
	// Identifying the caller anew also keeps a simple token from lapsing.
	caller, err := s.access.identify(ctx, &c.token)
	if err != nil {
		return nil, err
	}
	for i, id := range ids {
		allowed := func(v *state.View) error { return v.Auth.CheckKeys(caller, auth.Write, id, v.Leases.Keys) }
		if err := s.ConfirmRefusal(ctx, allowed); err != nil {
			return ids[:i], err
		}
	}
	return ids, nil
}
