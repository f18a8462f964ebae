package workload

import (
	"errors"
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// Check stops the clients, and holds all that they saw against the cluster's
// history: nothing lost, no event missed, no lease early, and equal members.
func (w *Workload) Check(t *testing.T, c *testbed.Cluster) {
	testbed.Eventually(t, "a watcher to see a lease expire", func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		if len(w.gone) == 0 {
			return errors.New("none has")
		}
		return nil
	})
	w.stop()
	t.Logf("%d answered operations, %d leases, %d watch responses", w.answers.Load(), len(w.promised), len(w.batches))
	var final int64
	testbed.Eventually(t, "every lease to expire", func() error {
		leases, err := pb.NewLeaseClient(w.anyMember()).LeaseLeases(testbed.Context(t), &pb.LeaseLeasesRequest{})
		final = leases.GetHeader().GetRevision()
		if len(leases.GetLeases()) > 0 {
			return fmt.Errorf("%d are left", len(leases.Leases))
		}
		return err
	})
	var log history.Log
	err := WatchAll(testbed.Context(t), w.anyMember(), 1, func(through int64, events []history.Event) bool {
		log = append(log, events...)
		return through < final
	})
	if err != nil {
		t.Fatal(err)
	}
	if err := log.Check(w.ops); err != nil {
		t.Error(err)
	}
	for _, b := range w.batches {
		if err := log.CheckWatch("", b.after, b.through, b.events); err != nil {
			t.Fatal(err)
		}
	}
	deleted := map[string]bool{}
	for _, e := range log {
		deleted[e.Key] = e.Deleted
	}
	for key := range w.promised {
		if gone, put := deleted[key]; put && !gone {
			t.Errorf("%s outlived its lease", key)
		}
	}
	for key, gone := range w.gone {
		if gone < w.promised[key] {
			t.Errorf("%s was seen deleted at %v, and was promised until %v", key, gone, w.promised[key])
		}
	}

	hashes := map[uint32][]string{}
	for _, m := range c.Members {
		testbed.Eventually(t, m.Name+" to catch up", func() error {
			held, err := m.Client().Get(testbed.Context(t), "held/", clientv3.WithPrefix())
			if err != nil {
				return err
			}
			if held.Count > 0 {
				t.Errorf("%s has %d keys that outlived their leases", m.Name, held.Count)
			}
			hash, err := m.Client().HashKV(testbed.Context(t), m.ClientURL, final)
			if err == nil {
				hashes[hash.Hash] = append(hashes[hash.Hash], m.Name)
			}
			return err
		})
	}
	if len(hashes) != 1 {
		t.Errorf("the members differ: %v", hashes)
	}
}
