package e2e

import (
	"errors"
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func deleteAndCompact(t *testing.T, client *clientv3.Client, prefix string) {
	t.Helper()
	ctx := testbed.Context(t)
	deleted, err := client.Delete(ctx, prefix, clientv3.WithPrefix())
	check(t, err)
	_, err = client.Compact(ctx, deleted.Header.Revision)
	check(t, err)
}

func TestFreedSpaceCountsAsFreeWithoutDefragmenting(t *testing.T) {
	ctx, c := start(t, 1, fmt.Sprint("--quota-backend-bytes=", 8<<20))
	client := c.Client()
	const size = 128 << 10
	lease := grant(t, client, 600)
	var err error
	for i := 0; err == nil && i*size < 50<<20; i++ {
		_, err = client.Put(ctx, fmt.Sprint("k", i), noise(size))
	}
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("filling the store ended with %v", err)
	}

	// The alarm outlasts a restart and stops small writes too, but not renewals.
	c.Members[0].Restart()
	client = c.Client()
	if _, err := client.Put(ctx, "small", "v"); !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("a write during the alarm gave %v", err)
	}
	_, err = client.KeepAliveOnce(ctx, lease)
	check(t, err)

	deleteAndCompact(t, client, "k")
	disarmed, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	if err != nil || len(disarmed.Alarms) != 1 {
		t.Fatalf("disarming gave %v, %v", disarmed, err)
	}
	for i := range 8 {
		put(t, client, fmt.Sprint("k", i), noise(size))
	}
}

func TestDiskSpaceReturnsUnaidedOnAnIdleServer(t *testing.T) {
	ctx, c := start(t, 1)
	m, client := c.Members[0], c.Client()
	const values, size = 640, 256 << 10
	concurrently(t, 4, values, func(i int) error {
		_, err := client.Put(ctx, fmt.Sprint("k", i), noise(size))
		return err
	})
	if full := diskBytes(m); full < values*size {
		t.Fatalf("%d MiB of noise fit in %d MiB", values*size>>20, full>>20)
	}

	deleteAndCompact(t, client, "k")
	testbed.Eventually(t, "the data directory to shrink", func() error {
		if used := diskBytes(m); used > values*size*3/4 {
			return fmt.Errorf("it holds %d MiB, of which the store reports %d", used>>20, m.Status().DbSize>>20)
		}
		if size := m.Status().DbSize; size > 16<<20 {
			return fmt.Errorf("the store reports %d MiB", size>>20)
		}
		return nil
	})
}

func TestAutoCompactionDropsOldHistoryAndKeepsTheRest(t *testing.T) {
	for mode, retention := range map[string]string{"periodic": "1s", "revision": "10"} {
		t.Run(mode, func(t *testing.T) {
			ctx, c := start(t, 1, "--auto-compaction-mode="+mode, "--auto-compaction-retention="+retention)
			client := c.Client()
			first := put(t, client, "untouched", "v")
			var last int64
			testbed.Eventually(t, "a compaction", func() error {
				last = put(t, client, "k", "v")
				if _, err := client.Get(ctx, "k", clientv3.WithRev(first)); !errors.Is(err, rpctypes.ErrCompacted) {
					return fmt.Errorf("reading the first revision gives %w", err)
				}
				return nil
			})
			if mode == "revision" {
				get(t, client, "k", clientv3.WithRev(last-10))
			}
			if got := count(t, client, ""); got != 2 {
				t.Fatalf("%d of 2 keys are left", got)
			}
		})
	}
}
