package takeover

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state/member"
)

// stage is how far a member has come. The package comment explains each.
type stage int

const (
	waiting stage = iota
	fenced
	imported
)

// report is what a member says of itself and of its etcd data.
type report struct {
	Member uint64 `json:"member"`
	// Cluster is the membership as of Position.Committed.
	Cluster *member.Cluster `json:"cluster"`
	etcdfile.Position
	DatabaseBytes int64 `json:"databaseBytes"`
	// RoomBytes is how much the member can write before its disk runs short.
	RoomBytes int64 `json:"roomBytes"`
	Stage     stage `json:"stage"`
	// ImportedIndex is the Applied of the data that the member has imported.
	ImportedIndex uint64 `json:"importedIndex"`
}

// clusterWithDisks returns the membership to import with the report's data. It gives
// each member that imports a disk ID, the same whoever works it out. A member that
// lost its import before its first start could otherwise found the cluster again,
// empty and at the same place in the log, and raft would never notice.
func (r report) clusterWithDisks() *member.Cluster {
	c := *r.Cluster
	c.Members = slices.Clone(c.Members)
	for i, m := range c.Members {
		if m.Started() {
			c.Members[i].DiskID = (m.ID ^ (r.Applied << 1)) | 1
		}
	}
	return &c
}

// view is what one round of questions has shown.
type view struct {
	// cluster is the newest membership that anyone has reported.
	cluster *member.Cluster
	// reports are by member. They include this member's own.
	reports map[uint64]report
	// failures say why the other members that were asked gave none.
	failures map[uint64]error
	// serving is set if a member of this cluster runs Tenure's raft.
	serving bool
}

// awaited returns the members that take part. One that was added and never
// started has no data, and joins later like any new member.
func (v view) awaited() []member.Member {
	return slices.DeleteFunc(slices.Clone(v.cluster.Members), func(m member.Member) bool { return !m.Started() })
}

// newest returns the report of the member whose data is to be imported, out of
// those that answered. Members that have the same reports choose the same.
func (v view) newest() (best report) {
	for _, m := range v.awaited() {
		r, answered := v.reports[m.ID]
		if answered && (best.Member == 0 || r.Applied > best.Applied || r.Applied == best.Applied && r.Clean && !best.Clean) {
			best = r
		}
	}
	return best
}

func (v view) allReached(s stage) bool {
	return !slices.ContainsFunc(v.awaited(), func(m member.Member) bool { return v.reports[m.ID].Stage < s })
}

func (v view) furthestStage() (furthest stage) {
	for _, r := range v.reports {
		furthest = max(furthest, r.Stage)
	}
	return furthest
}

// obstacle is a reason not to go on, in words for the operator.
type obstacle struct {
	problem, advice string
	causes          []string
}

func (v view) obstacle() (obstacle, bool) {
	for _, check := range []func() (obstacle, bool){v.absent, v.writesInDoubt, v.importedOtherData, v.shortOfRoom} {
		if o, found := check(); found {
			return o, true
		}
	}
	return obstacle{}, false
}

func (v view) absent() (obstacle, bool) {
	var o obstacle
	var missing []member.Member
	var removals []string
	for _, m := range v.awaited() {
		if _, answered := v.reports[m.ID]; !answered {
			missing = append(missing, m)
			removals = append(removals, fmt.Sprintf("`etcdctl member remove %x`", m.ID))
			o.causes = append(o.causes, fmt.Sprintf("%s: %v", m.Name, cmp.Or(v.failures[m.ID], errNotAsked)))
		}
	}
	newest, _ := v.cluster.Get(v.newest().Member)
	o.problem = "waiting for " + describe(missing) + " to change from etcd to Tenure"
	o.advice = fmt.Sprintf("Stop etcd there with SIGTERM, and start Tenure in its place. "+
		"For a member that is gone for good, put etcd back on the others, run %s, and begin again. "+
		"If the others are no majority, start Tenure with --force-new-cluster on the newest of them, so far %q, and add new members to it; "+
		"writes that never reached it are then lost", strings.Join(removals, " or "), newest.Name)
	return o, len(missing) > 0 || newest.ID == 0
}

// writesInDoubt finds entries that etcd may have acknowledged, and that no
// database holds. etcd acknowledges a write once it has applied it, and a member
// that stops cleanly saves all that it has applied. So entries that are only in
// logs are usually harmless: the last leader is left with some that no quorum took.
//
// A member that was killed may have applied more than its files show, but only
// entries that it has, and that a quorum has too.
func (v view) writesInDoubt() (obstacle, bool) {
	applied := v.newest().Applied
	var suspects, killed []member.Member
	var voters, holders int
	for _, m := range v.cluster.Members {
		r := v.reports[m.ID]
		if r.Committed > applied && m.Started() {
			suspects = append(suspects, m)
		}
		if m.Learner {
			continue
		}
		voters++
		// A member that is not known to have started may just have.
		if r.Last > applied || !m.Started() {
			holders++
		}
		if r.Last > applied && !r.Clean {
			killed = append(killed, m)
		}
	}
	if len(suspects) == 0 && holders > voters/2 {
		suspects = killed
	}
	return obstacle{
		problem: fmt.Sprintf("etcd was not stopped cleanly on %s, and may have acknowledged writes after entry %d that no member's database holds",
			describe(suspects), applied),
		advice: "Put etcd back on every member, and wait until `etcdctl endpoint health --cluster` passes. " +
			"Then stop each with SIGTERM, wait for it to exit, and start Tenure again",
	}, len(suspects) > 0
}

// importedOtherData finds members that imported before etcd was put back by hand.
func (v view) importedOtherData() (obstacle, bool) {
	stale := slices.DeleteFunc(v.awaited(), func(m member.Member) bool {
		r := v.reports[m.ID]
		return r.Stage != imported || r.ImportedIndex == v.newest().Applied
	})
	return obstacle{
		problem: "etcd has run since its data was imported on " + describe(stale),
		advice:  "There, stop Tenure, delete tenure/ and the guard as if to put etcd back, and start Tenure again",
	}, len(stale) > 0
}

// shortOfRoom looks before anyone is fenced. A member needs room for its import,
// and for the download that it imports from.
func (v view) shortOfRoom() (obstacle, bool) {
	newest := v.newest()
	short := slices.DeleteFunc(v.awaited(), func(m member.Member) bool {
		r := v.reports[m.ID]
		return r.Stage != waiting || r.RoomBytes >= 2*newest.DatabaseBytes
	})
	return obstacle{
		problem: "waiting for disk space on " + describe(short),
		advice: fmt.Sprintf("Each member needs %s beyond its reserve, which is twice the size of the newest database",
			humanize.IBytes(uint64(2*newest.DatabaseBytes))),
	}, len(short) > 0
}

func describe(members []member.Member) string {
	var names []string
	for _, m := range members {
		names = append(names, fmt.Sprintf("member %s (%x)", m.Name, m.ID))
	}
	return strings.Join(names, " and ")
}
