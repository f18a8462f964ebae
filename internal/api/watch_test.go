package api

import (
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

// create adds a watcher of the keys that fill writes.
func create(stream pb.Watch_WatchClient, r *pb.WatchCreateRequest) *pb.WatchResponse {
	r.Key, r.RangeEnd = []byte("k"), []byte("l")
	if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: r}}); err != nil {
		panic(err)
	}
	return must(stream.Recv())
}

func TestWatcherOutlivesAHalfCloseButNotTheAPI(t *testing.T) {
	s := serve(t, Options{})
	s.fill(1, 3)
	stream := must(s.Watch(s.ctx))
	create(stream, &pb.WatchCreateRequest{WatchId: -7, PrevKv: true})
	s.wantError(stream.CloseSend(), nil)
	key := []byte("k000")
	must(s.DeleteRange(s.ctx, &pb.DeleteRangeRequest{Key: key}))
	want := &pb.WatchResponse{Header: s.api.Header(3), WatchId: -7, Events: []*mvccpb.Event{{
		Type:   mvccpb.Event_DELETE,
		Kv:     &mvccpb.KeyValue{Key: key, ModRevision: 3},
		PrevKv: &mvccpb.KeyValue{Key: key, Value: make([]byte, 3), CreateRevision: 2, ModRevision: 2, Version: 1},
	}}}
	if got := must(stream.Recv()); !proto.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	s.api.Close()
	_, err := stream.Recv()
	s.wantError(err, rpctypes.ErrGRPCStopped)
}

func TestRevisionIsSplitOnlyForAWatcherThatAskedForFragments(t *testing.T) {
	s := serve(t, Options{MaxRequestBytes: 256 << 10})
	s.fill(7, 200<<10)
	whole, split := must(s.Watch(s.ctx)), must(s.Watch(s.ctx))
	create(whole, &pb.WatchCreateRequest{PrevKv: true})
	create(split, &pb.WatchCreateRequest{PrevKv: true, Fragment: true})
	must(s.DeleteRange(s.ctx, &pb.DeleteRangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}))
	if r := must(whole.Recv()); len(r.Events) != 7 || r.Fragment {
		t.Errorf("whole: %d events, fragment %v", len(r.Events), r.Fragment)
	}
	for i, want := range []int{3, 3, 1} {
		if r := must(split.Recv()); len(r.Events) != want || r.Fragment != (i < 2) {
			t.Errorf("fragment %d: %d events, fragment %v", i, len(r.Events), r.Fragment)
		}
	}
}

func TestStalledWatchersHoldOneBatchEachAndDelayNobody(t *testing.T) {
	const streams, keys, valueBytes = 8, 30, 200 << 10
	s := serve(t, Options{WatchBudgetBytes: 3 << 20})
	s.fill(keys, valueBytes)
	var stalled []pb.Watch_WatchClient
	for range streams + 1 {
		stream := must(s.Watch(s.ctx))
		create(stream, &pb.WatchCreateRequest{StartRevision: 1})
		stalled = append(stalled, stream)
	}
	s.await("each holds a batch", func() bool { return s.api.budgets.events.Used() > streams*valueBytes })
	for _, stream := range stalled[:2] {
		for next := int64(2); next < keys+2; next++ {
			if r := must(stream.Recv()); len(r.Events) != 1 || r.Events[0].Kv.ModRevision != next || r.Header.Revision != next {
				t.Fatalf("wanted revision %d alone, got %d events through %d", next, len(r.Events), r.Header.Revision)
			}
		}
	}
	if lent := s.api.budgets.events.Used(); lent > (streams+2)*valueBytes {
		t.Errorf("%d bytes are queued", lent)
	}
}

func TestStreamsAndWatchersPastTheirLimitsAreRefused(t *testing.T) {
	s := serve(t, Options{MaxStreams: 1, MaxWatchers: 1})
	stream := must(s.Watch(s.ctx))
	create(stream, &pb.WatchCreateRequest{})
	if r := create(stream, &pb.WatchCreateRequest{}); !r.Created || !r.Canceled || !strings.Contains(r.CancelReason, "too many requests") {
		t.Errorf("second watcher: %v", r)
	}
	_, err := must(s.LeaseKeepAlive(s.ctx)).Recv()
	s.wantError(err, rpctypes.ErrGRPCRequestTooManyRequests)

	s.wantError(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{}}}), nil)
	must(stream.Recv())
	if r := create(stream, &pb.WatchCreateRequest{}); r.Canceled {
		t.Errorf("after a cancellation: %v", r)
	}
}

func TestRevokingAPermissionEndsAnIdleWatcher(t *testing.T) {
	s := serve(t, Options{Auth: AuthOptions{BcryptCost: 4}})
	users := s.enableAuth()
	root := s.as("root")
	stream := must(s.Watch(s.as("reader")))
	create(stream, &pb.WatchCreateRequest{})

	must(users.RoleAdd(root, &pb.AuthRoleAddRequest{Name: "unrelated"}))
	must(s.Put(root, &pb.PutRequest{Key: []byte("k")}))
	if r := must(stream.Recv()); len(r.Events) != 1 {
		t.Fatalf("after an unrelated change: %v", r)
	}
	must(users.UserRevokeRole(root, &pb.AuthUserRevokeRoleRequest{Name: "reader", Role: "reader"}))
	if r := must(stream.Recv()); !r.Canceled || r.CancelReason != rpctypes.ErrGRPCPermissionDenied.Error() {
		t.Errorf("after the revocation: %v", r)
	}
}

func TestWatchersWaitForRoomHoldingNothingAndThenGetTheWholeRevision(t *testing.T) {
	const streams, keys = 6, 15
	s := serve(t, Options{WatchBudgetBytes: 8 << 20})
	s.fill(keys, 100<<10)
	var watching []pb.Watch_WatchClient
	for range streams {
		stream := must(s.Watch(s.ctx))
		create(stream, &pb.WatchCreateRequest{PrevKv: true})
		watching = append(watching, stream)
	}
	must(s.DeleteRange(s.ctx, &pb.DeleteRangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}))
	s.await("two wait", func() bool { return s.api.budgets.events.Waiting() == 2 })

	polite := must(pb.NewWatchClient(s.dial()).Watch(s.ctx))
	create(polite, &pb.WatchCreateRequest{PrevKv: true, StartRevision: keys + 2})
	whole := func(stream pb.Watch_WatchClient) {
		if r, err := stream.Recv(); len(r.GetEvents()) != keys {
			t.Errorf("got %d events: %v", len(r.GetEvents()), err)
		}
	}
	whole(polite)
	var readers sync.WaitGroup
	for _, stream := range watching {
		readers.Go(func() { whole(stream) })
	}
	readers.Wait()
}

func TestIdlenessDoesNotLockOutAnOpenStreamButANewPasswordDoes(t *testing.T) {
	const ttl = 500 * time.Millisecond
	s := serve(t, Options{Auth: AuthOptions{BcryptCost: 4, TokenTTL: ttl}})
	id := s.lease()
	users := s.enableAuth()
	reader := s.as("reader")
	watches := must(s.Watch(reader))
	renewals := must(s.LeaseKeepAlive(reader))
	renew := func() error {
		s.wantError(renewals.Send(&pb.LeaseKeepAliveRequest{ID: id}), nil)
		_, err := renewals.Recv()
		return err
	}
	s.wantError(renew(), nil)
	create(watches, &pb.WatchCreateRequest{WatchId: 1})
	time.Sleep(ttl)
	_, err := s.Range(reader, &pb.RangeRequest{Key: []byte("k")})
	s.wantError(err, rpctypes.ErrGRPCInvalidAuthToken)
	s.wantError(renew(), nil)
	if r := create(watches, &pb.WatchCreateRequest{WatchId: 2}); r.Canceled {
		t.Fatalf("after idling: %v", r)
	}

	must(users.UserChangePassword(s.as("root"), &pb.AuthUserChangePasswordRequest{Name: "reader", Password: "new"}))
	s.wantError(renew(), rpctypes.ErrGRPCInvalidAuthToken)
	must(watches.Recv()) // The end of each watcher.
	must(watches.Recv())
	if r := create(watches, &pb.WatchCreateRequest{}); r.CancelReason != rpctypes.ErrGRPCInvalidAuthToken.Error() {
		t.Errorf("after a new password: %v", r)
	}
}
