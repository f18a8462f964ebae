package lease

import (
	"cmp"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A lease's keys are deleted in one batch, which cannot be refused or split, so
// the refusal has to come when they are attached. All members must agree on it.
const (
	maxWeightBytes   = 256 << 20
	keyOverheadBytes = 64
)

// ErrTooManyKeys refuses a put on a lease that is at its limit.
var ErrTooManyKeys = status.Error(codes.ResourceExhausted, "tenure: the lease holds too many keys; use another")

// weight is the size of the names of one lease's keys.
type weight struct{ id, bytes int64 }

func (w weight) Key() int64           { return w.id }
func (w weight) Compare(id int64) int { return cmp.Compare(w.id, id) }

func keyWeight(keyBytes int) int64 { return keyOverheadBytes + int64(keyBytes) }

func (t *Table) weigh(id, bytes int64) {
	w, _ := t.weights.Get(id)
	w.bytes += bytes
	if w.bytes == 0 {
		t.weights.Delete(id)
	} else {
		t.weights.Set(weight{id, w.bytes})
	}
}

// CheckAttach says why no key can be attached to a lease, if none can.
func (t *Table) CheckAttach(id int64) error {
	if !t.Has(id) {
		return rpctypes.ErrGRPCLeaseNotFound
	}
	if w, _ := t.weights.Get(id); w.bytes >= maxWeightBytes {
		return ErrTooManyKeys
	}
	return nil
}
