package move

import (
	"encoding/binary"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// HeaderOf returns the header of one of etcd's responses.
func HeaderOf(response proto.Message) *pb.ResponseHeader {
	if r, ok := response.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return r.GetHeader()
	}
	return nil
}

// changesKeys reports whether a put, a deletion or a transaction made a revision.
func changesKeys(response proto.Message) bool {
	switch r := response.(type) {
	case *pb.PutResponse:
		return r != nil
	case *pb.DeleteRangeResponse:
		return r.GetDeleted() > 0
	case *pb.TxnResponse:
		return slices.ContainsFunc(r.GetResponses(), func(op *pb.ResponseOp) bool {
			return changesKeys(op.GetResponsePut()) || changesKeys(op.GetResponseDeleteRange()) || changesKeys(op.GetResponseTxn())
		})
	}
	return false
}

// FormatFenceBase returns the value of StandbyMetadata.
func FormatFenceBase(base uint64) string { return string(binary.BigEndian.AppendUint64(nil, base)) }

func parseFenceBase(value string) (base uint64, ok bool) {
	if len(value) != 8 {
		return 0, false
	}
	return binary.BigEndian.Uint64([]byte(value)), true
}
