package api

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/accounts"
	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// usage returns the account of a prefix or a method.
func (s *served) usage(name string) *adminpb.Usage {
	r := must(adminpb.NewActivityClient(s.conn).Accounts(s.ctx, &adminpb.AccountsRequest{WindowNanos: int64(time.Hour), CountLeases: true}))
	for _, account := range append(r.Prefixes, r.Methods...) {
		if account.Name == name {
			return account.Usage
		}
	}
	return new(adminpb.Usage)
}

func TestAccountsCountCallsBytesAndRefusals(t *testing.T) {
	s := serve(t, Options{})
	put := &pb.PutRequest{Key: []byte("/app/a/1"), Value: make([]byte, 1000)}
	answer := must(s.Put(s.ctx, put))
	refused := &pb.PutRequest{Key: []byte("/app/a/2"), Lease: 7}
	_, err := s.Put(s.ctx, refused)
	s.wantError(err, rpctypes.ErrGRPCLeaseNotFound)

	for _, name := range []string{"/app/a/", "KV/Put"} {
		got := s.usage(name)
		want := &adminpb.Usage{
			Calls: 2, Refusals: 1, ReceivedBytes: int64(proto.Size(put) + proto.Size(refused)), SentBytes: int64(proto.Size(answer)), Nanos: max(got.Nanos, 1),
		}
		if !proto.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestAccountsFollowStreamsWhileTheyAreOpen(t *testing.T) {
	s := serve(t, Options{})
	ctx, leave := context.WithCancel(s.ctx)
	defer leave()
	watch := must(s.Watch(ctx))
	create := &pb.WatchCreateRequest{Key: []byte("/app/w/1")}
	for range 3 {
		s.wantError(watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}), nil)
		must(watch.Recv())
	}
	id := s.lease()
	must(s.Put(s.ctx, &pb.PutRequest{Key: create.Key, Value: make([]byte, 1000), Lease: id}))
	renewals := must(s.LeaseKeepAlive(ctx))
	for range 5 {
		s.wantError(renewals.Send(&pb.LeaseKeepAliveRequest{ID: id}), nil)
		must(renewals.Recv())
	}
	s.await("the events and renewals are counted", func() bool {
		return s.usage("/app/w/").SentBytes > 3000 && s.usage("Lease/LeaseKeepAlive").Calls == 5
	})
	if got := s.usage("/app/w/"); got.Watchers != 3 || got.Leases != 1 || got.Calls != 4 {
		t.Errorf("got %v", got)
	}

	leave()
	s.await("the streams have ended", func() bool { return s.api.budgets.streams.Used() == 0 })
	if got := s.usage("Watch/Watch"); got.Watchers != 0 || got.Refusals != 0 {
		t.Errorf("after the client left: %v", got)
	}
}

func TestOnlyRootReadsTheAccounts(t *testing.T) {
	s := serve(t, Options{Auth: AuthOptions{BcryptCost: 4}})
	s.enableAuth()
	activity := adminpb.NewActivityClient(s.conn)
	for ctx, want := range map[context.Context]error{s.ctx: rpctypes.ErrGRPCUserEmpty, s.as("reader"): rpctypes.ErrGRPCPermissionDenied, s.as("root"): nil} {
		_, err := activity.Accounts(ctx, &adminpb.AccountsRequest{})
		s.wantError(err, want)
	}
}

func TestDebugLevelLogsEachCallWithItsUserAndNoSecret(t *testing.T) {
	lines := make(logLines, 100)
	s := serve(t, Options{Auth: AuthOptions{BcryptCost: 4}, Logger: slog.New(slog.NewTextHandler(lines, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	users := s.enableAuth()
	root := s.as("root")
	must(users.UserChangePassword(root, &pb.AuthUserChangePasswordRequest{Name: "reader", HashedPassword: "secret", Password: "secret"}))
	must(s.Txn(root, &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: []byte("a"), Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: []byte("secret")}}},
		Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("b"), Value: []byte("secret")}}}},
	}))
	var last string
	for len(lines) > 0 {
		last = string(<-lines)
		if strings.Contains(last, "secret") {
			t.Error(last)
		}
	}
	for _, want := range []string{`msg="request stats"`, "user=root", "KV/Txn", `request_put:<key:\"b\" value_size:6`} {
		if !strings.Contains(last, want) {
			t.Errorf("no %s in %s", want, last)
		}
	}
}

type discard struct{ io.Writer }

func (discard) Close() error { return nil }

// openStream is a stream that its client has not left.
type openStream struct{ grpc.ServerStream }

func (openStream) Context() context.Context { return context.Background() }

// BenchmarkRecording measures the work that the accounts add to any call, and
// that the audit log adds to a delete, its writer's included.
func BenchmarkRecording(b *testing.B) {
	request := &pb.DeleteRangeRequest{Key: []byte("/registry/pods/default/web-0")}
	c := &call{
		ServerStream: openStream{}, method: &method{name: pb.KV_DeleteRange_FullMethodName, shortName: "KV/DeleteRange"}, request: request,
		api:      &API{accounts: accounts.NewBook(time.Now()), log: slog.New(slog.NewJSONHandler(io.Discard, nil))},
		identity: share.Identity{User: "kube-apiserver", Certificate: "kube-apiserver", Address: "10.0.0.1:40000"},
	}
	c.ctx = callContext{Context: metadata.NewIncomingContext(b.Context(), metadata.Pairs("user-agent", "grpc-go/1.83.2")), call: c}

	b.Run("accounts", func(b *testing.B) {
		b.ReportAllocs()
		start := time.Now()
		response := reply.NewMessage(0)
		for b.Loop() {
			c.identity.Agent = c.userAgent()
			c.receivedBytes.Add(1)
			c.sentBytes.Add(1)
			c.record(start, time.Millisecond, response, nil)
		}
	})
	b.Run("audit", func(b *testing.B) {
		b.ReportAllocs()
		command := &wire.Command{Kind: wire.DeleteRange, Body: must(proto.Marshal(request))}
		result := &state.Result{Response: &pb.DeleteRangeResponse{Deleted: 1}, Revision: 123456}
		// Each log gets no more than it can queue, and is written out when it closes.
		for left := b.N; left > 0; left -= 1000 {
			log := audit.Start(discard{io.Discard}, audit.Options{Member: "member-1", Logger: c.api.log})
			for range min(left, 1000) {
				log.End(audit.Begin(&c.ctx, command), command, result, nil)
			}
			log.Close()
		}
	})
}
