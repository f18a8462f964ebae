package api

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

// answerOrPass is answerRead for a request that the source must sometimes answer:
// one about leases while this cluster follows, and any while it is loading.
func (a *API) answerOrPass(
	ctx context.Context, request proto.Message, serializable bool, build func(*state.View, *call) (*reply.Message, error),
) (*reply.Message, error) {
	m, err := a.answerRead(ctx, serializable, build)
	if err == nil || !errors.Is(err, move.ErrAskSource) {
		return m, err
	}
	c := callOf(ctx)
	view := a.node.View()
	if err := checkPassedRead(view, c.caller, request); err != nil {
		return nil, err
	}
	response, err := a.opts.Mover.Fetch(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := checkPassedAnswer(view, c.caller, response); err != nil {
		return nil, err
	}
	if r, ok := response.(*pb.LeaseTimeToLiveResponse); ok && r.GrantedTTL > 0 {
		// Under the fence etcd counts below zero, which to a client means that the lease is gone.
		r.TTL = max(r.TTL, 0)
	}
	if err := c.reserve(int64(proto.Size(response))); err != nil {
		return nil, err
	}
	if header := move.HeaderOf(response); header != nil {
		proto.Merge(header, a.Header(header.Revision))
	}
	return reply.Encode(response)
}

func checkPassedRead(view *state.View, caller wire.Caller, request proto.Message) error {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return view.Auth.CheckRange(caller, r.Key, r.RangeEnd)
	case *pb.TxnRequest:
		return view.Auth.CheckTxn(caller, r, nil)
	}
	return nil
}

func checkPassedAnswer(view *state.View, caller wire.Caller, response proto.Message) error {
	switch r := response.(type) {
	case *pb.LeaseTimeToLiveResponse:
		return view.Auth.CheckKeys(caller, auth.Read, r.ID, func(int64) [][]byte { return r.Keys })
	case *pb.LeaseLeasesResponse:
		for _, listed := range r.Leases {
			if err := view.Auth.CheckKeys(caller, auth.Read, listed.ID, view.Leases.Keys); err != nil {
				return err
			}
		}
	}
	return nil
}
