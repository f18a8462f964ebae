// Package embedding_test runs Tenure and etcd's server in one process. It uses
// only their public packages, since a test of package tenure also builds it as a
// module outside the checkout.
package embedding_test

import (
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"

	"github.com/tenure-db/tenure"
	"github.com/tenure-db/tenure/tenuretest"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startTenure(t testing.TB) *clientv3.Client {
	member, err := tenure.Start(t.Context(), tenure.Config{DataDir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { check(t, member.Close()) })
	return member.Client()
}

func startEtcd(t testing.TB, edit func(*embed.Config)) *clientv3.Client {
	anyPort := []url.URL{{Scheme: "http", Host: "127.0.0.1:0"}}
	cfg := embed.NewConfig()
	cfg.Dir = t.TempDir()
	cfg.ListenClientUrls = anyPort
	cfg.AdvertiseClientUrls = anyPort
	cfg.ListenPeerUrls = anyPort
	cfg.AdvertisePeerUrls = anyPort
	cfg.InitialCluster = cfg.InitialClusterFromName(cfg.Name)
	cfg.EnableGRPCGateway = false // It would dial port 0.
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	edit(cfg)
	etcd, err := embed.StartEtcd(cfg)
	check(t, err)
	t.Cleanup(etcd.Close)
	select {
	case <-etcd.Server.ReadyNotify():
	case err := <-etcd.Err():
		t.Fatal(err)
	}
	client := v3client.New(etcd.Server)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func asShipped(*embed.Config) {}

// forTests makes etcd start as fast as its settings allow.
func forTests(cfg *embed.Config) {
	cfg.UnsafeNoFsync = true
	cfg.TickMs = 1
	cfg.ElectionMs = 5
}

func TestEtcdsOwnStubsCallTenuresLockServices(t *testing.T) {
	client := startTenure(t)
	lease, err := client.Grant(t.Context(), 60)
	check(t, err)
	id := int64(lease.ID)

	lock, err := v3lockpb.NewLockClient(client.ActiveConnection()).Lock(t.Context(), &v3lockpb.LockRequest{Name: []byte("door"), Lease: id})
	check(t, err)
	if !strings.HasPrefix(string(lock.Key), "door/") {
		t.Errorf("the lock's key is %q", lock.Key)
	}
	won, err := v3electionpb.NewElectionClient(client.ActiveConnection()).Campaign(t.Context(), &v3electionpb.CampaignRequest{Name: []byte("chair"), Lease: id})
	check(t, err)
	if string(won.Leader.Name) != "chair" || won.Leader.Lease != id {
		t.Errorf("the leader is %v", won.Leader)
	}
}

func TestGatewayServesLocksBesideARunningEtcd(t *testing.T) {
	startEtcd(t, forTests)
	cluster := tenuretest.Start(t, 1)
	_, err := cluster.Client().Put(t.Context(), "key", "held")
	check(t, err)

	answer, err := http.Post(cluster.Endpoints()[0]+"/v3/lock/unlock", "application/json", strings.NewReader(`{"key": "a2V5"}`))
	check(t, err)
	defer answer.Body.Close()
	body, err := io.ReadAll(answer.Body)
	check(t, err)
	left, err := cluster.Client().Get(t.Context(), "key")
	check(t, err)
	if answer.StatusCode != http.StatusOK || left.Count != 0 {
		t.Errorf("unlocking gave %s %s, and left %v", answer.Status, body, left.Kvs)
	}
}

// round lets a benchmark clean up after each start, and not all at its end.
type round struct {
	testing.TB
	cleanups []func()
}

func (r *round) Cleanup(f func()) { r.cleanups = append([]func(){f}, r.cleanups...) }

// BenchmarkReady times one member from nothing until its first write is
// acknowledged. Compare tenuretest with etcd-tuned, since neither syncs, and
// tenure with etcd.
func BenchmarkReady(b *testing.B) {
	for _, server := range []struct {
		name  string
		start func(testing.TB) *clientv3.Client
	}{
		{"tenuretest", func(t testing.TB) *clientv3.Client { return tenuretest.Start(t, 1).Client() }},
		{"etcd-tuned", func(t testing.TB) *clientv3.Client { return startEtcd(t, forTests) }},
		{"tenure", startTenure},
		{"etcd", func(t testing.TB) *clientv3.Client { return startEtcd(t, asShipped) }},
	} {
		b.Run(server.name, func(b *testing.B) {
			for b.Loop() {
				r := &round{TB: b}
				_, err := server.start(r).Put(b.Context(), "key", "value")
				check(b, err)
				b.StopTimer()
				for _, cleanup := range r.cleanups {
					cleanup()
				}
				b.StartTimer()
			}
			b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N), "ms/start")
		})
	}
}
