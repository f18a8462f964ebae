package node

import (
	"bytes"
	"log/slog"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/wire"
)

func TestRenewalIsAnsweredByAFollowerWhoseSyncsHang(t *testing.T) {
	c := newCluster(t, 3, nil)
	leader := c.leader()
	leader.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 1, TTL: 1000}))
	eventually(t, "format 2", func() bool { return leader.node().View().Cluster.Format >= wire.Format2 })
	follower := c.members[(slices.Index(c.members, leader)+1)%3]
	follower.stall()
	result, err := follower.node().Renew(t.Context(), []int64{1, 2})
	if err != nil || !slices.Equal(result.TTLs, []int64{1000, 0}) {
		t.Errorf("the renewal gave %v, %v", result.TTLs, err)
	}
	eventually(t, "the follower to report its disk", func() bool { return follower.node().StuckSync() != nil })
}

func faultyPart() error { panic("damage") }

func TestPanicStopsTheMemberAndItsStackIsLogged(t *testing.T) {
	var logged bytes.Buffer
	m := newCluster(t, 1, func(cfg *Config) { cfg.Logger = slog.New(slog.NewTextHandler(&logged, nil)) }).members[0]
	n := m.node()
	n.spawn("a part", faultyPart)
	<-n.Done()
	_ = m.stop()
	if !strings.Contains(n.Err().Error(), "a part failed: damage") || !strings.Contains(logged.String(), "node.faultyPart") {
		t.Errorf("it stopped with %v, and logged:\n%s", n.Err(), &logged)
	}
}
