package api

import (
	"errors"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"pgregory.net/rapid"
)

func ops(list ...*pb.RequestOp) []*pb.RequestOp { return list }

func put(key string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte(key)}}}
}

func del(key, end string) *pb.RequestOp {
	r := &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end)}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}
}

func get(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func nested(success, failure []*pb.RequestOp) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: success, Failure: failure}}}
}

func TestTxnValidation(t *testing.T) {
	k := []byte("k")
	reads := func(n int) []*pb.RequestOp { return slices.Repeat(ops(get(&pb.RangeRequest{Key: k})), n) }
	putWith := func(r *pb.PutRequest) []*pb.RequestOp {
		return ops(&pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}})
	}
	for name, c := range map[string]struct {
		branch []*pb.RequestOp
		want   error
	}{
		"nothing":                       {nil, nil},
		"empty operation":               {ops(&pb.RequestOp{}), rpctypes.ErrGRPCKeyNotFound},
		"put without a key":             {ops(put("")), rpctypes.ErrGRPCEmptyKey},
		"nested delete without a key":   {ops(nested(nil, ops(del("", "z")))), rpctypes.ErrGRPCEmptyKey},
		"range without a key":           {ops(get(&pb.RangeRequest{})), rpctypes.ErrGRPCEmptyKey},
		"unknown sort order":            {ops(get(&pb.RangeRequest{Key: k, SortOrder: 3})), rpctypes.ErrGRPCInvalidSortOption},
		"unknown sort target":           {ops(get(&pb.RangeRequest{Key: k, SortTarget: -1})), rpctypes.ErrGRPCInvalidSortOption},
		"value given and ignored":       {putWith(&pb.PutRequest{Key: k, Value: k, IgnoreValue: true}), rpctypes.ErrGRPCValueProvided},
		"lease given and ignored":       {putWith(&pb.PutRequest{Key: k, Lease: 1, IgnoreLease: true}), rpctypes.ErrGRPCLeaseProvided},
		"as many as allowed":            {reads(8), nil},
		"one too many":                  {reads(9), rpctypes.ErrGRPCTooManyOps},
		"nested within what is left":    {append(reads(3), nested(reads(4), reads(4))), nil},
		"nested past what is left":      {append(reads(3), nested(nil, reads(5))), rpctypes.ErrGRPCTooManyOps},
		"two puts":                      {ops(put("a"), put("b"), put("a")), rpctypes.ErrGRPCDuplicateKey},
		"two deletes":                   {ops(del("a", ""), del("a", "z")), nil},
		"put inside a deleted range":    {ops(put("b"), del("a", "c")), rpctypes.ErrGRPCDuplicateKey},
		"put at a deleted range's end":  {ops(put("c"), del("a", "c")), nil},
		"put after delete-from-key":     {ops(del("a", "\x00"), put("b")), nil},
		"nested put, nested delete":     {ops(nested(ops(put("k")), nil), nested(ops(del("k", "")), nil)), rpctypes.ErrGRPCDuplicateKey},
		"nested delete, nested put":     {ops(nested(ops(del("k", "")), nil), nested(ops(put("k")), nil)), rpctypes.ErrGRPCDuplicateKey},
		"arms that exclude one another": {ops(put("x"), nested(ops(put("k")), ops(del("k", "")))), nil},
	} {
		for _, txn := range []*pb.TxnRequest{{Success: c.branch}, {Failure: c.branch}} {
			if err := validateTxn(txn, 8); !errors.Is(err, c.want) {
				t.Errorf("%s: got %v, want %v", name, err, c.want)
			}
		}
	}
	if err := validateTxn(&pb.TxnRequest{Compare: []*pb.Compare{{}}}, 8); !errors.Is(err, rpctypes.ErrGRPCEmptyKey) {
		t.Errorf("compare without a key: %v", err)
	}
}

func TestNestingIsBoundedHoweverManyOperationsAreAllowed(t *testing.T) {
	op := put("k")
	for range maxTxnDepth {
		op = nested(ops(op), nil)
	}
	if err := validateTxn(&pb.TxnRequest{Success: ops(op)}, 1<<20); err != nil {
		t.Errorf("at the limit: %v", err)
	}
	if err := validateTxn(&pb.TxnRequest{Success: ops(nested(ops(op), nil))}, 1<<20); !errors.Is(err, rpctypes.ErrGRPCTooManyOps) {
		t.Errorf("past the limit: %v", err)
	}
}

// runs lists every sequence of plain operations that a branch might run.
func runs(branch []*pb.RequestOp) [][]*pb.RequestOp {
	if len(branch) == 0 {
		return [][]*pb.RequestOp{nil}
	}
	heads := [][]*pb.RequestOp{branch[:1]}
	if txn := branch[0].GetRequestTxn(); txn != nil {
		heads = append(runs(txn.Success), runs(txn.Failure)...)
	}
	var all [][]*pb.RequestOp
	for _, tail := range runs(branch[1:]) {
		for _, head := range heads {
			all = append(all, slices.Concat(head, tail))
		}
	}
	return all
}

func collides(run []*pb.RequestOp) bool {
	for i, a := range run {
		key := string(a.GetRequestPut().GetKey())
		for j, b := range run {
			d := b.GetRequestDeleteRange()
			from, to := string(d.GetKey()), string(d.GetRangeEnd())
			if key != "" && i != j && (key == string(b.GetRequestPut().GetKey()) || key == from && to == "" || from <= key && key < to) {
				return true
			}
		}
	}
	return false
}

func TestTxnIsRefusedExactlyWhenSomeRunWritesAKeyTwice(t *testing.T) {
	key := rapid.StringMatching("[a-m]")
	var branch func(t *rapid.T, depth int) []*pb.RequestOp
	branch = func(t *rapid.T, depth int) (list []*pb.RequestOp) {
		for range rapid.IntRange(0, 3).Draw(t, "length") {
			switch kind := rapid.IntRange(0, 4).Draw(t, "kind"); {
			case kind < 2 && depth < 2:
				list = append(list, nested(branch(t, depth+1), branch(t, depth+1)))
			case kind == 2:
				list = append(list, del(key.Draw(t, "from"), rapid.StringMatching("[a-m]?").Draw(t, "to")))
			default:
				list = append(list, put(key.Draw(t, "key")))
			}
		}
		return list
	}
	rapid.Check(t, func(t *rapid.T) {
		txn := &pb.TxnRequest{Success: branch(t, 0)}
		if err, want := validateTxn(txn, 128), slices.ContainsFunc(runs(txn.Success), collides); (err != nil) != want {
			t.Fatalf("%v: got %v, want a refusal: %v", txn, err, want)
		}
	})
}
