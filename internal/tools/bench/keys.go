package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	keyPrefix    = "/bench/"
	keysEnd      = "/bench0"
	leasedPrefix = "/leased/"
	// txnPuts is etcd's default limit on the operations in a transaction.
	txnPuts  = 128
	pageKeys = 500
)

// key returns the name of the ith key. Names sort as their numbers do.
func key(i int) []byte {
	name := []byte(keyPrefix + "000000000")
	for at := len(name) - 1; i > 0; at-- {
		name[at] += byte(i % 10)
		i /= 10
	}
	return name
}

func putOp(put *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}
}

// putAll makes n puts, many to a transaction, and returns the revision of each
// transaction.
func (r *run) putAll(ctx context.Context, n int, put func(i int) *pb.PutRequest) ([]int64, error) {
	leader, err := r.cluster.Leader(ctx)
	if err != nil {
		return nil, err
	}
	kv := pb.NewKVClient(r.conn(leader))
	revisions := make([]int64, (n+txnPuts-1)/txnPuts)
	return revisions, forEach(ctx, 8, len(revisions), func(ctx context.Context, _, batch int) error {
		txn := &pb.TxnRequest{}
		for i := batch * txnPuts; i < min(n, (batch+1)*txnPuts); i++ {
			txn.Success = append(txn.Success, putOp(put(i)))
		}
		resp, err := kv.Txn(ctx, txn)
		for errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) { // It has changed nothing.
			_ = load.Sleep(ctx, 100*time.Millisecond)
			resp, err = kv.Txn(ctx, txn)
		}
		if err != nil {
			return fmt.Errorf("loading keys: %w", err)
		}
		revisions[batch] = resp.Header.GetRevision()
		return nil
	})
}

// preload writes the keys 0 to n-1 and waits until every member has them. It
// returns what putAll does.
func (r *run) preload(ctx context.Context, n, valueBytes int) ([]int64, error) {
	revisions, err := r.putAll(ctx, n, func(i int) *pb.PutRequest { return &pb.PutRequest{Key: key(i), Value: load.Noise(valueBytes)} })
	if err != nil {
		return nil, err
	}
	return revisions, r.cluster.WaitHealthy(ctx) // The health check is a linearizable read.
}

// overwrite puts a new value under one of the first n keys.
func (r *run) overwrite(n, valueBytes int) operation {
	requests := sync.Pool{New: func() any { return &pb.PutRequest{Value: make([]byte, valueBytes)} }}
	return func(ctx context.Context, client int) error {
		put := requests.Get().(*pb.PutRequest)
		defer requests.Put(put)
		put.Key = key(rand.IntN(n))
		load.Refill(put.Value)
		return r.conn(client).Invoke(ctx, pb.KV_Put_FullMethodName, put, discard)
	}
}

// getKey reads a key that was loaded, linearizably.
func getKey(ctx context.Context, conn *grpc.ClientConn, i int) error {
	var found bool
	err := conn.Invoke(ctx, pb.KV_Range_FullMethodName, &pb.RangeRequest{Key: key(i)},
		scanner(func(message []byte) { found = len(field(message, fieldKVs, fieldValue)) > 0 }))
	if err == nil && !found {
		return errors.New("a key that was loaded is missing")
	}
	return err
}

// page reads a page of the n keys, starting at the given one, and returns the
// store's revision. Like Kubernetes, it asks for all the rest, with a limit.
func (r *run) page(ctx context.Context, client, from, n int, revision int64) (int64, error) {
	var got int
	var current uint64
	req := &pb.RangeRequest{Key: key(from), RangeEnd: []byte(keysEnd), Limit: pageKeys, Revision: revision}
	err := r.conn(client).Invoke(ctx, pb.KV_Range_FullMethodName, req, scanner(func(message []byte) {
		eachField(message, fieldKVs, func([]byte) { got++ })
		current, _ = protowire.ConsumeVarint(field(message, fieldHeader, fieldRevision))
	}))
	if want := min(pageKeys, n-from); err == nil && (got != want || current == 0) {
		err = fmt.Errorf("a page has %d keys at revision %d, want %d keys", got, current, want)
	}
	return int64(current), err
}
