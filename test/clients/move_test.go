//go:build clients

package clients

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// cutOver does what an operator does once the clients have been moved.
func cutOver(t *testing.T, etcd, tenure *testbed.Cluster) {
	t.Helper()
	testbed.Eventually(t, "the last direct use of etcd to be forgotten", func() error {
		status := tenure.MustMove("status", "--skip-hash")
		if !strings.Contains(status, "no write or renewal was seen") {
			return errors.New(status)
		}
		return nil
	})
	tenure.MustMove("cutover")
	requireEqualHashes(t, tenure)
	etcd.Kill()
	tenure.MustMove("finish")
}

func requireEqualHashes(t *testing.T, tenure *testbed.Cluster) {
	t.Helper()
	if status := tenure.MustMove("status"); !strings.Contains(status, "agree at revision") {
		t.Fatal(status)
	}
}

// busyKube is a kube-apiserver with a client that keeps creating objects on it.
type busyKube struct {
	*testbed.Kube
	// stop ends the client, and returns the resource version of each object by name.
	stop func() map[string]string
}

func startBusyKube(t *testing.T, store *testbed.Cluster, name string) busyKube {
	kube := testbed.StartKube(t, store)
	created := map[string]string{}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := 0; ctx.Err() == nil; i++ {
			var o object
			err := kube.Do(ctx, http.MethodPost, configMaps, named(fmt.Sprint(name, "-", i)), &o)
			if err == nil {
				created[o.Metadata.Name] = o.Metadata.ResourceVersion
			} else if ctx.Err() == nil {
				t.Errorf("a write to the apiserver %s failed: %v", name, err)
				return
			}
			time.Sleep(50 * time.Millisecond)
		}
	}()
	stop := func() map[string]string {
		cancel()
		<-done
		return created
	}
	t.Cleanup(func() { stop() })
	return busyKube{kube, stop}
}

// No write to an apiserver may fail, and only one of the two is restarted at a time.
func TestPairOfAPIServersMovesToTenureAndBackUnderWrites(t *testing.T) {
	t.Parallel()
	// Starting an apiserver can starve a small machine for longer than the usual timeout.
	patient := "--election-timeout=5000"
	etcd := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t), Size: 3, TLS: true, Flags: []string{patient}})
	pair := []busyKube{startBusyKube(t, etcd, "etcd0"), startBusyKube(t, etcd, "etcd1")}
	acknowledged := map[string]string{}
	collect := func(k busyKube) {
		created := k.stop()
		if len(created) == 0 {
			t.Error("an apiserver took no write")
		}
		for name, version := range created {
			acknowledged[name] = version
		}
	}
	repoint := func(store *testbed.Cluster, name string) {
		for i, old := range pair {
			collect(old)
			old.Kill()
			pair[i] = startBusyKube(t, store, fmt.Sprint(name, i))
		}
	}

	tenure := etcd.StartFollower(3, patient)
	repoint(tenure, "tenure")
	cutOver(t, etcd, tenure)
	fresh := tenure.MoveBack(3, testbed.Etcd(t), testbed.Etcdutl(t))
	repoint(fresh, "fresh")
	requireEqualHashes(t, tenure)
	tenure.Kill()

	time.Sleep(200 * time.Millisecond)
	for _, k := range pair {
		collect(k)
	}
	t.Logf("%d writes were acknowledged", len(acknowledged))
	var list object
	check(t, pair[0].Do(testbed.Context(t), http.MethodGet, configMaps, "", &list))
	for _, item := range list.Items {
		if acknowledged[item.Metadata.Name] == item.Metadata.ResourceVersion {
			delete(acknowledged, item.Metadata.Name)
		}
	}
	if len(acknowledged) > 0 {
		t.Errorf("these objects are lost, or have other resource versions: %v", acknowledged)
	}
}

// repoint restarts Patroni, which takes its hosts only at a start. While the cluster
// is paused, that leaves PostgreSQL running.
func (d *database) repoint(from, to *testbed.Cluster) {
	d.t.Helper()
	hosts := func(c *testbed.Cluster) string {
		return strings.ReplaceAll(strings.Join(c.Endpoints(), ","), "http://", "")
	}
	file := filepath.Join(d.dir, "patroni.yml")
	config, err := os.ReadFile(file)
	check(d.t, err)
	check(d.t, os.WriteFile(file, []byte(strings.Replace(string(config), hosts(from), hosts(to), 1)), 0o644))
	d.patroni.Stop()
	d.patroni = testbed.Launch(d.t, d.command("/usr/bin/patroni", file))
	d.patroni.WaitLog("PAUSE: no action")
}

func (d *database) patronictl(action string) {
	d.t.Helper()
	if output, err := testbed.Launch(d.t, d.command("/usr/bin/patronictl", "-c", "patroni.yml", action, "--wait")).Output(); err != nil {
		d.t.Fatalf("patronictl %s: %v: %s", action, err, output)
	}
}

func TestPatroniKeepsItsPrimaryThroughAMove(t *testing.T) {
	t.Parallel()
	etcd := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t), Size: 3})
	primary := startDatabase(t, "first", etcd)
	primary.await("create table t as select pg_postmaster_start_time() as started", "SELECT 1")
	standby := startDatabase(t, "second", etcd)
	standby.await("select count(*), pg_is_in_recovery() from t", "1|t")

	tenure := etcd.StartFollower(3)
	primary.patronictl("pause")
	standby.repoint(etcd, tenure)
	primary.repoint(etcd, tenure)
	primary.patronictl("resume")
	cutOver(t, etcd, tenure)

	// By the time that the lease has outlived its TTL here, Patroni must have renewed it.
	time.Sleep(13 * time.Second)
	primary.await("insert into t select started from t where started = pg_postmaster_start_time()", "INSERT 0 1")
	standby.await("select count(*), pg_is_in_recovery() from t", "2|t")

	ctx, client := testbed.Context(t), tenure.Client()
	const leaderKey = "/service/test/leader"
	last, err := client.Put(ctx, leaderKey+"-end", "")
	check(t, err)
	for r := range client.Watch(ctx, leaderKey, clientv3.WithPrefix(), clientv3.WithRev(1)) {
		for _, e := range r.Events {
			if e.Kv.ModRevision == last.Header.Revision {
				return
			}
			if e.Type == mvccpb.Event_DELETE || string(e.Kv.Value) != "first" {
				t.Errorf("the leader key has had the event %v", e)
			}
		}
	}
	t.Error("the watch of the leader key ended early")
}
