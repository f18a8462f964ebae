package api

import (
	"io"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func TestKeepAlivesAreAnsweredInOrderThroughAHalfClose(t *testing.T) {
	const renewals = 3 * renewalsAhead
	s := serve(t, Options{})
	ids, ttls := []int64{s.lease(), -404, s.lease()}, []int64{600, 0, 600}
	stream := must(s.LeaseKeepAlive(s.ctx))
	sent := make(chan error, 1)
	go func() {
		for i := range renewals {
			if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: ids[i%3]}); err != nil {
				sent <- err
				return
			}
		}
		sent <- stream.CloseSend()
	}()
	for i := range renewals {
		if r := must(stream.Recv()); r.ID != ids[i%3] || r.TTL != ttls[i%3] || r.Header.Revision != 1 {
			t.Fatalf("answer %d is %v", i, r)
		}
	}
	_, err := stream.Recv()
	s.wantError(err, io.EOF)
	s.wantError(<-sent, nil)
}

func TestTimeToLiveTellsALiveLeaseFromAnEndedOne(t *testing.T) {
	s := serve(t, Options{})
	id := s.lease()
	must(s.Put(s.ctx, &pb.PutRequest{Key: []byte("k"), Lease: id}))
	ask := &pb.LeaseTimeToLiveRequest{ID: id, Keys: true}
	if r := must(s.LeaseTimeToLive(s.ctx, ask)); r.TTL < 400 || r.TTL >= 600 || r.GrantedTTL != 600 || len(r.Keys) != 1 {
		t.Errorf("live: %v", r)
	}
	must(s.LeaseRevoke(s.ctx, &pb.LeaseRevokeRequest{ID: id}))
	if r := must(s.LeaseTimeToLive(s.ctx, ask)); r.TTL != -1 || r.ID != id {
		t.Errorf("ended: %v", r)
	}
}

func TestGrantFindsAnotherIDWhenAClientHasTakenTheNext(t *testing.T) {
	s := serve(t, Options{})
	taken := s.lease() + 1
	must(s.LeaseGrant(s.ctx, &pb.LeaseGrantRequest{ID: taken, TTL: 600}))
	if id := s.lease(); id == taken || id <= 0 {
		t.Errorf("got the ID %x, and %x was taken", id, taken)
	}
}
