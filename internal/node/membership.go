package node

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// pollInterval paces the rare waits for something that gives no signal.
const pollInterval = 5 * time.Millisecond

// publishSelf records this member's name, client URLs and disk in the cluster.
// Since that goes through the log, its answer also shows that the member has
// caught up.
func (n *Node) publishSelf() error {
	self := member.Member{ID: n.id.MemberID, Name: n.cfg.Name, ClientURLs: n.cfg.ClientURLs, DiskID: n.id.DiskID}
	for n.ctx.Err() == nil {
		_, err := n.Do(n.ctx, member.Publish(self))
		if m, _ := n.View().Cluster.Get(self.ID); m.DiskID != 0 && m.DiskID != self.DiskID {
			return n.mustRejoin(peer.ErrWiped)
		}
		if err == nil {
			close(n.ready)
			return nil
		}
		if n.ctx.Err() == nil {
			n.logger.Info("waiting for a quorum of the cluster", "cause", status.Convert(err).Message())
		}
		n.sleep(n.cfg.Heartbeat)
	}
	return nil
}

// followCluster acts on a change of members or alarms.
func (n *Node) followCluster(before, after *member.Cluster) {
	n.transport.SetCluster(after)
	for _, m := range after.Members {
		if old, known := before.Get(m.ID); !known || old.Learner != m.Learner || !slices.Equal(old.PeerURLs, m.PeerURLs) {
			n.logger.Info("member added or changed", "member", hex(m.ID), "peer-urls", m.PeerURLs, "learner", m.Learner)
		}
	}
	for _, m := range before.Members {
		if after.IsRemoved(m.ID) {
			n.logger.Info("member removed", "member", hex(m.ID))
		}
	}
	for _, a := range after.Alarms {
		if !slices.Contains(before.Alarms, a) {
			n.logger.Warn("alarm raised", "alarm", a.Type.String(), "member", hex(a.Member))
		}
	}
	if !before.IsRemoved(n.id.MemberID) {
		n.leaveIfRemoved(after)
	}
}

// leaveIfRemoved is a backstop. A removed member normally stops when another
// refuses it, which shows that the removal is known beyond itself. Until then
// the last remaining voter may need its vote to learn that it was committed.
func (n *Node) leaveIfRemoved(c *member.Cluster) {
	if c.IsRemoved(n.id.MemberID) {
		n.running.Go(func() {
			n.sleep(time.Minute)
			n.halt(ErrRemoved)
		})
	}
}

// checkPromotion refuses to promote a learner that is not keeping up.
func (n *Node) checkPromotion(ctx context.Context, c *wire.Command) error {
	view, err := n.Read(ctx)
	if err != nil {
		return err
	}
	subject, err := member.Subject(c)
	if err == nil {
		err = view.Cluster.Check(c)
	}
	if err != nil {
		return err
	}
	learner, _ := view.Cluster.Get(subject.ID)
	return n.awaitLearner(ctx, learner, view.Index)
}

// awaitLearner gives a learner a moment to apply what was committed when its
// promotion was asked for. One that cannot would stall the quorum that it joins.
func (n *Node) awaitLearner(ctx context.Context, learner member.Member, index uint64) error {
	for deadline := time.Now().Add(n.cfg.ElectionTimeout); time.Now().Before(deadline); {
		report, err := n.transport.Ask(ctx, learner.ID, 0, time.Until(deadline))
		if err != nil {
			break
		}
		if n.inThisCluster(report) && report.Applied >= index {
			return nil
		}
		n.sleep(10 * pollInterval)
	}
	return rpctypes.ErrGRPCLearnerNotReady
}

func (n *Node) inThisCluster(report wire.Report) bool {
	c, err := member.Unmarshal(report.Cluster)
	return err == nil && c.ID == n.id.ClusterID
}

// MoveLeader hands leadership from this member to the given voter, and returns
// once that one leads.
func (n *Node) MoveLeader(ctx context.Context, id uint64) error {
	if !n.leads() {
		return rpctypes.ErrGRPCNotLeader
	}
	if m, known := n.View().Cluster.Get(id); !known || m.Learner {
		return rpctypes.ErrGRPCBadLeaderTransferee
	}
	if id == n.Status().MemberID {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, n.RequestTimeout())
	defer cancel()
	return n.moveLeader(ctx, id)
}

func (n *Node) moveLeader(ctx context.Context, id uint64) error {
	n.tell(func(r *replica.Replica) { r.TransferLeadership(id) })
	for n.status.Load().Leader != id {
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return rpctypes.ErrGRPCTimeout
		case <-n.ctx.Done():
			return rpctypes.ErrGRPCStopped
		}
	}
	return nil
}

// StepDown gives leadership to the best placed voter, if this member leads and
// one is in touch. It waits for at most an election timeout.
func (n *Node) StepDown(ctx context.Context) {
	successor := ask(n, (*replica.Replica).Successor)
	if successor == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, n.cfg.ElectionTimeout)
	defer cancel()
	if err := n.moveLeader(ctx, successor); err != nil {
		n.logger.Warn("could not hand over leadership", "member", hex(successor))
	}
}
