package e2e

import (
	"errors"
	"fmt"
	"strconv"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func memberClients(c *testbed.Cluster) (clients []*clientv3.Client) {
	for _, m := range c.Members {
		clients = append(clients, m.Client())
	}
	return clients
}

func TestFailedTxnChangesNothingOnAnyMember(t *testing.T) {
	ctx, c := start(t, 3, steady)
	clients := memberClients(c)
	old := put(t, clients[0], "read", "old")
	revision := put(t, clients[0], "read", "new")
	_, err := clients[0].Compact(ctx, revision)
	check(t, err)

	for _, client := range clients {
		_, err := client.Txn(ctx).Then(clientv3.OpPut("written", "v"), clientv3.OpGet("read", clientv3.WithRev(old))).Commit()
		if !errors.Is(err, rpctypes.ErrCompacted) {
			t.Fatalf("got %v, want the compacted error", err)
		}
	}
	for i, client := range clients {
		if got := get(t, client, "written"); got.Count != 0 || got.Header.Revision != revision {
			t.Errorf("member %d answers %v, want no key at revision %d", i, got, revision)
		}
	}
}

func TestPutAndDeleteOfOneKeyIsRefusedInEitherOrder(t *testing.T) {
	ctx, c := start(t, 1)
	nested := func(op clientv3.Op) clientv3.Op { return clientv3.OpTxn(nil, []clientv3.Op{op}, nil) }
	write, remove := nested(clientv3.OpPut("k", "v")), nested(clientv3.OpDelete("k"))
	for i, ops := range [][]clientv3.Op{{write, remove}, {remove, write}} {
		if _, err := c.Client().Txn(ctx).Then(ops...).Commit(); !errors.Is(err, rpctypes.ErrDuplicateKey) {
			t.Errorf("order %d: got %v, want the duplicate key error", i, err)
		}
	}
}

func TestIgnoreValueKeepsTheValueFromBeforeTheTxn(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	revision := put(t, client, "k", "v")
	// Only a delete with no upper bound may share a transaction with a put of one of its keys.
	_, err := client.Txn(ctx).Then(clientv3.OpDelete("a", clientv3.WithFromKey()), clientv3.OpPut("k", "", clientv3.WithIgnoreValue())).Commit()
	check(t, err)
	events := receive(t, client.Watch(ctx, "k", clientv3.WithRev(revision+1)), 2)
	requireEvents(t, events, fmt.Sprint("DELETE k= @", revision+1), fmt.Sprint("PUT k=v @", revision+1))
}

func TestEveryWriteIsToldItsOwnRevision(t *testing.T) {
	ctx, c := start(t, 3, steady)
	clients := memberClients(c)
	told := make([]int64, 600)
	concurrently(t, 24, len(told), func(i int) error {
		response, err := clients[i%3].Txn(ctx).Then(clientv3.OpPut(fmt.Sprintf("k%03d", i), "v")).Commit()
		if err == nil {
			told[i] = response.Header.Revision
		}
		return err
	})

	stored := get(t, clients[0], "k", clientv3.WithPrefix()).Kvs
	seen := map[int64]bool{}
	for i, kv := range stored {
		if kv.ModRevision != told[i] {
			t.Fatalf("%s has revision %d, but its writer was told %d", kv.Key, kv.ModRevision, told[i])
		}
		seen[kv.ModRevision] = true
	}
	if len(seen) != len(told) {
		t.Fatalf("%d writes got %d revisions", len(told), len(seen))
	}
}

func TestContendedIncrementsAreNeitherLostNorStale(t *testing.T) {
	ctx, c := start(t, 3, steady)
	clients := memberClients(c)
	const increments = 90
	put(t, clients[0], "counter", "0")
	concurrently(t, 6, increments, func(i int) error {
		written, err := concurrency.NewSTM(clients[i%3], func(stm concurrency.STM) error {
			n, err := strconv.Atoi(stm.Get("counter"))
			stm.Put("counter", strconv.Itoa(n+1))
			return err
		}, concurrency.WithAbortContext(ctx))
		if err != nil {
			return err
		}
		read, err := clients[(i+1)%3].Get(ctx, "counter")
		if err == nil && read.Kvs[0].ModRevision < written.Header.Revision {
			return fmt.Errorf("another member read revision %d after %d was acknowledged", read.Kvs[0].ModRevision, written.Header.Revision)
		}
		return err
	})
	if got := string(get(t, clients[0], "counter").Kvs[0].Value); got != strconv.Itoa(increments) {
		t.Fatalf("the counter is %s after %d increments", got, increments)
	}
}
