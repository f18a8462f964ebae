package state

import (
	"crypto/rand"
	"flag"
	"fmt"
	"runtime"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	benchKeys       = 100_000
	benchBatch      = 64
	benchCacheBytes = 256 << 20
)

var (
	withoutHistories = flag.Bool("without-histories", false, "leave the time of day out of the benchmarks' entries, so that nothing is recorded")
	benchClient      = wire.Client{User: "scheduler", Address: "10.20.30.40:54321", Agent: "grpc-go/1.79.3"}.Encode()
)

// benchKey scatters consecutive numbers over the keys.
func benchKey(i, keys int) []byte {
	return fmt.Appendf(nil, "/registry/pods/default/%08d", i*7919%keys)
}

func benchPut(i, keys, valueBytes int) *pb.PutRequest {
	value := make([]byte, valueBytes)
	_, _ = rand.Read(value)
	return &pb.PutRequest{Key: benchKey(i, keys), Value: value}
}

// loaded returns a machine on the real disk, with keys of 256 bytes.
func loaded(b *testing.B, keys int, cacheBytes int64) *rig {
	s, err := pebblestore.Open(b.TempDir(), pebblestore.Options{CacheBytes: 64 << 20})
	must(b, err)
	b.Cleanup(func() { must(b, s.Close()) })
	r := newRig(b, s, cacheBytes)
	r.after(0, wire.Raise(wire.Format2))
	if !*withoutHistories {
		r.unixMillis = 1_800_000_000_000
	}
	for i := 0; i < keys; {
		var commands []wire.Command
		for ; i < keys && len(commands) < 1000; i++ {
			commands = append(commands, encode(wire.Put, benchPut(i, keys, 256)))
		}
		r.expect(nil, commands...)
	}
	return r
}

// benchApply times one command, in batches, over a cycle of prepared ones.
func benchApply(b *testing.B, command func(i int) wire.Command) {
	r := loaded(b, benchKeys, benchCacheBytes)
	commands := make([]wire.Command, 256*benchBatch)
	for i := range commands {
		commands[i] = command(i)
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i = (i + 1) % len(commands) {
		if i%benchBatch == 0 {
			r.expect(nil, commands[i:i+benchBatch]...)
		}
	}
}

func BenchmarkApplyPut(b *testing.B) {
	benchApply(b, func(i int) wire.Command { return encode(wire.Put, benchPut(i, benchKeys, 256)) })
}

// BenchmarkApplyPutWithTTL includes the expiry of each put, a hundred batches later.
func BenchmarkApplyPutWithTTL(b *testing.B) {
	r := loaded(b, benchKeys, benchCacheBytes)
	puts := make([]wire.Command, 256*benchBatch)
	for i := range puts {
		puts[i] = from(benchClient, encode(wire.Put, benchPut(i, benchKeys, 256)))
	}
	entry := wire.Entry{ElapsedMicros: 3000, ExpiryBudget: benchBatch, UnixMillis: r.unixMillis}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		entry.Commands = append(entry.Commands, lasting(300*time.Millisecond, int64(i+1), puts[i%len(puts)]))
		if len(entry.Commands) == benchBatch {
			must(b, r.Apply(r.View().Index+1, 1, &entry, 0))
			r.commit()
			entry.Commands = entry.Commands[:0]
		}
	}
}

func BenchmarkApplyCompareAndSwap(b *testing.B) {
	benchApply(b, func(i int) wire.Command {
		r := benchPut(i, benchKeys, 2048)
		return encode(wire.Txn, &pb.TxnRequest{
			Compare: []*pb.Compare{{Key: r.Key, Target: pb.Compare_MOD, Result: pb.Compare_GREATER}},
			Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: r}}},
			Failure: []*pb.RequestOp{rangeOp(string(r.Key), 0)},
		})
	})
}

func BenchmarkApplyGrantAndRevoke(b *testing.B) {
	benchApply(b, func(i int) wire.Command {
		if i%2 == 0 {
			return from(benchClient, grant(int64(i+1), 5))
		}
		return from(benchClient, revoke(int64(i)))
	})
}

func BenchmarkApplyRenew(b *testing.B) {
	const leases = 10_000
	r := loaded(b, 0, benchCacheBytes)
	for id := range int64(leases) {
		r.expect(nil, from(benchClient, grant(id+1, 3600)))
	}
	ids := make([]int64, 0, benchBatch)
	b.ReportAllocs()
	for i := int64(0); b.Loop(); i++ {
		ids = append(ids, 1+i*7919%leases)
		if len(ids) == benchBatch {
			r.after(time.Millisecond, renew(ids...))
			ids = ids[:0]
		}
	}
}

func BenchmarkListPageOf500(b *testing.B) {
	for name, cacheBytes := range map[string]int64{"cached": benchCacheBytes, "from disk": 0} {
		b.Run(name, func(b *testing.B) {
			r := loaded(b, benchKeys, cacheBytes)
			request := &pb.RangeRequest{RangeEnd: []byte{0}, Limit: 500, Revision: r.View().KV.Revision()}
			for i := range 2000 {
				r.expect(nil, encode(wire.Put, benchPut(i, benchKeys, 256)))
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i = (i + 500) % benchKeys {
				request.Key = fmt.Appendf(nil, "/registry/pods/default/%08d", i)
				s, err := r.View().KV.Select(request)
				must(b, err)
				if page, err := s.Next(int(s.Bytes())); len(page) != 500 || s.Count != int64(benchKeys-i) {
					b.Fatalf("%d keys of %d: %v", len(page), s.Count, err)
				}
			}
		})
	}
}

func BenchmarkOpenAMillionKeys(b *testing.B) {
	const keys = 1_000_000
	s := loaded(b, keys, 0).store
	heap := func() float64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return float64(m.HeapAlloc)
	}
	before := heap()
	var r *rig
	for b.Loop() {
		r = openRig(b, s, benchCacheBytes)
	}
	b.ReportMetric((heap()-before)/keys, "heap-B/key")
	runtime.KeepAlive(r)
}
