package bench

import (
	"context"
	"errors"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	manyClients     = 256
	listClients     = 16
	pacedClients    = 64
	writesPerSecond = 1000
	smallValue      = 256
)

// keyCount gives each client at least one key of its own.
func (r *run) keyCount() int { return max(r.scaled(100_000), manyClients) }

// onKeys loads the keys, and measures clients that repeat op.
func (r *run) onKeys(ctx context.Context, clients int, op operation) ([]figure, error) {
	if _, err := r.preload(ctx, r.keyCount(), smallValue); err != nil {
		return nil, err
	}
	g := newGenerator(ctx)
	g.repeat(clients, op)
	return r.throughput(ctx, g)
}

// alone measures one client. It goes to the leader, or else the result would
// depend on who won the election.
func (r *run) alone(ctx context.Context, op operation) ([]figure, error) {
	leader, err := r.cluster.Leader(ctx)
	if err != nil {
		return nil, err
	}
	return r.onKeys(ctx, 1, func(ctx context.Context, _ int) error { return op(ctx, leader) })
}

func (r *run) put(ctx context.Context) ([]figure, error) {
	return r.onKeys(ctx, manyClients, r.overwrite(r.keyCount(), smallValue))
}

func (r *run) putAlone(ctx context.Context) ([]figure, error) {
	return r.alone(ctx, r.overwrite(r.keyCount(), smallValue))
}

func (r *run) get(ctx context.Context) ([]figure, error) {
	return r.onKeys(ctx, manyClients, r.getAny)
}

func (r *run) getAlone(ctx context.Context) ([]figure, error) { return r.alone(ctx, r.getAny) }

func (r *run) getAny(ctx context.Context, client int) error {
	return getKey(ctx, r.conn(client), rand.IntN(r.keyCount()))
}

// compareAndSwap updates keys as Kubernetes does. No two clients share a key,
// so every comparison should hold.
func (r *run) compareAndSwap(ctx context.Context) ([]figure, error) {
	loadedAt, err := r.preload(ctx, r.keyCount(), smallValue)
	if err != nil {
		return nil, err
	}
	modified := make([]int64, r.keyCount())
	for i := range modified {
		modified[i] = loadedAt[i/txnPuts]
	}
	var swaps [manyClients]func([]byte, int64) *pb.TxnRequest
	for client := range swaps {
		swaps[client] = newSwap()
	}
	g := newGenerator(ctx)
	g.repeat(manyClients, func(ctx context.Context, client int) error {
		i := rand.IntN(len(modified)/manyClients)*manyClients + client
		var revision uint64
		err := r.conn(client).Invoke(ctx, pb.KV_Txn_FullMethodName, swaps[client](key(i), modified[i]), scanner(func(message []byte) {
			if field(message, fieldSucceeded) != nil {
				revision, _ = protowire.ConsumeVarint(field(message, fieldHeader, fieldRevision))
			}
		}))
		if err != nil {
			return err
		}
		if revision == 0 {
			return errors.New("a comparison failed")
		}
		modified[i] = int64(revision)
		return nil
	})
	return r.throughput(ctx, g)
}

// newSwap returns a function that fills in one transaction anew at each call.
func newSwap() func(name []byte, modified int64) *pb.TxnRequest {
	expected := &pb.Compare_ModRevision{}
	put := &pb.PutRequest{Value: make([]byte, 2048)}
	read := &pb.RangeRequest{}
	txn := &pb.TxnRequest{
		Compare: []*pb.Compare{{Target: pb.Compare_MOD, TargetUnion: expected}},
		Success: []*pb.RequestOp{putOp(put)},
		Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: read}}},
	}
	return func(name []byte, modified int64) *pb.TxnRequest {
		txn.Compare[0].Key = name
		put.Key = name
		read.Key = name
		expected.ModRevision = modified
		load.Refill(put.Value)
		return txn
	}
}

// listPage reads each client's next page. Clients start evenly spread over the
// keys, so that even a short run sees early and late pages alike.
func (r *run) listPage() operation {
	n := r.keyCount()
	var next [listClients]int
	var revision [listClients]int64
	for client := range next {
		next[client] = client * n / listClients / pageKeys * pageKeys
	}
	return func(ctx context.Context, client int) error {
		current, err := r.page(ctx, client, next[client], n, revision[client])
		if err != nil {
			return err
		}
		if revision[client] == 0 {
			revision[client] = current
		}
		next[client] += pageKeys
		if next[client] >= n {
			next[client] = 0
			revision[client] = 0
		}
		return nil
	}
}

func (r *run) list(ctx context.Context) ([]figure, error) {
	return r.onKeys(ctx, listClients, r.listPage())
}

func (r *run) listDuringWrites(ctx context.Context) ([]figure, error) {
	if _, err := r.preload(ctx, r.keyCount(), smallValue); err != nil {
		return nil, err
	}
	writes := newGenerator(ctx)
	defer writes.stop()
	writes.pace(pacedClients, writesPerSecond, r.overwrite(r.keyCount(), smallValue))
	lists := newGenerator(ctx)
	lists.repeat(listClients, r.listPage())
	figures, err := r.throughput(ctx, lists)
	return figures, errors.Join(err, writes.tally.Load().err())
}
