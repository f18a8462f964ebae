package node

import (
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// catchUpPatience is how long a member that is asked for a hash waits for the revision.
const catchUpPatience = 500 * time.Millisecond

// reportSelf answers another member's question.
func (n *Node) reportSelf(hashRevision int64) wire.Report {
	view := n.View()
	// The asker may have applied a moment sooner.
	for patience := time.Now().Add(catchUpPatience); view.KV.Revision() < hashRevision && time.Now().Before(patience); view = n.View() {
		time.Sleep(pollInterval)
	}
	report := wire.Report{Cluster: view.Cluster.Marshal(), Applied: view.Index}
	if hashRevision > 0 {
		if hash, err := view.KV.HashKV(hashRevision); err == nil {
			report.Hash = hash.Sum
			report.HashRevision = hashRevision
			report.Compacted = hash.Compacted
		}
	}
	return report
}

// compareHashes returns the members that hold the view's revisions, by the hash
// that they give them. Those that cannot be compared just now are left out.
func (n *Node) compareHashes(ctx context.Context, view *state.View) (byHash map[uint32][]uint64, own uint32) {
	if len(view.Cluster.Members) < 2 {
		return nil, 0
	}
	began := time.Now()
	revision := view.KV.Revision()
	hash, err := view.KV.HashKV(revision)
	if err != nil {
		n.logger.Warn("could not hash the keys", "error", err)
		return nil, 0
	}
	patience := 2*catchUpPatience + 3*time.Since(began)
	byHash = map[uint32][]uint64{hash.Sum: {n.id.MemberID}}
	for _, m := range view.Cluster.Members {
		if m.ID == n.id.MemberID {
			continue
		}
		report, err := n.askForHash(ctx, m, revision, patience)
		if err == nil && n.inThisCluster(report) && report.MayBeFrom(m.ID) && report.HashRevision == revision && report.Compacted == hash.Compacted {
			byHash[report.Hash] = append(byHash[report.Hash], m.ID)
		}
	}
	return byHash, hash.Sum
}

// askForHash fetches a member's report. At the start there are no links yet, so
// only its URLs can be tried, and nothing is known of its distance.
func (n *Node) askForHash(ctx context.Context, m member.Member, revision int64, patience time.Duration) (wire.Report, error) {
	if n.transport != nil {
		return n.transport.Ask(ctx, m.ID, revision, patience)
	}
	ctx, cancel := context.WithTimeout(ctx, patience+askTimeout)
	defer cancel()
	return peer.Ask(ctx, n.cfg.DialPeer, m.PeerURLs, revision)
}

// checkAgainstPeers fails if others hold different keys and none agrees with
// this member.
func (n *Node) checkAgainstPeers(ctx context.Context) error {
	view := n.View()
	if byHash, own := n.compareHashes(ctx, view); len(byHash) > 1 && len(byHash[own]) == 1 {
		return n.mustRejoin(fmt.Errorf("this member's keys differ from the others' at revision %d", view.KV.Revision()))
	}
	return nil
}

// checkPeriodically has the leader raise CORRUPT for the members that disagree
// with a majority, or for member 0 if there is no majority to go by.
func (n *Node) checkPeriodically() error {
	if n.cfg.CorruptCheckInterval <= 0 {
		return nil
	}
	return n.every(n.cfg.CorruptCheckInterval, func() error {
		if !n.leads() {
			return nil
		}
		view := n.View()
		byHash, _ := n.compareHashes(n.ctx, view)
		if len(byHash) < 2 {
			return nil
		}
		n.logger.Error("the members' keys differ", "revision", view.KV.Revision())
		for _, id := range dissenters(byHash, len(view.Cluster.Members)) {
			n.setAlarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_CORRUPT, id)
		}
		return nil
	})
}

func dissenters(byHash map[uint32][]uint64, members int) []uint64 {
	var minority []uint64
	settled := false
	for _, ids := range byHash {
		if len(ids) > members/2 {
			settled = true
		} else {
			minority = append(minority, ids...)
		}
	}
	if !settled {
		return []uint64{0}
	}
	return minority
}
