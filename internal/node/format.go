package node

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// foundingFormat returns the format at which a new cluster starts. Several
// founders must begin with equal states before any has heard from another.
func (n *Node) foundingFormat(founded *member.Cluster) uint32 {
	if founded == nil || len(founded.Members) > 1 || n.cfg.HoldFormat {
		return wire.Format1
	}
	return wire.NewestFormat
}

// followFormat brings this member's files to the cluster's format. It runs at
// each start, and before a view with a new format is published. The identity
// file goes first, so that an older release never opens what it would misread.
func (n *Node) followFormat(format uint32) error {
	if format <= n.cfg.Dir.Format() {
		return nil
	}
	if err := n.cfg.Dir.RaiseFormat(format); err != nil {
		return err
	}
	if err := n.log.UseFormat2(); err != nil {
		return err
	}
	n.logger.Info("the cluster's format was raised; releases that lack it can no longer run this member", "format", format)
	return nil
}

// greeting is a member.Greetings that includes this member.
func (n *Node) greeting(id uint64) (wire.Hello, bool) {
	if id == n.id.MemberID {
		return wire.Hello{Format: wire.NewestFormat, HoldFormat: n.cfg.HoldFormat}, true
	}
	return n.transport.Greeting(id)
}

// raiseFormat raises the cluster's format, if this member leads at a time when
// no member is in the way.
func (n *Node) raiseFormat() error {
	for !n.cfg.HoldFormat && n.ctx.Err() == nil && n.View().Cluster.Format < wire.NewestFormat {
		changed := n.Changed()
		if format, ok := n.View().Cluster.NextFormat(n.greeting); ok && n.leads() {
			n.tell(func(r *replica.Replica) { r.RaiseFormat(format) })
		}
		// A member that starts changes the view. Under load every batch does,
		// hence the pause.
		n.sleep(pollInterval)
		select {
		case <-changed:
		case <-time.After(n.cfg.Heartbeat):
		case <-n.ctx.Done():
		}
	}
	return nil
}

// awaitFormat returns once the cluster is at the given format, or says who keeps
// it from there. It gives members that are out of touch an election timeout to
// connect, since a cluster that has just started is about to be raised.
func (n *Node) awaitFormat(ctx context.Context, format uint32) error {
	if n.View().Cluster.Format >= format {
		return nil
	}
	// This member may only be behind.
	if _, err := n.Read(ctx); err != nil {
		return err
	}
	for began := time.Now(); ; n.sleep(pollInterval) {
		cluster := n.View().Cluster
		if cluster.Format >= format {
			return nil
		}
		blockers := cluster.Blockers(format, n.greeting)
		switch waited := time.Since(began); {
		case ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case n.ctx.Err() != nil:
			return rpctypes.ErrGRPCStopped
		case len(blockers.Old) > 0, len(blockers.Holding) > 0,
			len(blockers.Unreachable) > 0 && waited >= n.cfg.ElectionTimeout,
			waited >= n.RequestTimeout():
			return status.Errorf(codes.FailedPrecondition, "tenure: this request needs format %d, and the cluster is at format %d: %s",
				format, cluster.Format, describeBlockers(blockers))
		}
	}
}

func describeBlockers(b member.Blockers) string {
	if b.None() {
		return "every member can take it, but the leader has not raised it; check that the leader reaches them all"
	}
	var reasons []string
	add := func(members []member.Member, reason string) {
		for _, m := range members {
			reasons = append(reasons, fmt.Sprintf("member %q (%x) %s", m.Name, m.ID, reason))
		}
	}
	add(b.Old, "runs an older release")
	add(b.Holding, "runs with --hold-format")
	for _, m := range b.Unreachable {
		if m.Started() {
			add([]member.Member{m}, "is unreachable")
		} else {
			reasons = append(reasons, fmt.Sprintf("member %x was added but has never started", m.ID))
		}
	}
	return strings.Join(reasons, "; ")
}

func (n *Node) exportFormat() {
	f := promauto.With(n.cfg.Metrics)
	f.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_cluster_format", Help: "The format that the cluster is at.",
	}, func() float64 { return float64(n.View().Cluster.Format) })
	f.NewGauge(prometheus.GaugeOpts{
		Name: "tenure_member_format", Help: "The newest format that this member can take.",
	}).Set(float64(wire.NewestFormat))
	f.NewGauge(prometheus.GaugeOpts{
		Name: "tenure_member_holds_format", Help: "1 if this member runs with --hold-format.",
	}).Set(float64(one(n.cfg.HoldFormat)))
}
