package backup_test

import (
	"errors"
	"flag"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/tenure-db/tenure/internal/server"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var everyCrash = flag.Bool("every-crash", false, "cut the power at every write of a change in place, not at a sample")

func TestAChangeInPlaceSurvivesAPowerCutAtAnyWrite(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Etcd(t), 3, quickElections...)
	c.Followers()[0].Stop()
	put(t, c.Client(), "k", "on two members")
	var disks []*vfs.MemFS
	for _, m := range c.Members {
		m.Stop()
		disks = append(disks, copyToMemory(t, m.DataDir))
		m.DataDir = "/data"
	}

	var (
		mu      sync.Mutex
		crashes [][]*vfs.MemFS
		random  = rand.New(rand.NewPCG(1, 2))
		watched []vfs.FS
	)
	for _, disk := range disks {
		finished := false
		watched = append(watched, errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
			mu.Lock()
			defer mu.Unlock()
			if finished || op.Kind.ReadOrWrite() != errorfs.OpIsWrite {
				return nil
			}
			finished = strings.HasSuffix(op.Path, "SYNCED") // The raft log is being opened.
			var crash []*vfs.MemFS
			for _, disk := range disks {
				crash = append(crash, disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * random.IntN(3), RNG: random}))
			}
			crashes = append(crashes, crash)
			return nil
		})))
	}
	serveInProcess(t, c, watched...)

	step := len(crashes) / 6
	if *everyCrash {
		step = 1
	}
	for i := 0; i < len(crashes) && !t.Failed(); i += step {
		t.Logf("crash %d of %d", i, len(crashes))
		serveInProcess(t, c, crashes[i][0], crashes[i][1], crashes[i][2])
	}
}

// serveInProcess runs each member on a disk until all serve the newest data.
func serveInProcess(t *testing.T, c *testbed.Cluster, disks ...vfs.FS) {
	t.Helper()
	ctx := testbed.Context(t)
	servers := make([]*server.Server, len(disks))
	failures := make([]error, len(disks))
	var starting sync.WaitGroup
	for i, m := range c.Members {
		cfg, err := config.Load(m.Args(), nil)
		check(t, err)
		starting.Go(func() {
			servers[i], failures[i] = server.Start(ctx, cfg, server.Options{FS: disks[i], Logger: slog.New(slog.DiscardHandler)})
			if failures[i] != nil {
				t.Errorf("%s: %v", m.Name, failures[i])
			}
		})
	}
	starting.Wait()
	defer func() {
		for _, s := range servers {
			if s != nil {
				check(t, s.CloseWithCluster())
			}
		}
	}()
	check(t, errors.Join(failures...))
	for i, m := range c.Members {
		check(t, servers[i].AwaitReady(ctx))
		client := m.Client()
		wantValue(t, client, "k", "on two members")
		check(t, client.Close())
	}
}
