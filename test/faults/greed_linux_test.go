package faults_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// greed is one member under a memory limit, beside a client that misbehaves.
type greed struct {
	*testing.T
	ctx    context.Context
	member *testbed.Member
	kv     pb.KVClient
	load   sync.WaitGroup
}

// scaled returns a figure as it is at full size, or else a sixteenth of it.
func scaled(full int) int { return sized(max(full/16, 1), full) }

func TestOneGreedyClientCostsBoundedMemoryAndOthersNothing(t *testing.T) {
	limitMiB := sized(96, 512)
	maxResidentMiB := sized(200, 700)
	for _, c := range []struct {
		name string
		run  func(*greed)
	}{
		{"unread lists", func(g *greed) { g.unreadLists(5) }},
		{"unread gzip ranges", func(g *greed) { g.unreadLists(10, grpc.UseCompressor(gzip.Name)) }},
		{"unread small ranges", (*greed).unreadSmallRanges},
		{"unread lease lists", (*greed).unreadLeaseLists},
		{"unread previous values", (*greed).unreadPreviousValues},
		{"unread JSON transactions", (*greed).unreadJSON},
		{"stalled range streams", (*greed).stalledRangeStreams},
		{"stalled watchers of one delete", (*greed).stalledWatchers},
		{"large puts at once", (*greed).largePuts},
		{"streams and watchers", (*greed).streamsAndWatchers},
	} {
		t.Run(c.name, func(t *testing.T) {
			cluster := testbed.New(t, testbed.Options{})
			m := cluster.Members[0]
			m.Env = append(m.Env, fmt.Sprintf("GOMEMLIMIT=%dMiB", limitMiB))
			cluster.Start()
			ctx, cancel := context.WithCancel(t.Context())
			g := &greed{T: t, ctx: ctx, member: m, kv: pb.NewKVClient(m.Conn())}
			defer g.load.Wait()
			defer cancel()

			g.fill("polite/", 20, 50<<10)
			alone := g.bePolite(sized(0, time.Second))
			c.run(g)
			beside := g.bePolite(sized(500*time.Millisecond, 10*time.Second))
			peak := g.peakResidentMiB()
			t.Logf("peak resident %d MiB; a polite client's p99 is %v, and %v alone", peak, beside, alone)
			if peak >= maxResidentMiB {
				t.Errorf("the member reached %d MiB", peak)
			}
		})
	}
}

func (g *greed) must(err error) {
	g.Helper()
	if err != nil {
		g.Fatal(err)
	}
}

func (g *greed) peakResidentMiB() int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", g.member.PID()))
	g.must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, err = fmt.Sscan(rest, &kib)
	g.must(err)
	return kib >> 10
}

// bePolite puts, hears the event, gets and lists, one call at a time and on a
// connection of its own. No call may fail. It returns their p99.
func (g *greed) bePolite(duration time.Duration) time.Duration {
	conn := g.member.Conn()
	kv := pb.NewKVClient(conn)
	key := []byte("polite")
	events := g.watch(conn, &pb.WatchCreateRequest{Key: key})
	var took []time.Duration
	var start time.Time
	done := func(_ any, err error) {
		g.Helper()
		g.must(err)
		took = append(took, time.Since(start))
		start = time.Now()
	}
	for end := time.Now().Add(duration); len(took) == 0 || time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		start = time.Now()
		done(kv.Put(g.ctx, &pb.PutRequest{Key: key}))
		done(events.Recv())
		done(kv.Range(g.ctx, &pb.RangeRequest{Key: key}))
		done(kv.Range(g.ctx, under("polite/")))
	}
	slices.Sort(took)
	return took[len(took)*99/100].Round(100 * time.Microsecond)
}

func under(prefix string) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix))}
}

// noise returns bytes that do not compress.
func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func (g *greed) fill(prefix string, keys, valueBytes int) {
	perTxn := min(max(1<<20/valueBytes, 1), 128)
	values := noise(perTxn * valueBytes)
	for from := 0; from < keys; from += perTxn {
		txn := &pb.TxnRequest{}
		for i := range min(perTxn, keys-from) {
			put := &pb.PutRequest{Key: fmt.Appendf(nil, "%s%06d", prefix, from+i), Value: values[i*valueBytes:][:valueBytes]}
			txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}})
		}
		_, err := g.kv.Txn(g.ctx, txn)
		g.must(err)
	}
}

// deafConn has a fixed window, so that the member must hold what is not read.
func (g *greed) deafConn() *grpc.ClientConn {
	return g.member.Conn(grpc.WithStaticStreamWindowSize(64 << 10))
}

// unread makes calls whose responses it never reads.
func (g *greed) unread(conn *grpc.ClientConn, calls int, method string, request proto.Message, options ...grpc.CallOption) grpc.ClientStream {
	var stream grpc.ClientStream
	for range calls {
		var err error
		stream, err = conn.NewStream(g.ctx, &grpc.StreamDesc{ServerStreams: true}, method, options...)
		if err == nil {
			_ = stream.SendMsg(request) // The member may have ended the connection.
		}
	}
	return stream
}

func (g *greed) watch(conn *grpc.ClientConn, create *pb.WatchCreateRequest) pb.Watch_WatchClient {
	stream, err := pb.NewWatchClient(conn).Watch(g.ctx)
	g.must(err)
	g.must(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	created, err := stream.Recv()
	g.must(err)
	if created.Canceled {
		g.Fatal(created.CancelReason)
	}
	return stream
}

// inParallel makes calls from many goroutines, and does not wait for them.
func (g *greed) inParallel(callers, callsEach int, call func() error) {
	for range callers {
		g.load.Go(func() {
			for i := 0; i < callsEach && g.ctx.Err() == nil; i++ {
				if err := call(); err != nil && g.ctx.Err() == nil && !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
					g.Errorf("a call failed: %v", err)
					return
				}
			}
		})
	}
}

func (g *greed) unreadLists(mebibytes int, options ...grpc.CallOption) {
	g.fill("list/", sized(2, mebibytes)<<10, 1<<10)
	g.unread(g.deafConn(), sized(120, 60), pb.KV_Range_FullMethodName, under("list/"), options...)
}

// unreadSmallRanges reads under 64 KiB at a time.
func (g *greed) unreadSmallRanges() {
	g.fill("small/", 7, 8000)
	conn := g.member.Conn(grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		c, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		return &goingDeaf{Conn: c}, err
	}))
	g.load.Go(func() { g.unread(conn, sized(4000, 15_000), pb.KV_Range_FullMethodName, under("small/")) })
}

// goingDeaf is a connection that reads a little, and then throws away whatever
// comes, so that its client never opens a window again.
type goingDeaf struct {
	net.Conn
	read int
}

func (c *goingDeaf) Read(p []byte) (int, error) {
	if c.read > 16<<10 {
		_, err := io.Copy(io.Discard, c.Conn)
		return 0, cmp.Or(err, io.EOF)
	}
	n, err := c.Conn.Read(p)
	c.read += n
	return n, err
}

func (g *greed) unreadLeaseLists() {
	leases := pb.NewLeaseClient(g.member.Conn())
	g.inParallel(200, sized(40, 1000), func() error {
		_, err := leases.LeaseGrant(g.ctx, &pb.LeaseGrantRequest{TTL: 3600})
		return err
	})
	g.load.Wait()
	g.unread(g.deafConn(), scaled(500), pb.Lease_LeaseLeases_FullMethodName, &pb.LeaseLeasesRequest{})
}

func (g *greed) unreadPreviousValues() {
	conn := g.deafConn()
	for i := range scaled(100) {
		prefix := fmt.Sprintf("previous/%03d/", i)
		g.fill(prefix, 1<<10, sized(2, 8)<<10)
		r := under(prefix)
		g.unread(conn, 1, pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, PrevKv: true})
	}
}

func (g *greed) unreadJSON() {
	g.fill("list/", sized(8, 10)<<10, 1<<10)
	body := `{"success":[{"request_range":{"key":"bGlzdC8=","range_end":"bGlzdDA="}}]}`
	for range sized(20, 60) {
		conn, err := net.Dial("tcp", strings.TrimPrefix(g.member.ClientURL, "http://"))
		g.must(err)
		g.Cleanup(func() { _ = conn.Close() })
		_, err = fmt.Fprintf(conn, "POST /v3/kv/txn HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
		g.must(err)
	}
}

func (g *greed) stalledRangeStreams() {
	conn := g.deafConn()
	keys := scaled(98 << 10 / 4)
	g.fill("stream/", keys, 4<<10)
	for range sized(4, 12) {
		_, err := g.unread(conn, 1, pb.KV_RangeStream_FullMethodName, under("stream/")).Header()
		g.must(err)
		g.fill("stream/", keys, 4<<10)
	}
}

func (g *greed) stalledWatchers() {
	g.fill("doomed/", scaled(50_000), 1<<10)
	r := under("doomed/")
	conn := g.deafConn()
	for range sized(80, 40) {
		g.watch(conn, &pb.WatchCreateRequest{Key: r.Key, RangeEnd: r.RangeEnd, PrevKv: true})
	}
	_, err := g.kv.DeleteRange(g.ctx, &pb.DeleteRangeRequest{Key: r.Key, RangeEnd: r.RangeEnd})
	g.must(err)
}

func (g *greed) largePuts() {
	value := noise(1e6)
	kv := pb.NewKVClient(g.member.Conn())
	g.inParallel(sized(200, 1000), sized(1, 3), func() error {
		_, err := kv.Put(g.ctx, &pb.PutRequest{Key: []byte("large"), Value: value})
		return err
	})
}

// streamsAndWatchers opens both until it is refused, and reads nothing more.
func (g *greed) streamsAndWatchers() {
	conn := g.deafConn()
	for i := 0; ; i++ {
		stream, err := pb.NewWatchClient(conn).Watch(g.ctx)
		g.must(err)
		for j := range 40 {
			create := &pb.WatchCreateRequest{Key: fmt.Appendf(nil, "quiet/%d/%d", i, j)}
			_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
		}
		if _, err := stream.Recv(); errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
			return
		}
	}
}
