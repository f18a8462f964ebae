package api

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// logLines hands each line to the test that waits for it.
type logLines chan []byte

func (l logLines) Write(line []byte) (int, error) {
	l <- bytes.Clone(line)
	return len(line), nil
}

func TestSlowCallIsLoggedWithoutItsValue(t *testing.T) {
	lines := make(logLines, 1)
	s := serve(t, Options{SlowRequest: time.Nanosecond, Logger: slog.New(slog.NewTextHandler(lines, nil))})
	must(s.Put(s.ctx, &pb.PutRequest{Key: []byte("password"), Value: []byte("secret")}))
	if line := string(<-lines); !strings.Contains(line, "KV/Put") || !strings.Contains(line, "key=password") || strings.Contains(line, "secret") {
		t.Error(line)
	}
}

func TestCallsAreCountedUnderEtcdsLabels(t *testing.T) {
	registry := prometheus.NewRegistry()
	s := serve(t, Options{Metrics: registry})
	s.fill(2, 100)
	_, err := s.Put(s.ctx, &pb.PutRequest{})
	s.wantError(err, rpctypes.ErrGRPCEmptyKey)
	got := map[string]float64{}
	for _, family := range must(registry.Gather()) {
		for _, m := range family.Metric {
			name := family.GetName()
			for _, label := range m.Label {
				name += " " + label.GetValue()
			}
			got[name] = m.GetCounter().GetValue()
		}
	}
	for name, want := range map[string]float64{
		"grpc_server_started_total Put etcdserverpb.KV unary":                 3,
		"grpc_server_started_total Watch etcdserverpb.Watch bidi_stream":      0,
		"grpc_server_handled_total OK Put etcdserverpb.KV unary":              2,
		"grpc_server_handled_total InvalidArgument Put etcdserverpb.KV unary": 1,
		"etcd_network_client_grpc_received_bytes_total":                       216,
	} {
		if value, ok := got[name]; !ok || value != want {
			t.Errorf("%s is %v (present: %v), want %v", name, value, ok, want)
		}
	}
}

func TestLosingTheLeaderEndsOnlyWhatRequiresOne(t *testing.T) {
	s := serve(t, Options{Cluster: ClusterOptions{SkipQuorumChecks: true}})
	requiring := metadata.AppendToOutgoingContext(s.ctx, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	strict, patient := must(s.Watch(requiring)), must(s.Watch(s.ctx))
	create(strict, &pb.WatchCreateRequest{})
	// A second voter that never starts takes away the quorum.
	must(pb.NewClusterClient(s.conn).MemberAdd(s.ctx, &pb.MemberAddRequest{PeerURLs: []string{"http://" + s.addr}}))

	_, err := strict.Recv()
	s.wantError(err, rpctypes.ErrGRPCNoLeader)
	read := &pb.RangeRequest{Key: []byte("k"), Serializable: true}
	_, err = s.Range(requiring, read)
	s.wantError(err, rpctypes.ErrGRPCNoLeader)
	must(s.Range(s.ctx, read))
	if r := create(patient, &pb.WatchCreateRequest{}); r.Canceled {
		t.Errorf("the other stream got %v", r)
	}
}
