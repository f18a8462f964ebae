package faults_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// With so small a cache the reads go to the files that are being rewritten.
func TestOnlyCancelledRequestsFailDuringMaintenance(t *testing.T) {
	t.Parallel()
	s, stop := newStrain(t, "--cache-bytes=1048576")
	defer stop()
	s.fill(sized(2000, 1_000_000))
	s.write(4)
	everything := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("key/"), RangeEnd: []byte("key0"), Limit: 2000}}}
	s.callers(4, func(kv pb.KVClient, _ int) error {
		ctx, cancel := context.WithCancel(s.ctx)
		defer time.AfterFunc(rand.N(20*time.Millisecond), cancel).Stop()
		defer cancel()
		_, err := kv.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{everything, everything}})
		if status.Code(err) == codes.Canceled {
			return nil
		}
		return err
	})
	for _, m := range s.cluster.Members {
		m.Pause()
		time.Sleep(200 * time.Millisecond)
		m.Resume()
		_, err := m.Client().Compact(testbed.Context(t), m.Status().Header.Revision, clientv3.WithCompactPhysical())
		if !errors.Is(err, rpctypes.ErrCompacted) {
			s.must(err)
		}
		began, before := time.Now(), s.served.Load()
		_, err = m.Client().Defragment(testbed.Context(t), m.ClientURL)
		s.must(err)
		t.Logf("%d calls were answered during a defragmentation of %v", s.served.Load()-before, time.Since(began))
		s.await("calls", &s.served, before+100)
	}
}
