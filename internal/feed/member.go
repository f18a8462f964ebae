package feed

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// windowBytes is the flow-control window. A fixed one spares the member the
// pings with which gRPC would keep estimating it.
const windowBytes = 4 << 20

// preferenceTime is how long a connection waits for a better member, once it has one.
const preferenceTime = 100 * time.Millisecond

// firstKey is the lowest key. As the end of a range it means "and all after".
var firstKey = []byte{0}

// member is a connection to one member of the source. What is asked of one
// member after a linearizable read is at least as new as that read.
type member struct {
	endpoint string
	timeout  time.Duration
	conn     *grpc.ClientConn
	// greeting is the header of the linearizable read that proved the connection.
	greeting *pb.ResponseHeader
	close    func()
}

// connect tries every endpoint at once, so that a dead one costs no time, and
// returns the first member to answer a linearizable read.
func (s *Source) connect(ctx context.Context) (*member, error) {
	return s.connectToBest(ctx, func(context.Context, *member) bool { return true })
}

// connectToBest is connect, but waits a moment longer for a member that it prefers.
func (s *Source) connectToBest(ctx context.Context, prefers func(context.Context, *member) bool) (*member, error) {
	endpoints := s.options.Client.Endpoints
	if len(endpoints) == 0 {
		return nil, errors.New("the source has no endpoints")
	}
	type attempt struct {
		member    *member
		preferred bool
		err       error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	attempts := make(chan attempt)
	for _, endpoint := range endpoints {
		go func() {
			m := &member{endpoint: endpoint, timeout: s.options.Timeout}
			err := m.dial(ctx, s.options.Client)
			attempts <- attempt{m, err == nil && prefers(ctx, m), m.blame(err)}
		}()
	}
	var first *member
	var errs []error
	for range endpoints {
		switch a := <-attempts; {
		case a.err != nil:
			errs = append(errs, a.err)
		case first == nil && !a.preferred:
			first = a.member
			time.AfterFunc(preferenceTime, cancel)
		case first == nil:
			first = a.member
			cancel()
		case a.preferred && ctx.Err() == nil:
			first.close()
			first = a.member
			cancel()
		default:
			a.member.close()
		}
	}
	if first == nil {
		// The same trouble must read the same each time, whichever attempt ended first.
		slices.SortFunc(errs, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
		return nil, errors.Join(errs...)
	}
	return first, nil
}

// dial connects and logs in. The connection outlives ctx.
func (m *member) dial(ctx context.Context, config clientv3.Config) error {
	config.Endpoints = []string{m.endpoint}
	config.Context = ctx
	config.AutoSyncInterval = 0
	config.Logger = zap.NewNop()
	if config.DialTimeout == 0 {
		config.DialTimeout = m.timeout
	}
	// The client reports a login that cannot connect only as a timeout, so keep gRPC's cause.
	var cause atomic.Pointer[error]
	keepCause := func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		err := invoke(ctx, method, request, reply, conn, options...)
		if err != nil && method == pb.Auth_Authenticate_FullMethodName {
			cause.Store(&err)
		}
		return err
	}
	config.DialOptions = append(slices.Clip(config.DialOptions),
		grpc.WithChainUnaryInterceptor(keepCause),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes))
	client, err := clientv3.New(config)
	if last := cause.Load(); last != nil && errors.Is(err, context.DeadlineExceeded) {
		return *last
	}
	if err != nil {
		return err
	}
	m.conn = client.ActiveConnection()
	m.close = func() { _ = client.Close() } // Nothing was written through it.
	m.greeting, err = m.read(ctx)
	if err != nil {
		m.close()
	}
	return err
}

// blame names the member in an error, and marks a refusal of the credentials.
func (m *member) blame(err error) error {
	if err == nil {
		return nil
	}
	for _, refusal := range []error{rpctypes.ErrPermissionDenied, rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty} {
		if errors.Is(rpctypes.Error(err), refusal) {
			return fmt.Errorf("%w: %s: %w", ErrDenied, m.endpoint, refusal)
		}
	}
	return &memberError{m.endpoint, err}
}

// memberError is a failure of one member.
type memberError struct {
	endpoint string
	cause    error
}

// dialFailure matches all that gRPC puts around the reason why it cannot connect.
var dialFailure = regexp.MustCompile(`^.*connection error: desc = "transport: (?:Error while dialing: dial tcp \S+: )?(?:connect: )?(.*)"$`)

func (e *memberError) Error() string {
	return e.endpoint + ": " + dialFailure.ReplaceAllString(e.cause.Error(), "$1")
}

func (e *memberError) Unwrap() error { return e.cause }

// ask makes one small request.
func ask[Request, Response any](
	ctx context.Context, m *member, call func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	return call(ctx, request)
}

// read makes a linearizable read, and returns its header.
func (m *member) read(ctx context.Context) (*pb.ResponseHeader, error) {
	response, err := ask(ctx, m, pb.NewKVClient(m.conn).Range, &pb.RangeRequest{Key: firstKey, CountOnly: true})
	return response.GetHeader(), err
}

// leads reports whether a member says that it is the leader.
func leads(ctx context.Context, m *member) bool {
	response, err := ask(ctx, m, pb.NewMaintenanceClient(m.conn).Status, &pb.StatusRequest{})
	return err == nil && response.Leader == response.GetHeader().GetMemberId()
}

// compactedPast reports whether the compaction point is above a revision.
func (m *member) compactedPast(ctx context.Context, revision int64) (bool, error) {
	request := &pb.RangeRequest{Key: firstKey, CountOnly: true, Serializable: true, Revision: revision}
	_, err := ask(ctx, m, pb.NewKVClient(m.conn).Range, request)
	if errors.Is(rpctypes.Error(err), rpctypes.ErrCompacted) {
		return true, nil
	}
	return false, err
}

// compactionPoint returns the point, given an earlier one. A read says only that
// it has moved, and the refusal of a watch says where to.
func (m *member) compactionPoint(ctx context.Context, known int64) (int64, error) {
	probe := max(known, 1)
	moved, err := m.compactedPast(ctx, probe)
	if err != nil || !moved {
		return known, err
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	stream, err := m.watch(ctx, &pb.WatchCreateRequest{Key: firstKey, StartRevision: probe})
	if err != nil {
		return known, err
	}
	for {
		response, err := stream.Recv()
		if err != nil {
			return known, err
		}
		if response.CompactRevision > 0 {
			return response.CompactRevision, nil
		}
	}
}

func (m *member) watch(ctx context.Context, request *pb.WatchCreateRequest) (pb.Watch_WatchClient, error) {
	stream, err := pb.NewWatchClient(m.conn).Watch(ctx)
	if err != nil {
		return nil, err
	}
	return stream, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}})
}

func (m *member) auth(ctx context.Context) (Auth, error) {
	response, err := ask(ctx, m, pb.NewAuthClient(m.conn).AuthStatus, &pb.AuthStatusRequest{})
	if status.Code(err) == codes.Unimplemented {
		return Auth{}, nil
	}
	if err != nil {
		return Auth{}, err
	}
	return Auth{Known: true, Enabled: response.Enabled, Revision: response.AuthRevision}, nil
}
