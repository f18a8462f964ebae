package e2e

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func withTTL(ctx context.Context, ttl string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "tenure-ttl", ttl)
}

// announced returns the lease that a response's metadata names, or zero.
func announced(t *testing.T, values []string) clientv3.LeaseID {
	t.Helper()
	if len(values) == 0 {
		return 0
	}
	id, err := strconv.ParseInt(values[0], 10, 64)
	check(t, err)
	return clientv3.LeaseID(id)
}

func leaseOf(t *testing.T, kv clientv3.KV, key string) clientv3.LeaseID {
	t.Helper()
	return clientv3.LeaseID(get(t, kv, key).Kvs[0].Lease)
}

func TestKeyWithATTLGoesByItselfAndNeverEarlyOnAClusterJustFounded(t *testing.T) {
	ctx, c := start(t, 3, steady)
	for _, m := range c.Members {
		client := m.Client()
		sent := time.Now()
		written, err := client.Put(withTTL(ctx, "300ms"), m.Name, "v")
		check(t, err)
		deletion := <-client.Watch(ctx, m.Name, clientv3.WithRev(written.Header.Revision), clientv3.WithFilterPut())
		if lasted := time.Since(sent); len(deletion.Events) != 1 || lasted < 300*time.Millisecond {
			t.Errorf("after %v, %s sent %+v", lasted, m.Name, deletion)
		}
	}
	requireEqualMembers(t, c.Members...)
}

func TestLeaseOfAWriteIsAnOrdinaryLeaseInWholeSeconds(t *testing.T) {
	ctx, c := start(t, 1)
	m := c.Members[0]
	var header metadata.MD
	_, err := pb.NewKVClient(m.Conn()).Put(withTTL(ctx, "600.2"), &pb.PutRequest{Key: []byte("k")}, grpc.Header(&header))
	check(t, err)
	id := announced(t, header.Get("tenure-lease"))
	m.Restart()

	// The calls that grant nothing ignore the metadata.
	client, ctx := c.Client(), withTTL(ctx, "1h")
	renewed, err := client.KeepAliveOnce(ctx, id)
	check(t, err)
	left, err := client.TimeToLive(ctx, id, clientv3.WithAttachedKeys())
	check(t, err)
	listed, err := client.Leases(ctx)
	check(t, err)
	if renewed.TTL != 601 || left.GrantedTTL != 601 || left.TTL > 601 || len(left.Keys) != 1 || len(listed.Leases) != 1 || listed.Leases[0].ID != id {
		t.Errorf("lease %d: renewed as %+v, described as %+v, listed as %v", id, renewed, left, listed.Leases)
	}
	_, err = client.Revoke(ctx, id)
	check(t, err)
	if count(t, client, "k") != 0 {
		t.Error("the key outlived its lease")
	}
}

func TestTxnNamesALeaseOnlyIfItPutAKeyOnOne(t *testing.T) {
	ctx, c := start(t, 1)
	kv, client := pb.NewKVClient(c.Members[0].Conn()), c.Client()
	create := &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: []byte("k"), Target: pb.Compare_CREATE}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k")}}}},
	}
	var won, lost metadata.MD
	_, err := kv.Txn(withTTL(ctx, "1h"), create, grpc.Header(&won))
	check(t, err)
	_, err = kv.Txn(withTTL(ctx, "1h"), create, grpc.Header(&lost))
	check(t, err)
	listed, err := client.Leases(ctx)
	check(t, err)
	if announced(t, won.Get("tenure-lease")) != leaseOf(t, client, "k") || lost.Get("tenure-lease") != nil || len(listed.Leases) != 1 {
		t.Errorf("the winner got %v and the loser %v; the leases are %v", won, lost, listed.Leases)
	}
}

func TestGrantWithATTLIgnoresTheSecondsAndTheirMinimum(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	granted, err := client.Grant(withTTL(ctx, "50ms"), 3600)
	check(t, err)
	if granted.TTL != 1 {
		t.Errorf("the TTL is given as %d", granted.TTL)
	}
	testbed.Eventually(t, "the lease to end", func() error {
		if _, err := client.Put(ctx, "k", "v", clientv3.WithLease(granted.ID)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return errors.Join(errors.New("it takes keys"), err)
		}
		return nil
	})
}

func TestBadTTLIsRefusedAndWritesNothing(t *testing.T) {
	ctx, c := start(t, 1)
	client, bad := c.Client(), withTTL(ctx, "10ms")
	_, putErr := client.Put(bad, "k", "v")
	_, txnErr := client.Txn(bad).Then(clientv3.OpPut("k", "v")).Commit()
	_, grantErr := client.Grant(bad, 5)
	for _, err := range []error{putErr, txnErr, grantErr} {
		if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), "tenure-ttl") {
			t.Errorf("got %v", err)
		}
	}
	if count(t, client, "k") != 0 {
		t.Error("the key was written")
	}
}

func TestGatewayTakesATTLInEitherHeader(t *testing.T) {
	ctx, c := start(t, 1)
	post := func(name, ttl string) *http.Response {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.Members[0].ClientURL+"/v3/kv/put", strings.NewReader(`{"key":"aw=="}`))
		check(t, err)
		request.Header.Set(name, ttl)
		response, err := c.HTTP().Do(request)
		check(t, err)
		check(t, response.Body.Close())
		return response
	}
	for _, prefix := range []string{"", "Grpc-Metadata-"} {
		id := announced(t, post(prefix+"Tenure-Ttl", "1h").Header.Values(prefix+"Tenure-Lease"))
		if got := leaseOf(t, c.Client(), "k"); id == 0 || got != id {
			t.Errorf("with the prefix %q, the answer names lease %d and the key has %d", prefix, id, got)
		}
		if refusal := post(prefix+"Tenure-Ttl", "soon"); refusal.StatusCode != http.StatusBadRequest {
			t.Errorf("with the prefix %q, a bad value got %s", prefix, refusal.Status)
		}
	}
}
