// Package e2e checks, on real processes and disks, the behaviour that users
// rely on. Many of its tests replay a fault that was reported against etcd.
package e2e

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMain(m *testing.M) {
	// Most tests wait on leases and elections rather than on the CPU. The command
	// line is parsed later, so it still overrides this.
	if err := flag.Set("test.parallel", "5"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// start begins a parallel test with a cluster of the given size.
func start(t *testing.T, size int, flags ...string) (context.Context, *testbed.Cluster) {
	t.Helper()
	return startWith(t, testbed.Options{Size: size, Flags: flags})
}

func startWith(t *testing.T, options testbed.Options) (context.Context, *testbed.Cluster) {
	t.Helper()
	t.Parallel()
	c := testbed.Start(t, options)
	return testbed.Context(t), c
}

// steady keeps a busy machine from causing an election, which may fail a write
// in flight. It is for tests that require every request to succeed.
const steady = "--election-timeout=3000"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// put writes a key and returns the new revision.
func put(t *testing.T, kv clientv3.KV, key, value string, options ...clientv3.OpOption) int64 {
	t.Helper()
	response, err := kv.Put(testbed.Context(t), key, value, options...)
	check(t, err)
	return response.Header.Revision
}

// putEventually is put for a cluster that may be electing a leader.
func putEventually(t *testing.T, kv clientv3.KV, key, value string) {
	t.Helper()
	ctx := testbed.Context(t)
	testbed.Eventually(t, "a write to succeed", func() error {
		_, err := kv.Put(ctx, key, value)
		return err
	})
}

func get(t *testing.T, kv clientv3.KV, key string, options ...clientv3.OpOption) *clientv3.GetResponse {
	t.Helper()
	response, err := kv.Get(testbed.Context(t), key, options...)
	check(t, err)
	return response
}

func count(t *testing.T, kv clientv3.KV, prefix string) int64 {
	t.Helper()
	return get(t, kv, prefix, clientv3.WithPrefix(), clientv3.WithCountOnly()).Count
}

func awaitCount(t *testing.T, kv clientv3.KV, prefix string, want int64) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("%d keys under %q", want, prefix), func() error {
		if got := count(t, kv, prefix); got != want {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	})
}

func grant(t *testing.T, lease clientv3.Lease, seconds int64) clientv3.LeaseID {
	t.Helper()
	response, err := lease.Grant(testbed.Context(t), seconds)
	check(t, err)
	return response.ID
}

// concurrently calls do(0) to do(jobs-1) from several goroutines, and fails on any error.
func concurrently(t *testing.T, workers, jobs int, do func(job int) error) {
	t.Helper()
	var next atomic.Int64
	var group sync.WaitGroup
	failures := make(chan error, workers)
	for range workers {
		group.Go(func() {
			for job := int(next.Add(1)) - 1; job < jobs; job = int(next.Add(1)) - 1 {
				if err := do(job); err != nil {
					failures <- fmt.Errorf("job %d: %w", job, err)
					return
				}
			}
		})
	}
	group.Wait()
	close(failures)
	check(t, <-failures)
}

// background runs f until the returned function, or the end of the test, cancels and awaits it.
func background(t *testing.T, f func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var group sync.WaitGroup
	group.Go(func() { f(ctx) })
	stop = func() { cancel(); group.Wait() }
	t.Cleanup(stop)
	return stop
}

// noise returns a value that does not compress.
func noise(size int) string {
	value := make([]byte, size)
	_, _ = rand.Read(value) // never fails
	return string(value)
}

// requireEqualMembers checks that the members hold the same keys and history.
func requireEqualMembers(t *testing.T, members ...*testbed.Member) {
	t.Helper()
	var first *clientv3.HashKVResponse
	revision := get(t, members[0].Client(), "any").Header.Revision
	for _, m := range members {
		client := m.Client()
		get(t, client, "any") // so that the member has caught up
		hash, err := client.HashKV(testbed.Context(t), m.ClientURL, revision)
		check(t, err)
		if first == nil {
			first = hash
		}
		if hash.Hash != first.Hash || hash.CompactRevision != first.CompactRevision {
			t.Fatalf("at revision %d, %s has %v but %s has %v", revision, m.Name, hash, members[0].Name, first)
		}
	}
}

// diskBytes adds up the files of a running member, which may vanish meanwhile.
func diskBytes(m *testbed.Member) (total int64) {
	_ = filepath.Walk(m.DataDir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			total += info.Size()
		}
		return nil
	})
	return total
}
