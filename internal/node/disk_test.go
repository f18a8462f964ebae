package node

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/wire"
)

var powerCuts = flag.Int("power-cuts", 4, "how many times each power-loss test cuts the power")

// writeUntilStopped keeps writing to every member, and returns a function that
// stops it and gives what was acknowledged.
func (c *testCluster) writeUntilStopped() (stop func() map[string]string) {
	ctx, cancel := context.WithCancel(c.t.Context())
	var mu sync.Mutex
	var writers sync.WaitGroup
	acknowledged := map[string]string{}
	for w := range 3 {
		writers.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				time.Sleep(5 * time.Millisecond)
				key, n := fmt.Sprint(w, "/", i), c.members[w%len(c.members)].node()
				if n == nil {
					continue
				}
				value := strings.Repeat(key, 1+i%100)
				if _, err := n.Do(ctx, put(key, value)); err == nil {
					mu.Lock()
					acknowledged[key] = value
					mu.Unlock()
				}
			}
		})
	}
	return func() map[string]string {
		cancel()
		writers.Wait()
		return acknowledged
	}
}

// With these settings nearly every moment falls in a flush or a truncation, and
// a member that was down catches up by snapshot.
func TestPowerLossAtAnyWriteLosesNothingAcknowledged(t *testing.T) {
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			c := newCluster(t, size, func(cfg *Config) { cfg.SnapshotCount, cfg.CatchUpEntries = 5, 0 })
			random := rand.New(rand.NewPCG(uint64(size), 0))
			crash := func() vfs.CrashCloneCfg {
				return vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * random.IntN(2), RNG: random}
			}
			stop := c.writeUntilStopped()
			for range *powerCuts {
				m := c.members[random.IntN(size)]
				m.failWritesAfter(random.Int64N(200))
				eventually(t, "the failed disk to stop its member", func() bool { return m.node().Err() != nil })
				m.losePower(crash())
				time.Sleep(100 * time.Millisecond)

				// The second cut falls in the catching up.
				m.mustStart()
				m.failWritesAfter(random.Int64N(40))
				eventually(t, "the failed disk to stop its member", func() bool { return m.node().Err() != nil })
				m.losePower(crash())
				m.mustStart()
				m.awaitReady()
			}
			for _, m := range c.members {
				m.failWritesAfter(0)
			}
			acknowledged := stop()
			for _, m := range c.members {
				m.losePower(vfs.CrashCloneCfg{})
			}
			for _, m := range c.members {
				m.mustStart()
			}
			for _, m := range c.members {
				m.awaitReady()
				contents, err := m.contents()
				if err != nil || len(acknowledged) == 0 {
					t.Fatalf("%d writes were acknowledged; reading them: %v", len(acknowledged), err)
				}
				for key, value := range acknowledged {
					if contents[key] != value {
						t.Fatalf("%s lost %s, one of %d acknowledged writes", m.cfg.Name, key, len(acknowledged))
					}
				}
			}
		})
	}
}

func TestFailedSyncStopsTheMemberAndAcknowledgesNothing(t *testing.T) {
	m := newCluster(t, 1, nil).members[0]
	var once sync.Once
	m.inject(func(op errorfs.Op) (err error) {
		if isLogSync(op) {
			once.Do(func() { err = syscall.EIO })
		}
		return err
	})
	if _, err := m.node().Do(t.Context(), put("k", "v")); !errors.Is(err, rpctypes.ErrGRPCStopped) {
		t.Errorf("the write got %v", err)
	}
	if err := m.node().Err(); err == nil || !strings.Contains(err.Error(), syscall.EIO.Error()) {
		t.Errorf("the member's cause is %v", err)
	}
}

func TestDiskThatFailsDuringRecoveryEndsTheStart(t *testing.T) {
	m := newCluster(t, 1, nil).members[0]
	m.losePower(vfs.CrashCloneCfg{})
	m.inject(func(op errorfs.Op) error {
		if isLogSync(op) {
			return syscall.EIO
		}
		return nil
	})
	if err := m.start(); !errors.Is(err, syscall.EIO) {
		t.Errorf("the start gave %v", err)
	}
}

// stall holds up the log's syncs until the returned function is called.
func (m *testMember) stall() (release func()) {
	released := make(chan struct{})
	m.inject(func(op errorfs.Op) error {
		if isLogSync(op) {
			<-released
		}
		return nil
	})
	release = sync.OnceFunc(func() { close(released) })
	m.cluster.t.Cleanup(release)
	return release
}

func TestLeaderWithAStalledDiskHandsOver(t *testing.T) {
	c := newCluster(t, 3, nil)
	stalled := c.leader()
	stalled.stall()
	for _, m := range c.members {
		if m != stalled {
			eventually(t, "another leader", func() bool {
				_, err := m.node().Do(t.Context(), put("k", "v"))
				return err == nil && m.node().Status().Leader != stalled.node().id.MemberID
			})
		}
	}
}

func TestOverloadShedsWritesButNotRenewalsOrDeletes(t *testing.T) {
	m := newCluster(t, 1, func(cfg *Config) { cfg.ElectionTimeout = time.Minute }).members[0]
	n := m.node()
	m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 1, TTL: 1000}))
	release := m.stall()
	var calls []*Call
	for range 5000 {
		calls = append(calls, n.submit(t.Context(), put("k", "v")))
	}
	if _, err := n.Do(t.Context(), put("k", "v")); !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
		t.Errorf("one write too many got %v", err)
	}
	calls = append(calls, n.submit(t.Context(), wire.Renewal([]int64{1})), n.submit(t.Context(), request(wire.DeleteRange, &pb.DeleteRangeRequest{Key: []byte("k")})))
	release()
	for i, call := range calls {
		if _, err := call.Wait(t.Context()); err != nil {
			t.Fatalf("call %d: %v", i, err)
		}
	}
	if left := ask(n, func(r *replica.Replica) replica.Load { return r.Load(replica.Writes) }); left != (replica.Load{}) {
		t.Errorf("%+v is still admitted", left)
	}
}
