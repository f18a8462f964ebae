package api

import (
	"bytes"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// maxTxnDepth bounds nesting whatever MaxTxnOps is. It is as deep as the
// default MaxTxnOps allows.
const maxTxnDepth = 128

var (
	errStreamSort   = status.Error(codes.Unimplemented, "RangeStream does not support custom sort orders")
	errStreamFilter = status.Error(codes.Unimplemented, "RangeStream does not support revision filters")
)

func validateRange(r *pb.RangeRequest) error {
	switch {
	case len(r.GetKey()) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.SortOrder < pb.RangeRequest_NONE || r.SortOrder > pb.RangeRequest_DESCEND,
		r.SortTarget < pb.RangeRequest_KEY || r.SortTarget > pb.RangeRequest_VALUE:
		return rpctypes.ErrGRPCInvalidSortOption
	}
	return nil
}

func validateRangeStream(r *pb.RangeRequest) error {
	if err := validateRange(r); err != nil {
		return err
	}
	switch {
	case r.SortOrder == pb.RangeRequest_DESCEND, r.SortOrder == pb.RangeRequest_ASCEND && r.SortTarget != pb.RangeRequest_KEY:
		return errStreamSort
	case mvcc.HasFilter(r):
		return errStreamFilter
	}
	return nil
}

func validatePut(r *pb.PutRequest) error {
	switch {
	case len(r.GetKey()) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.IgnoreValue && len(r.Value) > 0:
		return rpctypes.ErrGRPCValueProvided
	case r.IgnoreLease && r.Lease != 0:
		return rpctypes.ErrGRPCLeaseProvided
	}
	return nil
}

func validateDelete(r *pb.DeleteRangeRequest) error {
	if len(r.GetKey()) == 0 {
		return rpctypes.ErrGRPCEmptyKey
	}
	return nil
}

func validateTxn(r *pb.TxnRequest, maxOps int) error {
	if err := validateShape(r, maxOps, maxTxnDepth); err != nil {
		return err
	}
	for _, branch := range branches(r) {
		if len(branch) == 1 && branch[0].GetRequestTxn() == nil {
			continue // A lone operation, the usual case, collides with nothing.
		}
		var w writes
		if !w.addBranch(branch) {
			return rpctypes.ErrGRPCDuplicateKey
		}
	}
	return nil
}

func branches(r *pb.TxnRequest) [2][]*pb.RequestOp {
	return [2][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()}
}

// validateShape checks each operation on its own. As in etcd, a transaction
// spends the length of its longest list, and leaves the rest to each one inside.
func validateShape(r *pb.TxnRequest, opsLeft, depthLeft int) error {
	opsLeft -= max(len(r.GetCompare()), len(r.GetSuccess()), len(r.GetFailure()))
	if opsLeft < 0 || depthLeft < 0 {
		return rpctypes.ErrGRPCTooManyOps
	}
	for _, c := range r.GetCompare() {
		if len(c.GetKey()) == 0 {
			return rpctypes.ErrGRPCEmptyKey
		}
	}
	for _, branch := range branches(r) {
		for _, op := range branch {
			var err error
			switch op := op.GetRequest().(type) {
			case *pb.RequestOp_RequestRange:
				err = validateRange(op.RequestRange)
			case *pb.RequestOp_RequestPut:
				err = validatePut(op.RequestPut)
			case *pb.RequestOp_RequestDeleteRange:
				err = validateDelete(op.RequestDeleteRange)
			case *pb.RequestOp_RequestTxn:
				err = validateShape(op.RequestTxn, opsLeft, depthLeft-1)
			default:
				err = rpctypes.ErrGRPCKeyNotFound // etcd's answer to an empty operation.
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// write is a put or a delete, with the position in its branch of the operation
// that holds it. Writes with one position are the two arms of a nested
// transaction, or have been checked against each other already.
type write struct {
	key, end []byte
	position int
}

// writes is every write that a branch might make.
type writes struct{ puts, deletes []write }

// addBranch adds the writes of ops, and reports whether they are free of a put
// that could run along with another put, or a delete, of the same key.
func (w *writes) addBranch(ops []*pb.RequestOp) bool {
	firstPut := len(w.puts)
	firstDelete := len(w.deletes)
	for position, op := range ops {
		puts := len(w.puts)
		deletes := len(w.deletes)
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestPut:
			w.puts = append(w.puts, write{key: op.RequestPut.Key})
		case *pb.RequestOp_RequestDeleteRange:
			w.deletes = append(w.deletes, write{key: op.RequestDeleteRange.Key, end: op.RequestDeleteRange.RangeEnd})
		case *pb.RequestOp_RequestTxn:
			if !w.addBranch(op.RequestTxn.GetSuccess()) || !w.addBranch(op.RequestTxn.GetFailure()) {
				return false
			}
		}
		for i := puts; i < len(w.puts); i++ {
			w.puts[i].position = position
		}
		for i := deletes; i < len(w.deletes); i++ {
			w.deletes[i].position = position
		}
	}
	return len(ops) < 2 || disjoint(w.puts[firstPut:], w.deletes[firstDelete:])
}

// disjoint reports whether no put shares a key with a write at another
// position. It sorts puts.
func disjoint(puts, deletes []write) bool {
	byKey := func(a, b write) int { return bytes.Compare(a.key, b.key) }
	slices.SortFunc(puts, byKey)
	// nextOther[i] is the first put after i that has another position.
	nextOther := make([]int, len(puts))
	for i := len(puts) - 1; i >= 0; i-- {
		nextOther[i] = i + 1
		switch {
		case i+1 == len(puts):
		case puts[i].position == puts[i+1].position:
			nextOther[i] = nextOther[i+1]
		case bytes.Equal(puts[i].key, puts[i+1].key):
			return false
		}
	}
	for _, d := range deletes {
		i, _ := slices.BinarySearchFunc(puts, d, byKey)
		if i < len(puts) && puts[i].position == d.position {
			i = nextOther[i]
		}
		// Like etcd, this takes an end of "\x00" literally, which allows
		// clearing everything from a key and refilling it in one transaction.
		if i < len(puts) && (bytes.Compare(puts[i].key, d.end) < 0 || len(d.end) == 0 && bytes.Equal(puts[i].key, d.key)) {
			return false
		}
	}
	return true
}
