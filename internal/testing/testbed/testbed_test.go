package testbed

import (
	"context"
	"testing"
	"time"
)

// Tests that cut a member off prove nothing unless the cut holds both ways, so
// this checks it on the reference server.
func TestIsolatedLeaderLosesOfficeAndRejoinsOnceHealed(t *testing.T) {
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
