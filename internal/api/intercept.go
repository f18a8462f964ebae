package api

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/lockpb"
)

// loggedKeyBytes is the most of a key that a warning shows.
const loggedKeyBytes = 256

func (a *API) interceptUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	start := time.Now()
	m := a.metrics.method(info.FullMethod, false, false)
	m.started.Inc()
	var response any
	admitted, err := a.admit(ctx, info.FullMethod, request)
	switch {
	case err != nil:
	case waitsByDesign(info.FullMethod):
		err = a.longLived(admitted, func(ctx context.Context) (err error) {
			response, err = handler(ctx, request)
			return err
		})
	default:
		response, err = handler(admitted, request)
	}
	err = toStatus(err)
	took := time.Since(start)
	m.finish(err, took)
	if took > a.opts.SlowRequest && !waitsByDesign(info.FullMethod) {
		a.warnSlow(ctx, info.FullMethod, request, took, err)
	}
	return response, err
}

func (a *API) interceptStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	start := time.Now()
	m := a.metrics.method(info.FullMethod, info.IsClientStream, info.IsServerStream)
	m.started.Inc()
	ctx, err := a.admit(stream.Context(), info.FullMethod, nil)
	if err == nil {
		err = a.longLived(ctx, func(ctx context.Context) error {
			return handler(service, contextStream{stream, ctx})
		})
	}
	err = toStatus(err)
	m.finish(err, time.Since(start))
	return err
}

// contextStream is a stream with a context of our own.
type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }

// admit makes the checks that come before any call, and returns a context that
// names the caller. A stream has no request yet.
func (a *API) admit(ctx context.Context, method string, request any) (context.Context, error) {
	s := a.node.Status()
	if s.Learner && !learnerServes(method, request) {
		return nil, rpctypes.ErrGRPCNotSupportedForLearner
	}
	if s.Leader == 0 && requiresLeader(ctx) {
		return nil, rpctypes.ErrGRPCNoLeader
	}
	return a.access.admit(ctx, method, request)
}

func learnerServes(method string, request any) bool {
	if r, ok := request.(*pb.RangeRequest); ok {
		return r.Serializable
	}
	return method == pb.Maintenance_Status_FullMethodName || method == pb.Maintenance_Snapshot_FullMethodName
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}

// longLived runs a call that lasts as long as its client likes. It counts
// against MaxStreams, and its context ends when the API closes or, if the
// client asked, when the member has been without a leader for a while.
func (a *API) longLived(ctx context.Context, run func(context.Context) error) error {
	if !a.streams.take(1) {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	defer a.streams.release(1)

	var sentry sync.WaitGroup
	defer sentry.Wait()
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(a.closing, func() { cancel(rpctypes.ErrGRPCStopped) })()
	if requiresLeader(ctx) {
		sentry.Go(func() {
			select {
			case <-a.node.Leaderless():
				cancel(rpctypes.ErrGRPCNoLeader)
			case <-call.Done():
			}
		})
	}
	err := run(call)
	if err != nil && call.Err() != nil && ctx.Err() == nil {
		return context.Cause(call)
	}
	return err
}

// toStatus gives a context's error the code that clients and metrics expect.
func toStatus(err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return status.FromContextError(err).Err()
	}
	return err
}

func waitsByDesign(method string) bool {
	return method == lockpb.Lock_Lock_FullMethodName || method == lockpb.Election_Campaign_FullMethodName
}

// warnSlow logs a slow call, without its values. Overload makes every call
// slow, so it logs at most ten a second; the metric counts them all.
func (a *API) warnSlow(ctx context.Context, method string, request any, took time.Duration, err error) {
	a.metrics.slow.Inc()
	if !a.slowWarnings.Allow() {
		return
	}
	attrs := []slog.Attr{
		slog.String("method", method),
		slog.Duration("took", took),
		slog.Duration("expected", a.opts.SlowRequest),
		slog.String("code", status.Code(err).String()),
	}
	if p, ok := peer.FromContext(ctx); ok && p.Addr != nil {
		attrs = append(attrs, slog.String("remote", p.Addr.String()))
	}
	if m, ok := request.(proto.Message); ok {
		attrs = append(attrs, slog.Int("request_bytes", proto.Size(m)))
	}
	if txn, ok := request.(*pb.TxnRequest); ok && len(txn.Compare) > 0 {
		request = txn.Compare[0]
	}
	if keyed, ok := request.(interface{ GetKey() []byte }); ok {
		key := keyed.GetKey()
		attrs = append(attrs, slog.String("key", string(key[:min(len(key), loggedKeyBytes)])))
	}
	a.log.LogAttrs(ctx, slog.LevelWarn, "request took too long", attrs...)
}
