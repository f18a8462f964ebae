package sim

import (
	"context"
	"fmt"
	"math"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

var errUnreachable = status.Error(codes.Unavailable, "the source cannot be reached")

// source is a move.Source on a link that loses calls and answers, and delivers some
// calls long after their callers have given up.
type source struct {
	*mover
	of *state.Move
}

// server returns nil if nothing listens. Simulated members have no client URLs.
func (s *source) server() server {
	if urls := s.of.Source.URLs; len(urls) > 0 {
		if e := s.etcds[urls[0]]; e != nil {
			return e
		}
	} else if p := s.otherThan(s.process.world).anyProcess(); p != nil {
		return s.moverOf(p)
	}
	return nil
}

func (g *migration) travel(arrive func()) {
	switch {
	case g.now < g.cutUntil:
	case g.now < g.lateUntil && g.chance(0.3):
		g.after(g.upTo(pick(g.world, 300*ms, 7*time.Second)), arrive)
	default:
		g.after(g.upTo(g.network), arrive)
	}
}

// remote runs a call on the other cluster.
func remote[T any](ctx context.Context, s *source, call func(context.Context, server) (T, error)) (T, error) {
	return await(withTimeout(ctx, s.requestTimeout), func(done func(T, error)) {
		s.travel(func() {
			to := s.server()
			served := to != nil && to.serve(func(ctx context.Context) {
				ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(move.StandbyMetadata, move.FormatFenceBase(s.of.FenceBase)))
				value, err := call(ctx, to)
				if s.now < max(s.cutUntil, s.lateUntil) && s.chance(0.3) {
					done(*new(T), errUnreachable) // The connection broke.
				}
				s.travel(func() { done(value, err) })
			})
			if !served {
				s.travel(func() { done(*new(T), errUnreachable) })
			}
		})
	})
}

// remoteRead answers from a linearizable view of the other cluster.
func remoteRead[T any](ctx context.Context, s *source, answer func(server, *state.View) (T, error)) (T, error) {
	return remote(ctx, s, func(ctx context.Context, to server) (T, error) {
		view, err := to.read(ctx)
		if err != nil {
			return *new(T), err
		}
		return answer(to, view)
	})
}

func (s *source) Head(ctx context.Context) (*pb.ResponseHeader, error) {
	condition, err := s.Inspect(ctx)
	return condition.Header, err
}

func (s *source) Inspect(ctx context.Context) (move.Condition, error) {
	return remoteRead(ctx, s, func(to server, view *state.View) (move.Condition, error) { return to.describe(view), nil })
}

func (s *source) Hash(ctx context.Context) (mvcc.Hash, error) {
	return remoteRead(ctx, s, func(_ server, view *state.View) (mvcc.Hash, error) { return view.KV.HashKV(0) })
}

func (s *source) QuotaBytes(context.Context) (int64, error) { return math.MaxInt64, nil }

func (s *source) Renew(ctx context.Context, ids []int64) ([]int64, error) {
	result, err := remote(ctx, s, func(ctx context.Context, to server) (state.Result, error) { return to.renew(ctx, ids) })
	if err != nil {
		return nil, err
	}
	return result.TTLs, nil
}

func (s *source) TimesToLive(ctx context.Context, ids []int64) ([]int64, uint64, error) {
	type answer struct {
		seconds []int64
		term    uint64
	}
	a, err := remoteRead(ctx, s, func(to server, _ *state.View) (a answer, err error) {
		e, ok := to.(*etcd)
		if !ok {
			return a, errUnreachable // Only the search for stragglers asks Tenure.
		}
		for _, id := range ids {
			a.seconds = append(a.seconds, e.secondsLeft(id))
		}
		a.term = e.term
		return a, nil
	})
	return a.seconds, a.term, err
}

func (s *source) Ask(ctx context.Context, ask state.Ask) error {
	if ask.Action == move.AskCheck {
		return nil
	}
	ask.Random = s.rand.Uint64()
	_, err := remote(ctx, s, func(ctx context.Context, to server) (state.Result, error) { return to.(*mover).Do(ctx, ask.Command()) })
	return err
}

func (s *source) Call(ctx context.Context, request proto.Message) (proto.Message, error) {
	return remote(ctx, s, func(ctx context.Context, to server) (proto.Message, error) {
		var kind wire.Kind
		switch r := request.(type) {
		case *pb.RangeRequest:
			return rangeOn(ctx, to, r)
		case *pb.AlarmRequest:
			to.(*etcd).setAlarm(r)
			return new(pb.AlarmResponse), nil
		case *pb.LeaseLeasesRequest:
			list := new(pb.LeaseLeasesResponse)
			for l := range to.View().Leases.All() {
				list.Leases = append(list.Leases, &pb.LeaseStatus{ID: l.ID})
			}
			return list, nil
		case *pb.PutRequest:
			kind = wire.Put
		case *pb.TxnRequest:
			kind = wire.Txn
		case *pb.CompactionRequest:
			kind = wire.Compact
		case *pb.LeaseGrantRequest:
			kind = wire.LeaseGrant
		case *pb.LeaseRevokeRequest:
			kind = wire.LeaseRevoke
		default:
			panic(fmt.Sprintf("the simulator cannot pass on a %T", r))
		}
		result, err := to.write(ctx, s.command(kind, request))
		if err != nil {
			return nil, err
		}
		response := result.Response.ProtoReflect()
		header := &pb.ResponseHeader{Revision: result.Revision}
		response.Set(response.Descriptor().Fields().ByName("header"), protoreflect.ValueOfMessage(header.ProtoReflect()))
		return result.Response, nil
	})
}
