package api

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/wake"
)

// unread makes a call whose response it never reads.
func (s *served) unread(conn *grpc.ClientConn, method string, request proto.Message, options ...grpc.CallOption) grpc.ClientStream {
	stream := must(conn.NewStream(s.ctx, &grpc.StreamDesc{ServerStreams: true}, method, options...))
	s.wantError(stream.SendMsg(request), nil)
	return stream
}

// dialShut connects as a client that grants no window, so that not even the
// smallest response can be written. It returns a way to begin a call.
func (s *served) dialShut() (net.Conn, func(method string, body []byte, end bool)) {
	conn := must(net.Dial("tcp", s.addr))
	s.t.Cleanup(func() { _ = conn.Close() })
	must(io.WriteString(conn, http2.ClientPreface))
	frames := http2.NewFramer(conn, nil)
	s.wantError(frames.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize}), nil)
	id := uint32(1)
	return conn, func(method string, body []byte, end bool) {
		var block bytes.Buffer
		headers := hpack.NewEncoder(&block)
		for _, h := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":path", method}, {":authority", "x"}, {"content-type", "application/grpc"}} {
			s.wantError(headers.WriteField(hpack.HeaderField{Name: h[0], Value: h[1], Sensitive: true}), nil)
		}
		s.wantError(frames.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true}), nil)
		s.wantError(frames.WriteData(id, end, body), nil)
		id += 2
	}
}

// prefix is what precedes a message of some size.
func prefix(size int) []byte { return binary.BigEndian.AppendUint32([]byte{0}, uint32(size)) }

func framed(m proto.Message) []byte {
	return append(prefix(proto.Size(m)), must(proto.Marshal(m))...)
}

func TestEveryLargeResponseCountsUntilItIsTaken(t *testing.T) {
	s := serve(t, Options{})
	const size = 300 << 10
	key := []byte("k000")
	id := s.lease()
	must(s.Put(s.ctx, &pb.PutRequest{Key: bytes.Repeat([]byte("long"), size/4), Lease: id}))
	must(s.Campaign(s.ctx, &lockpb.CampaignRequest{Name: queueName, Lease: id, Value: make([]byte, size)}))
	one := &pb.RangeRequest{Key: key}
	for name, c := range map[string]struct {
		method  string
		request proto.Message
		options []grpc.CallOption
	}{
		"range":        {pb.KV_Range_FullMethodName, one, nil},
		"gzip":         {pb.KV_Range_FullMethodName, one, []grpc.CallOption{grpc.UseCompressor(gzip.Name)}},
		"stream":       {pb.KV_RangeStream_FullMethodName, one, nil},
		"put":          {pb.KV_Put_FullMethodName, &pb.PutRequest{Key: key, PrevKv: true}, nil},
		"delete":       {pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: key, PrevKv: true}, nil},
		"reading txn":  {pb.KV_Txn_FullMethodName, &pb.TxnRequest{Success: ops(get(one))}, nil},
		"writing txn":  {pb.KV_Txn_FullMethodName, &pb.TxnRequest{Success: ops(put("z"), get(one))}, nil},
		"lease's keys": {pb.Lease_LeaseTimeToLive_FullMethodName, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true}, nil},
		"leader":       {lockpb.Election_Leader_FullMethodName, &lockpb.LeaderRequest{Name: queueName}, nil},
		"observed":     {lockpb.Election_Observe_FullMethodName, &lockpb.LeaderRequest{Name: queueName}, nil},
	} {
		s.fill(1, size)
		s.await("nothing is held before "+name, func() bool { return s.held() == 0 })
		conn := s.dial()
		stream := s.unread(conn, c.method, c.request, c.options...)
		must(stream.Header())
		if s.held() < size {
			t.Errorf("%s: %d bytes are charged", name, s.held())
		}
		s.wantError(stream.RecvMsg(new(pb.CompactionResponse)), nil)
		s.await(name+" is repaid", func() bool { return s.held() < 1000 })
		s.wantError(conn.Close(), nil)
	}
}

func TestCancelledCallsLeaveNothingCharged(t *testing.T) {
	s := serve(t, Options{})
	s.fill(2, 50<<10)
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range 200 {
				ctx, cancel := context.WithTimeout(s.ctx, rand.N(2*time.Millisecond))
				_, _ = s.Range(ctx, allKeys()) // Any outcome will do.
				cancel()
			}
		})
	}
	callers.Wait()
	s.await("all is repaid", func() bool { return s.held() == 0 })
}

func TestHoarderOfReadsDelaysNobodyAndIsEndedForALargerRead(t *testing.T) {
	s := serve(t, Options{ReadBudgetBytes: 8 << 20})
	s.fill(30, 100<<10)
	page := allKeys()
	page.Limit = 5
	conn := s.dial()
	var last grpc.ClientStream
	for range 30 {
		last = s.unread(conn, pb.KV_Range_FullMethodName, page)
	}
	reads := s.api.budgets.reads
	s.await("the hoarder waits", func() bool { return reads.Waiting() == 30-12 })
	must(s.Range(s.ctx, page))
	if reads.Evictions() != 0 {
		t.Error("a read of the same size had to wait")
	}
	must(s.Range(s.ctx, allKeys()))
	if err := last.RecvMsg(new(pb.RangeResponse)); status.Code(err) != codes.Unavailable {
		t.Errorf("the hoarder got %v", err)
	}
}

func TestSmallUnreadResponsesAndUnfinishedRequestsAreBounded(t *testing.T) {
	for name, c := range map[string]struct {
		body []byte
		end  bool
	}{
		"unread":     {framed(&pb.PutRequest{Key: []byte("k")}), true},
		"unfinished": {prefix(100 << 10), false},
		"unsent":     {nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, Options{CallBudgetBytes: 4 << 20})
			calls := s.api.budgets.calls
			conn, begin := s.dialShut()
			for range 400 {
				begin(pb.KV_Put_FullMethodName, c.body, c.end)
			}
			s.await("some are refused", func() bool { return calls.Overflows() > 0 })
			s.fill(3, 100<<10)
			if calls.Used() > calls.Limit() || calls.Used() < calls.Limit()/2 {
				t.Errorf("%d bytes are charged", calls.Used())
			}
			s.wantError(conn.Close(), nil)
			s.await("all is repaid", func() bool { return s.held() == 0 })
		})
	}
}

func TestMalformedCallsAreRefusedByName(t *testing.T) {
	s := serve(t, Options{MaxRequestBytes: 1 << 20, MemoryLimitBytes: 64 << 20})
	large := &pb.PutRequest{Key: []byte("k"), Value: make([]byte, 2<<20)}
	want := func(err error, text string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
	_, err := s.Put(s.ctx, large)
	want(err, "received message larger than max")
	_, err = s.Put(s.ctx, large, grpc.UseCompressor(gzip.Name))
	want(err, "after decompression larger than max")
	_, err = s.Txn(s.ctx, &pb.TxnRequest{Compare: slices.Repeat([]*pb.Compare{{}}, 200_000)})
	want(err, "request is too large")
	for requests, text := range map[int]string{0: "ended before its request", 2: "only one request"} {
		stream := must(s.conn.NewStream(s.ctx, &grpc.StreamDesc{ClientStreams: true}, pb.KV_Range_FullMethodName))
		for range requests {
			s.wantError(stream.SendMsg(allKeys()), nil)
		}
		s.wantError(stream.CloseSend(), nil)
		want(stream.RecvMsg(new(pb.RangeResponse)), text)
	}

	s.fill(1, 900<<10)
	reads := slices.Repeat(ops(get(allKeys())), 40)
	_, err = s.Txn(s.ctx, &pb.TxnRequest{Success: reads})
	want(err, "response is too large")
	_, err = s.Txn(s.ctx, &pb.TxnRequest{Success: append(reads, put("z"))})
	want(err, "response is too large")
}

func TestStreamsAndWatchersOfTheClientWithMostGiveWayToANewcomer(t *testing.T) {
	for name, o := range map[string]Options{"streams": {MaxStreams: 4}, "watchers": {MaxWatchers: 4}} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, o)
			ended := make(chan error, 4)
			for range 4 {
				stream := must(s.Watch(s.ctx))
				create(stream, &pb.WatchCreateRequest{})
				go func() {
					_, err := stream.Recv()
					ended <- err
				}()
			}
			if r := create(must(pb.NewWatchClient(s.dial()).Watch(s.ctx)), &pb.WatchCreateRequest{}); r.Canceled {
				t.Errorf("the newcomer got %v", r)
			}
			s.wantError(<-ended, rpctypes.ErrGRPCRequestTooManyRequests)
		})
	}
}

func TestStreamThatSendsAndNeverReadsIsChargedForItsWindow(t *testing.T) {
	s := serve(t, Options{})
	stream := must(s.LeaseKeepAlive(s.ctx))
	go func() {
		for stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}) == nil {
		}
	}()
	s.await("the stream stands still", func() bool {
		before := s.held()
		time.Sleep(100 * time.Millisecond)
		return before > streamWindowBytes && s.held() == before
	})
	if most := int64(streamWindowBytes + 3*renewalsAhead*renewalBytes); s.held() > most {
		t.Errorf("%d bytes are charged", s.held())
	}
}

func TestBodyThatComesThroughHTTPIsReadOnlyAsFarAsItIsWanted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := &pacedBody{ReadCloser: io.NopCloser(bytes.NewReader(make([]byte, 1<<20))), changed: wake.NewSignal()}
		read := make(chan int64)
		go func() {
			n, _ := io.Copy(io.Discard, body)
			read <- n
		}()
		body.allow(100_000)
		synctest.Wait()
		if err := body.Close(); err != nil {
			t.Error(err)
		}
		if n := <-read; n < 100_000 || n > 120_000 {
			t.Errorf("%d bytes were read", n)
		}
	})
}

func TestCallsOfOneUserShareAnAccountAcrossConnections(t *testing.T) {
	s := serve(t, Options{MaxStreams: 2, Auth: AuthOptions{BcryptCost: 4}})
	s.enableAuth()
	reader := s.as("reader")
	for range 2 {
		create(must(pb.NewWatchClient(s.dial()).Watch(reader)), &pb.WatchCreateRequest{})
	}
	_, err := must(pb.NewWatchClient(s.dial()).Watch(reader)).Recv()
	s.wantError(err, rpctypes.ErrGRPCRequestTooManyRequests)
	create(must(s.Watch(s.as("root"))), &pb.WatchCreateRequest{})
}
