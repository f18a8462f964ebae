package state

import (
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

func newRaisedRig(t *testing.T) *rig {
	r := newRig(t, store.NewMemory(), 0)
	r.after(0, wire.Raise(wire.Format2))
	return r
}

func lasting(ttl time.Duration, suggested int64, c wire.Command) wire.Command {
	c.TTL = wire.TTL{Micros: ttl.Microseconds(), Lease: suggested}
	return c
}

func txnOp(r *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
}

// failing is a transaction that takes its second branch.
func failing(success, failure []*pb.RequestOp) *pb.TxnRequest {
	missing := &pb.Compare{Key: []byte("missing"), Target: pb.Compare_VALUE}
	return &pb.TxnRequest{Compare: []*pb.Compare{missing}, Success: success, Failure: failure}
}

func TestCommandBeyondTheClusterOrTheReleaseStopsTheMachine(t *testing.T) {
	for name, c := range map[string]wire.Command{
		"a TTL at format 1": lasting(time.Second, 1, put("k", "", 0)),
		"a TTL on a delete": lasting(time.Second, 1, remove("k", "")),
		"no kind":           {},
		"an unknown kind":   {Kind: 100},
		"an unknown format": wire.Raise(wire.NewestFormat + 1),
	} {
		r := newRig(t, store.NewMemory(), 0)
		if r.Apply(firstIndex, 1, &wire.Entry{Commands: []wire.Command{c}}, 0) == nil {
			t.Errorf("%s was passed over", name)
		}
	}
}

func TestSubSecondLeaseLastsExactlyItsTTLThroughARenewalAndARestart(t *testing.T) {
	r := newRaisedRig(t)
	const ttl = 300 * time.Millisecond
	r.expect(nil, lasting(ttl, 7, put("k", "v", 0)), lasting(ttl, 0, grant(8, 60)), put("l", "v", 8))
	r = openRig(t, r.store, 0)
	if o := r.after(ttl-time.Microsecond, renew(7, 8)); !slices.Equal(o.Results[0].TTLs, []int64{1, 1}) {
		t.Fatalf("renewal gave %+v", o.Results)
	}
	if o := r.after(ttl - time.Microsecond); o.Expired != nil {
		t.Fatal("expired early")
	}
	if o := r.after(time.Microsecond); deletions(o) != "k@4 l@5" {
		t.Errorf("at the deadline, deleted %q", deletions(o))
	}
}

func TestPutsThatNameNoLeaseShareOneAtAnyDepth(t *testing.T) {
	r := newRaisedRig(t)
	r.expect(nil, grant(1, 60), put("kept", "", 1), put("bare", "", 0), put("value", "v", 1))
	op := func(put *pb.PutRequest) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}
	}
	o := r.after(0, lasting(time.Second, 7, txn(
		putOp("a", "", 0), putOp("named", "", 1),
		op(&pb.PutRequest{Key: []byte("kept"), IgnoreLease: true}),
		op(&pb.PutRequest{Key: []byte("bare"), IgnoreLease: true}),
		op(&pb.PutRequest{Key: []byte("value"), IgnoreValue: true}),
		txnOp(failing(nil, []*pb.RequestOp{putOp("deep", "", 0)})),
	)))
	if result := o.Results[0]; result.Err != nil || result.Lease != 7 {
		t.Fatalf("got %+v", result)
	}
	if got := deletions(r.after(time.Second)); got != "a@6 deep@6 value@6" {
		t.Errorf("expiry deleted %q", got)
	}
}

func TestWriteThatPutsNoKeyOnItsLeaseLeavesNone(t *testing.T) {
	r := newRaisedRig(t)
	r.expect(nil, grant(1, 60))
	unleased := []*pb.RequestOp{putOp("k", "", 0)}
	for name, c := range map[string]wire.Command{
		"a named lease":   put("k", "", 1),
		"another branch":  encode(wire.Txn, failing(unleased, []*pb.RequestOp{putOp("k", "", 1)})),
		"a nested branch": txn(txnOp(failing(unleased, nil))),
		"a refused Txn":   txn(putOp("k", "", 0), rangeOp("k", 99)),
		"a refused Put":   encode(wire.Put, &pb.PutRequest{Key: []byte("missing"), IgnoreValue: true}),
	} {
		if o := r.after(0, lasting(time.Second, 7, c)); o.Results[0].Lease != 0 || o.View.Leases.Len() != 1 {
			t.Errorf("with %s: %+v, and %d leases", name, o.Results[0], o.View.Leases.Len())
		}
		r.expect(rpctypes.ErrGRPCLeaseNotFound, put("k", "", 7))
	}
}

func TestWriteNeverJoinsALeaseThatHasItsSuggestedID(t *testing.T) {
	r := newRaisedRig(t)
	o := r.after(0, grant(7, 60), lasting(time.Second, 7, put("a", "", 0)), lasting(2*time.Second, 7, put("b", "", 0)))
	if a, b := o.Results[1].Lease, o.Results[2].Lease; a <= 0 || b <= 0 || o.View.Leases.Len() != 3 {
		t.Fatalf("the writes got leases %d and %d, of %d", a, b, o.View.Leases.Len())
	}
	if got := deletions(r.after(time.Second)); got != "a@4" {
		t.Errorf("expiry deleted %q", got)
	}
}

func TestWriteWithATTLPaysForItsLease(t *testing.T) {
	for _, c := range []wire.Command{put("k", "", 0), txn(putOp("k", "", 0))} {
		r := newRaisedRig(t)
		r.quotaBytes = putCost(putRequest("k", "", 0)) + leaseCostBytes - 1
		r.expect(rpctypes.ErrGRPCNoSpace, lasting(time.Second, 7, c))
		if v := r.View(); v.Leases.Len() != 0 || !v.Cluster.Alarmed(pb.AlarmType_NOSPACE) {
			t.Errorf("%d leases, and the alarms %v", v.Leases.Len(), v.Cluster.Alarms)
		}
		// A transaction that only frees space gets no lease, so it needs no room.
		r.expect(nil, lasting(time.Second, 7, txn(rangeOp("k", 0))))
	}
}

func TestWriteWithATTLNeedsOnlyTheRightToItsKeys(t *testing.T) {
	r := newRaisedRig(t)
	r.enableAuth()
	r.expect(nil, as("root", lasting(time.Second, 7, put("k", "", 0))), as("guest", lasting(time.Second, 7, put("own", "", 0))))
	r.expect(rpctypes.ErrGRPCPermissionDenied, as("guest", lasting(time.Second, 8, put("k", "", 0))))
	if got := r.View().Leases.Len(); got != 2 {
		t.Errorf("%d leases", got)
	}
}

func TestBackupRoundsATTLUp(t *testing.T) {
	r := newRaisedRig(t)
	r.expect(nil, lasting(50*time.Millisecond, 1, put("a", "", 0)), lasting(2001*time.Millisecond, 2, put("b", "", 0)))
	contents, err := Export(r.store)
	must(t, err)
	var ttls []int64
	must(t, contents.Leases(func(l lease.Lease) error {
		ttls = append(ttls, l.TTL())
		return nil
	}))
	if !slices.Equal(ttls, []int64{1, 3}) {
		t.Errorf("got %v", ttls)
	}
}
