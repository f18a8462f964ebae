package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	// The large list is all of these keys: 5 MiB.
	listedKeys       = 1280
	listedValueBytes = 4 << 10

	politeTimeout   = 5 * time.Second
	neighbourPrefix = "/neighbour/"
	neighbourKeys   = 16
)

// A neighbour starts to misbehave on a connection of its own, until g stops.
type neighbour func(g *generator, conn *grpc.ClientConn) error

func neighbourScenarios() []Scenario {
	beside := func(name, about string, n neighbour) Scenario {
		return Scenario{
			Name: name, Group: "neighbours", About: about, measure: n.measure,
			members: []int{1}, rounds: 1, duration: 7 * time.Second, flags: []string{largeQuotaFlag},
		}
	}
	return []Scenario{
		beside("flood-large", "A polite client, alone and beside one that keeps 100 puts of 1 MiB in flight", flood(100, 1<<20)),
		beside("flood-small", "The same beside 4,000 puts of 256 B in flight", flood(4000, smallValue)),
		beside("unread-lists", "The same beside 60 lists of 5 MiB that are never read", hoardLists),
		beside("unread-watches", "The same beside 40 watches that are never read, of 100 puts of 64 KiB a second", stallWatches),
	}
}

// measure runs the polite client alone, and then beside the neighbour.
func (n neighbour) measure(r *run, ctx context.Context) ([]figure, error) {
	if _, err := r.preload(ctx, listedKeys, listedValueBytes); err != nil {
		return nil, err
	}
	// With gRPC's least window, what the neighbour leaves unread stays in the server.
	conn, err := dial(r.cluster.Members[0].ClientURL, r.tls, grpc.WithStaticStreamWindowSize(64<<10))
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	calls := r.politeCalls()
	alone := offerEach(ctx, calls, r.duration/2)
	g := newGenerator(ctx)
	defer g.stop()
	if err := n(g, conn); err != nil {
		return nil, err
	}
	_ = load.Sleep(ctx, r.duration/7) // An interruption ends the next step too.
	beside := offerEach(ctx, calls, r.duration)

	var figures []figure
	for i, call := range calls {
		figures = append(figures,
			figure{call.name + " p99 alone, ms", alone[i].p99()},
			figure{call.name + " p99 beside, ms", beside[i].p99()},
			figure{call.name + "s failed alone", float64(alone[i].failures.Load())},
			figure{call.name + "s failed beside", float64(beside[i].failures.Load())},
		)
	}
	_, peak, err := r.memory()
	return append(figures,
		figure{"neighbour's puts that succeeded", float64(g.tally.Load().latency.count())},
		figure{"peak resident, MiB", mebibytes(peak)},
	), errors.Join(err, ctx.Err())
}

type politeCall struct {
	name      string
	perSecond float64
	op        operation
}

// politeCalls lists what the polite client sends, all on one connection.
func (r *run) politeCalls() []politeCall {
	conn := r.conn(0)
	return []politeCall{
		{"put", 50, func(ctx context.Context, _ int) error {
			return conn.Invoke(ctx, pb.KV_Put_FullMethodName, &pb.PutRequest{Key: []byte("/polite"), Value: load.Noise(smallValue)}, discard)
		}},
		{"grant", 50, func(ctx context.Context, _ int) error {
			_, err := r.grant(ctx, 0, lastingTTL)
			return err
		}},
		{"get", 50, func(ctx context.Context, turn int) error { return getKey(ctx, conn, turn%listedKeys) }},
		{"list", 4, func(ctx context.Context, _ int) error {
			return conn.Invoke(ctx, pb.KV_Range_FullMethodName, largeList(), discard)
		}},
	}
}

func largeList() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(keyPrefix), RangeEnd: []byte(keysEnd)}
}

// offerEach makes each call at its rate for d, and returns their tallies once all are answered.
func offerEach(ctx context.Context, calls []politeCall, d time.Duration) []*tally {
	tallies := make([]*tally, len(calls))
	var callers sync.WaitGroup
	for i, call := range calls {
		callers.Go(func() {
			g := newGenerator(ctx)
			g.offer(call.perSecond, within(politeTimeout, call.op))
			_ = load.Sleep(ctx, d) // The caller sees an interruption.
			tallies[i] = g.drain()
		})
	}
	callers.Wait()
	return tallies
}

func neighbourPut(conn *grpc.ClientConn, valueBytes int) operation {
	value := load.Noise(valueBytes)
	return func(ctx context.Context, client int) error {
		put := &pb.PutRequest{Key: fmt.Appendf(nil, "%s%d", neighbourPrefix, client%neighbourKeys), Value: value}
		return conn.Invoke(ctx, pb.KV_Put_FullMethodName, put, discard)
	}
}

func flood(inFlight, valueBytes int) neighbour {
	return func(g *generator, conn *grpc.ClientConn) error {
		g.repeat(inFlight, neighbourPut(conn, valueBytes))
		return nil
	}
}

func hoardLists(g *generator, conn *grpc.ClientConn) error {
	return sendAndNeverRead(g.ctx, conn, 60, pb.KV_Range_FullMethodName, &grpc.StreamDesc{}, largeList())
}

func stallWatches(g *generator, conn *grpc.ClientConn) error {
	create := &pb.WatchCreateRequest{Key: []byte(neighbourPrefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(neighbourPrefix)), PrevKv: true}
	request := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
	g.pace(pacedClients, 100, neighbourPut(conn, 64<<10))
	return sendAndNeverRead(g.ctx, conn, 40, pb.Watch_Watch_FullMethodName, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, request)
}

// sendAndNeverRead starts n calls, which stay open until ctx ends or the server ends them.
func sendAndNeverRead(ctx context.Context, conn *grpc.ClientConn, n int, method string, kind *grpc.StreamDesc, request any) error {
	for range n {
		stream, err := conn.NewStream(ctx, kind, method)
		if err != nil {
			return err
		}
		// EOF means that the server has ended the call, which is its right.
		if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	return nil
}
