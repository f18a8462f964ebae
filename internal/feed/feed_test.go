package feed_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// copier follows a cluster, and keeps every row.
type copier struct {
	t        *testing.T
	ctx      context.Context
	cluster  *testbed.Cluster
	client   *clientv3.Client
	source   *feed.Source
	feed     *feed.Feed
	position feed.Position
	rows     []string
}

func onBoth(t *testing.T, size int, test func(*testing.T, *copier)) {
	t.Parallel()
	for name, program := range map[string]func(testing.TB) string{"tenure": testbed.Tenure, "etcd": testbed.Etcd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			flags := []string{"--heartbeat-interval=30", "--election-timeout=300", "--bcrypt-cost=4"}
			c := &copier{t: t, ctx: testbed.Context(t), cluster: testbed.Start(t, testbed.Options{Program: program(t), Size: size, Flags: flags})}
			c.client = c.cluster.Client()
			c.source = c.newSource()
			must(c.client.Put(c.ctx, "before", "the snapshot"))
			snapshot, f, err := c.source.Start(c.ctx)
			if err != nil {
				t.Fatal(err)
			}
			c.feed = f
			t.Cleanup(func() { c.feed.Close() })
			c.position = snapshot.Position
			c.rows = rowsOf(snapshot)
			test(t, c)
		})
	}
}

// newSource has so small a spool that any burst fills it.
func (c *copier) newSource() *feed.Source {
	return feed.NewSource(feed.Options{Client: c.cluster.ClientConfig(c.cluster.Endpoints()...), Dir: c.t.TempDir(), SpoolBytes: 64 << 10})
}

func describe(c etcdfile.Change) string {
	return fmt.Sprintf("%d.%d %t %.200q %d", c.Revision, c.Sub, c.Delete, c.KeyValue, len(c.KeyValue))
}

func rowsOf(snapshot *feed.Snapshot) (rows []string) {
	must(snapshot.History(func(c etcdfile.Change) error {
		rows = append(rows, describe(c))
		return nil
	}))
	must(0, snapshot.Close())
	return rows
}

// drain reads up to a new mark.
func (c *copier) drain() (*feed.Mark, error) {
	serial := c.feed.RequestMark()
	for {
		u, err := c.feed.Next(c.ctx)
		if err != nil {
			return nil, err
		}
		c.position.Advance(u)
		if u.Revision != nil {
			for change := range u.Revision.Changes() {
				c.rows = append(c.rows, describe(change))
			}
		} else if u.Mark.Serial >= serial {
			return u.Mark, nil
		}
	}
}

func (c *copier) resume() {
	c.feed.Close()
	c.feed = must(c.source.Resume(c.position))
}

func (c *copier) wantEnd(want error) {
	c.t.Helper()
	var err error
	for err == nil {
		_, err = c.drain()
	}
	if !errors.Is(err, want) {
		c.t.Fatalf("the feed ended with %q, not %q", err, want)
	}
}

func TestSnapshotAndFeedAddUpToALaterSnapshotAcrossAnElection(t *testing.T) {
	onBoth(t, 3, func(t *testing.T, c *copier) {
		write := func() {
			lease := must(c.client.Grant(c.ctx, 600)).ID
			must(c.client.Grant(c.ctx, 700))
			must(c.client.Put(c.ctx, "leased", "", clientv3.WithLease(lease)))
			must(c.client.Txn(c.ctx).Then(clientv3.OpPut("a", "1"), clientv3.OpPut("b", "2"), clientv3.OpDelete("before")).Commit())
			must(c.client.Delete(c.ctx, "a", clientv3.WithRange("c")))
			must(c.drain())
			must(c.client.Revoke(c.ctx, lease))
		}
		write()
		leader := c.cluster.Leader()
		leader.Kill()
		c.client = c.cluster.Leader(c.cluster.Others(leader)...).Client()
		write()
		c.resume()
		// Deleting these takes one revision of several fragments.
		for i := range 4 {
			must(c.client.Put(c.ctx, fmt.Sprint("long", i, strings.Repeat("k", 900<<10)), ""))
		}
		must(c.client.Delete(c.ctx, "long", clientv3.WithPrefix()))
		mark := must(c.drain())

		later := must(c.source.Snapshot(c.ctx))
		if want := rowsOf(later); !slices.Equal(c.rows, want) {
			t.Errorf("the copy has\n%s\nand the source\n%s", strings.Join(c.rows, "\n"), strings.Join(want, "\n"))
		}
		if want := later.Position; mark.Revision != want.Revision || c.position.Digest != want.Digest ||
			len(want.Leases) != 2 || !maps.Equal(c.position.Leases, want.Leases) {
			t.Errorf("the copy is at %+v after a mark at %d, and the source at %+v", c.position, mark.Revision, want)
		}
	})
}

func TestCompactionEndsAFeedOnlyIfItPassesIt(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, c *copier) {
		at := must(c.client.Delete(c.ctx, "before")).Header.Revision
		must(c.drain())
		must(c.client.Compact(c.ctx, at, clientv3.WithCompactPhysical()))
		c.position.Leases = nil
		lease := must(c.client.Grant(c.ctx, 600))
		c.resume()
		must(c.client.Put(c.ctx, "a", "1"))
		if mark := must(c.drain()); mark.Compacted != at || mark.Revision != at+1 || c.position.Leases[int64(lease.ID)] != 600 {
			t.Errorf("after a compaction at %d, the mark is %+v and the position %+v", at, mark, c.position)
		}
		c.feed.Close()
		must(c.client.Compact(c.ctx, must(c.client.Delete(c.ctx, "a")).Header.Revision))
		c.resume()
		c.wantEnd(feed.ErrCompacted)
	})
}

func TestARestoredSourceIsNoticed(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, c *copier) {
		must(c.client.Put(c.ctx, "a", "first history"))
		must(c.drain())
		m := c.cluster.Members[0]
		m.Kill()
		must(0, os.RemoveAll(m.DataDir))
		m.Start()
		c.wantEnd(feed.ErrDiverged) // Its revision went back.

		for range 3 {
			must(c.client.Put(c.ctx, "a", "second history"))
		}
		c.resume()
		c.wantEnd(feed.ErrDiverged) // Only the overlap differs.

		c.position = must(c.source.Head(c.ctx))
		c.position.ClusterID++
		c.resume()
		c.wantEnd(feed.ErrDiverged)
	})
}

func TestMarksShowChangesToAuth(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, c *copier) {
		before := must(c.drain()).Auth
		must(c.client.UserAdd(c.ctx, "root", "secret"))
		must(c.client.UserGrantRole(c.ctx, "root", "root"))
		added := must(c.drain()).Auth
		must(c.client.AuthEnable(c.ctx))
		c.wantEnd(feed.ErrDenied)

		c.cluster.Username = "root"
		c.cluster.Password = "secret"
		c.source = c.newSource()
		c.resume()
		if enabled := must(c.drain()).Auth; !before.Known || added.Revision <= before.Revision || added.Enabled || !enabled.Enabled {
			t.Errorf("auth went from %+v through %+v to %+v", before, added, enabled)
		}
	})
}

func TestUpdatesSurviveEncodingAndNoPrefixDecodes(t *testing.T) {
	revision := &feed.Revision{Number: 300}
	revision.Add(false, []byte("put"))
	revision.Add(true, []byte("deletion"))
	mark := &feed.Mark{Revision: 300, Time: time.Unix(1e9, 5).UTC(), Granted: []etcdfile.Lease{{ID: -1 << 63, TTL: 5}}}
	for _, u := range []feed.Update{{Revision: revision}, {Mark: mark}} {
		encoded := feed.AppendUpdate(nil, u)
		decoded, rest, err := feed.CutUpdate(encoded)
		if err != nil || len(rest) > 0 || !bytes.Equal(feed.AppendUpdate(nil, decoded), encoded) {
			t.Errorf("%q decodes as %+v, %q, %v", encoded, decoded, rest, err)
		}
		for size := range encoded {
			if _, _, err := feed.CutUpdate(encoded[:size]); err == nil {
				t.Errorf("%q decodes", encoded[:size])
			}
		}
	}
}
