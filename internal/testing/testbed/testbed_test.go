package testbed

import (
	"context"
	"strings"
	"testing"
	"time"
)

// Tests that cut a member off prove nothing unless the cut holds both ways, so
// this checks it on the reference server.
func TestIsolatedLeaderIsReplacedAndRejoinsOnceHealed(t *testing.T) {
	c := Start(t, Options{Program: Etcd(t), Size: 3, TLS: true, Proxy: true})
	old := c.Leader()
	c.Isolate(old)
	_, err := c.Leader(c.Others(old)...).Client().Put(Context(t), "k", "v")
	must(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := old.Client().Get(ctx, "k"); err == nil {
		t.Fatal("the isolated member answered a linearizable read")
	}

	c.Heal()
	old.WaitReady()
	if out, err := old.Etcdctl("get", "k"); err != nil || out != "k\nv\n" {
		t.Fatalf("after healing, got %q, %v", out, err)
	}
}

// Only the leader's sending is slow here, so this also checks the directions.
func TestShapedLinksHoldBackACommit(t *testing.T) {
	c := Start(t, Options{Size: 3, Proxy: true})
	leader := c.Leader()
	for _, follower := range c.Others(leader) {
		c.Shape(leader, follower, Shape{Delay: 100 * time.Millisecond, BitsPerSecond: 8_000_000})
	}
	start := time.Now()
	_, err := leader.Client().Put(Context(t), "k", strings.Repeat("v", 200_000))
	must(t, err)
	if took := time.Since(start); took < 300*time.Millisecond {
		t.Errorf("200 kB were committed in %v over links of 1 MB/s and 100 ms", took)
	}
}
