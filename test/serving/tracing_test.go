package serving_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	otlp "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func tracingFlags(address string, perMillion int) []string {
	return []string{
		"--enable-distributed-tracing", "--distributed-tracing-address=" + address,
		"--distributed-tracing-sampling-rate=" + strconv.Itoa(perMillion),
		"--distributed-tracing-service-name=store", "--distributed-tracing-instance-id=one",
	}
}

// receiver is an OTLP collector. It answers nothing until resumed is closed.
type receiver struct {
	otlp.UnimplementedTraceServiceServer
	resumed chan struct{}
	called  atomic.Bool

	mu    sync.Mutex
	spans map[string]string // by trace ID: "service instance name parent"
}

func startReceiver(t *testing.T, address string) *receiver {
	r := &receiver{resumed: make(chan struct{}), spans: map[string]string{}}
	server, listener := grpc.NewServer(), must(net.Listen("tcp", address))
	otlp.RegisterTraceServiceServer(server, r)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return r
}

func (r *receiver) Export(ctx context.Context, request *otlp.ExportTraceServiceRequest) (*otlp.ExportTraceServiceResponse, error) {
	r.called.Store(true)
	select {
	case <-r.resumed:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, source := range request.ResourceSpans {
		identity := map[string]string{}
		for _, attribute := range source.Resource.Attributes {
			identity[attribute.Key] = attribute.Value.GetStringValue()
		}
		for _, scope := range source.ScopeSpans {
			for _, span := range scope.Spans {
				r.spans[hex.EncodeToString(span.TraceId)] = fmt.Sprintf("%s %s %s %x",
					identity["service.name"], identity["service.instance.id"], span.Name, span.ParentSpanId)
			}
		}
	}
	return &otlp.ExportTraceServiceResponse{}, nil
}

func TestSpansJoinTheCallersTrace(t *testing.T) {
	t.Parallel()
	address := testbed.Addr(t)
	r := startReceiver(t, address)
	close(r.resumed)
	m := startOne(t, tracingFlags(address, 0)...)

	const grpcTrace, jsonTrace, parent = "0123456789abcdef0123456789abcdef", "fedcba9876543210fedcba9876543210", "00000000000000aa"
	put(t, m.Client(), "k", "outside any trace")
	ctx := metadata.AppendToOutgoingContext(testbed.Context(t), "traceparent", "00-"+grpcTrace+"-"+parent+"-01")
	if _, err := pb.NewKVClient(m.Conn()).Put(ctx, &pb.PutRequest{Key: []byte("k")}); err != nil {
		t.Fatal(err)
	}
	webOf(t, m.ClientURL).post("/v3/kv/range", `{"key":"aw=="}`, "Traceparent", "00-"+jsonTrace+"-"+parent+"-01").want(t, 200, "")

	want := fmt.Sprint(map[string]string{
		grpcTrace: "store one etcdserverpb.KV/Put " + parent,
		jsonTrace: "store one etcdserverpb.KV/Range " + parent,
	})
	testbed.Eventually(t, "the two sampled spans", func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if got := fmt.Sprint(r.spans); got != want {
			return fmt.Errorf("got %s, want %s", got, want)
		}
		return nil
	})
}

// liveHeap returns the bytes that a collection leaves in the server's heap.
func liveHeap(m *testbed.Member) int {
	m.Get("/debug/pprof/heap?gc=1") // pools take two collections to empty
	_, profile := m.Get("/debug/pprof/heap?gc=1&debug=1")
	return must(strconv.Atoi(regexp.MustCompile(`# HeapAlloc = (\d+)`).FindStringSubmatch(profile)[1]))
}

func TestTracingMemoryIsFlatWhateverTheCollectorDoes(t *testing.T) {
	t.Parallel()
	address := testbed.Addr(t)
	m := startOne(t, append(tracingFlags(address, 1_000_000), "--enable-pprof")...)
	conn := m.Conn()
	// Each round makes more spans than the queue holds, over 6 MB if
	// kept, and as many messages on one stream that stays open throughout.
	const callers, calls, slack = 16, 320, 3 << 20
	stream := must(pb.NewWatchClient(conn).Watch(t.Context()))
	round := func() {
		ctx := testbed.Context(t)
		var group sync.WaitGroup
		for range callers {
			group.Go(func() {
				for range calls {
					if _, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("k"), Serializable: true}); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		for range callers * calls {
			if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: 9}}}); err != nil {
				t.Error(err)
				break
			}
		}
		group.Wait()
	}
	grownBy := func(collector string, base, allowed int) {
		t.Helper()
		growth := liveHeap(m) - base
		t.Logf("collector %s: heap grew by %d bytes", collector, growth)
		if growth > allowed {
			t.Errorf("collector %s: that is more than %d", collector, allowed)
		}
	}
	const fullQueue = 6 << 20
	round()
	awaitMetric(t, m, "tenure_tracing_spans_dropped_total", positive)
	base := liveHeap(m)
	round()
	grownBy("absent", base, slack)

	r := startReceiver(t, address)
	testbed.Eventually(t, "the member to find the collector", func() error {
		if _, err := pb.NewMaintenanceClient(conn).Status(t.Context(), &pb.StatusRequest{}); err != nil || r.called.Load() {
			return err
		}
		return errors.New("it has sent nothing")
	})
	round()
	round()
	grownBy("stalled", base, fullQueue+slack)

	close(r.resumed)
	round()
	awaitMetric(t, m, "tenure_tracing_spans_exported_total", positive)
	awaitMetric(t, m, "tenure_tracing_queue_spans", func(n float64) bool { return n == 0 })
	grownBy("healthy", base, slack)
}
