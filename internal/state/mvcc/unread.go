package mvcc

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// unreadCount marks the response to a read that the Writer has left to its caller.
const unreadCount = -1

// Unread is a transaction's read of a past revision. The Writer checks such a
// read but does not carry it out, since it can take any time and the past does
// not change. Whoever wants the answer reads it from a View.
type Unread struct {
	Request  *pb.RangeRequest
	response *pb.RangeResponse
}

// UnreadIn returns what is missing from the Writer's response to a transaction.
func UnreadIn(r *pb.TxnRequest, response *pb.TxnResponse) (unread []Unread) {
	ops := r.GetSuccess()
	if !response.Succeeded {
		ops = r.GetFailure()
	}
	for i, result := range response.Responses {
		if nested := result.GetResponseTxn(); nested != nil {
			unread = append(unread, UnreadIn(ops[i].GetRequestTxn(), nested)...)
		}
		if read := result.GetResponseRange(); read.GetCount() == unreadCount {
			unread = append(unread, Unread{ops[i].GetRequestRange(), read})
		}
	}
	return unread
}

// Fill completes the transaction's response from a view that has the revision.
func (u Unread) Fill(v *View) error {
	read, err := v.Range(u.Request)
	if err != nil {
		return err
	}
	u.response.Kvs = read.Kvs
	u.response.Count = read.Count
	u.response.More = read.More
	return nil
}

// NewestNamed returns the newest revision that a read in any branch of a
// transaction names, or zero if none names one, and so none can be left Unread.
func NewestNamed(r *pb.TxnRequest) (revision int64) {
	for _, ops := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, op := range ops {
			revision = max(revision, op.GetRequestRange().GetRevision())
			if nested := op.GetRequestTxn(); nested != nil {
				revision = max(revision, NewestNamed(nested))
			}
		}
	}
	return revision
}

// On returns a view that takes its rows from a snapshot of the store, which must
// be no older than v. No later compaction can take its history away.
func (v *View) On(snapshot store.Reader) *View {
	pinned := *v
	pinned.store = snapshot
	return &pinned
}
