package api

import (
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// BenchmarkCalls shows what the commonest calls allocate, in client and member together.
func BenchmarkCalls(b *testing.B) {
	s := start(b, Options{})
	s.fill(100, 256)
	key := []byte("k000")
	for name, call := range map[string]func(){
		"put":  func() { must(s.Put(s.ctx, &pb.PutRequest{Key: key, Value: key})) },
		"get":  func() { must(s.Range(s.ctx, &pb.RangeRequest{Key: key})) },
		"list": func() { must(s.Range(s.ctx, allKeys())) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			b.SetParallelism(16)
			b.RunParallel(func(calls *testing.PB) {
				for calls.Next() {
					call()
				}
			})
		})
	}
}
