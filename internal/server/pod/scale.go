package pod

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wake"
)

const (
	tendInterval  = 2 * time.Second
	leaveInterval = 250 * time.Millisecond
	// leavePatience is how long a stopping pod tries to learn whether it is being
	// scaled away, before it takes its stop for a restart.
	leavePatience = 10 * time.Second
)

// Tend keeps the record and the membership in line with the StatefulSet. It returns
// when ctx ends, or when the member should stop: that is once life has ended, unless
// the pod is being scaled away and is still a member.
func (p *Pod) Tend(ctx, life context.Context, n *node.Node) {
	untilAsked, cancel := context.WithCancel(ctx)
	defer cancel()
	forget := context.AfterFunc(life, cancel)
	defer forget()
	p.follow(untilAsked, n)
	p.awaitRemoval(ctx, n)
}

// follow has every member write the record once, so that it is there after a
// reinstallation even without a quorum. From then on only the leader calls Kubernetes.
func (p *Pod) follow(ctx context.Context, n *node.Node) {
	if p.AwaitRecord(ctx, n.Status().ClusterID) != nil {
		return
	}
	for ; ctx.Err() == nil; _ = wake.Sleep(ctx, tendInterval) {
		if !leads(n) {
			continue
		}
		replicas, _, err := p.kube.scale(ctx, p.statefulSet)
		if err == nil {
			err = errors.Join(p.shrink(ctx, n, replicas), p.record(ctx, n.Status().ClusterID))
		}
		if err != nil && ctx.Err() == nil {
			p.warnings.Do(func() { p.log.Warn("cannot follow the StatefulSet", "error", err) })
		}
	}
}

// awaitRemoval keeps a pod that is being scaled away alive, since its vote may be
// needed to remove it and the others. Kubernetes ends the wait with the grace period.
func (p *Pod) awaitRemoval(ctx context.Context, n *node.Node) {
	leaving := false
	for began := time.Now(); ctx.Err() == nil; _ = wake.Sleep(ctx, leaveInterval) {
		replicas, _, err := p.kube.scale(ctx, p.statefulSet)
		switch {
		case errors.Is(err, errRefused), err != nil && !leaving && time.Since(began) > leavePatience:
			return
		case err != nil:
			continue
		case replicas == 0, p.ordinal < replicas:
			return
		case !leaving:
			leaving = true
			p.log.Info("the StatefulSet was scaled down; this member stops once it has been removed", "replicas", replicas)
		}
		if !leads(n) {
			continue
		}
		if err := p.shrink(ctx, n, replicas); err != nil && ctx.Err() == nil {
			p.warnings.Do(func() { p.log.Warn("cannot remove a member yet", "error", err) })
		}
	}
}

func leads(n *node.Node) bool {
	status := n.Status()
	return status.Leader == status.MemberID
}

// shrink removes, one at a time, the members whose pods are beyond replicas. Scaling
// to zero only stops the cluster, and so removes nobody.
func (p *Pod) shrink(ctx context.Context, n *node.Node, replicas int) error {
	for replicas > 0 && leads(n) {
		cluster := n.View().Cluster
		surplus := slices.DeleteFunc(slices.Clone(cluster.Members), func(m member.Member) bool {
			ordinal, ours := p.ordinalOf(m.Name)
			return !ours || ordinal < replicas
		})
		if len(surplus) == 0 {
			break
		}
		next := slices.MinFunc(surplus, func(a, b member.Member) int { return worth(n, a) - worth(n, b) })
		if err := remove(ctx, n, cluster, next); err != nil {
			return fmt.Errorf("remove %s: %w", next.Name, err)
		}
		p.log.Info("removed a member that the StatefulSet has no pod for", "name", next.Name, "replicas", replicas)
	}
	return nil
}

// worth orders the removals. Those that are down go first, which only helps the
// quorum, and the leader goes last, which saves handing over twice.
func worth(n *node.Node, m member.Member) int {
	switch {
	case m.ID == n.Status().MemberID:
		return 2
	case n.Connected(m.ID):
		return 1
	default:
		return 0
	}
}

func remove(ctx context.Context, n *node.Node, cluster *member.Cluster, m member.Member) error {
	if err := cluster.SafeToRemove(m.ID, n.Connected); err != nil {
		return err
	}
	removal := member.Remove(m.ID)
	removal.Caller.System = true
	_, err := n.Do(ctx, removal)
	return err
}
