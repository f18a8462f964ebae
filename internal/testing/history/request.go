package history

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

// Txn returns the request for a Swap.
func (op *Op) Txn() *pb.TxnRequest {
	return &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: []byte(op.Key), Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: op.Expect}}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: op.Put()}}},
	}
}

// Put returns the request for a Put.
func (op *Op) Put() *pb.PutRequest {
	return &pb.PutRequest{Key: []byte(op.Key), Value: []byte(op.Value)}
}

// Wrote records the answer to a Put or a Swap.
func (op *Op) Wrote(revision int64, succeeded bool) {
	op.Revision = revision
	if succeeded {
		op.ModRevision = revision
	}
}

// Read records the answer to a Get.
func (op *Op) Read(revision int64, r *pb.RangeResponse) {
	op.Revision = revision
	for _, kv := range r.GetKvs() {
		op.Value = string(kv.GetValue())
		op.ModRevision = kv.GetModRevision()
	}
}
