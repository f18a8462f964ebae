package doctor

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// keyspace serves ranges from a sorted slice, and counts what they cost.
type keyspace struct {
	kvs             []*mvccpb.KeyValue
	requests, bytes int
}

// fill adds n entries of the given size, which must sort after those it has.
func (k *keyspace) fill(format string, n, size int) {
	value := make([]byte, size)
	for i := range n {
		key := fmt.Appendf(nil, format, i)
		k.kvs = append(k.kvs, &mvccpb.KeyValue{Key: key, Value: value[len(key):]})
	}
}

func (k *keyspace) read(_ context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	find := func(key []byte) int {
		i, _ := slices.BinarySearchFunc(k.kvs, key, func(kv *mvccpb.KeyValue, key []byte) int { return bytes.Compare(kv.Key, key) })
		return i
	}
	kvs := k.kvs[find(r.Key):]
	if !bytes.Equal(r.RangeEnd, []byte{0}) {
		kvs = k.kvs[find(r.Key):find(r.RangeEnd)]
	}
	resp := &pb.RangeResponse{Count: int64(len(kvs))}
	if k.requests++; !r.CountOnly {
		resp.Kvs, resp.More = kvs[:min(r.Limit, resp.Count)], resp.Count > r.Limit
	}
	for _, kv := range resp.Kvs {
		k.bytes += len(kv.Key) + len(kv.Value)
	}
	return resp, nil
}

func TestLargePrefixesAreCountedExactlyAndOnlySampled(t *testing.T) {
	var k keyspace
	k.fill("/registry/events/ns/%06d", 50_000, 100)
	k.fill("/registry/pods/%04d", 1000, 1<<20)
	k.fill("/registry/x%d", 2, 30)
	k.fill("plain%d", 3, 10)
	got := surveyPrefixes(t.Context(), k.read, 2)
	want := []Prefix{
		{"/registry/pods/", 1000, 1000 << 20, true},
		{"/registry/events/", 50_000, 5_000_000, true},
		{"/registry/", 2, 60, false},
		{"", 3, 30, false},
	}
	if !slices.Equal(got.Top, want) || got.Surveyed != got.Keys {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if k.requests > 30 || k.bytes > 16<<20 {
		t.Errorf("the survey took %d requests and %d bytes", k.requests, k.bytes)
	}
}

func TestSurveyStopsAtItsBudgetAndSaysSo(t *testing.T) {
	for _, size := range []int{20, 100 << 10} {
		var k keyspace
		k.fill("/%06d/key", 120_000, size)
		got := surveyPrefixes(t.Context(), k.read, 2)
		if got.Keys != 120_000 || got.Surveyed >= got.Keys || k.requests > surveyRequests || k.bytes > surveyBytes+2*pageBytes {
			t.Errorf("surveyed %d of %d keys in %d requests and %d bytes", got.Surveyed, got.Keys, k.requests, k.bytes)
		}
	}
}
