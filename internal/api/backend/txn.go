package backend

import (
	"cmp"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// errReadOvertaken needs a revision that did not exist when the call began to be
// made, and compacted away, before the call ends. "Compacted" would wrongly say
// that the transaction had no effect.
var errReadOvertaken = status.Error(codes.DataLoss, "tenure: the transaction took effect, but a revision that it reads has been compacted since")

// Commit replicates a transaction. encoded may be nil.
func (b *Backend) Commit(ctx context.Context, r *pb.TxnRequest, encoded []byte) (*pb.TxnResponse, error) {
	if newest := mvcc.NewestNamed(r); newest > 0 {
		return b.commitAndReadPast(ctx, r, encoded, newest)
	}
	return b.commit(ctx, r, encoded)
}

func (b *Backend) commit(ctx context.Context, r *pb.TxnRequest, encoded []byte) (*pb.TxnResponse, error) {
	result, err := b.ProposeEncoded(ctx, wire.Txn, r, encoded)
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.TxnResponse)
	response.Header = b.Header(result.Revision)
	return response, nil
}

// commitAndReadPast reads the past revisions that apply leaves unread. It pins the
// store first, so that no compaction that follows the transaction can fail them.
func (b *Backend) commitAndReadPast(ctx context.Context, r *pb.TxnRequest, encoded []byte, newest int64) (*pb.TxnResponse, error) {
	upToDate := newest <= b.node.View().KV.Revision()
	view, err := b.View(ctx, upToDate)
	if err != nil {
		return nil, err
	}
	snapshot := b.node.Store().Snapshot()
	defer func() { _ = snapshot.Close() }()
	pinned := view.KV.On(snapshot)

	response, err := b.commit(ctx, r, encoded)
	if err != nil {
		return nil, err
	}
	for _, read := range mvcc.UnreadIn(r, response) {
		from := pinned
		if read.Request.Revision > pinned.Revision() {
			from = b.node.View().KV
		}
		err := cmp.Or(read.Fill(from), ctx.Err())
		if errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return nil, errReadOvertaken
		}
		if err != nil {
			return nil, err
		}
	}
	return response, nil
}
