package etcdfile

import (
	"slices"
)

// Position says how far a stopped member had got in its cluster's log.
type Position struct {
	// Applied is the last entry up to which the database lacks no write.
	Applied uint64 `json:"applied"`
	// Committed is the last entry that the member's files show to be committed.
	// After an unclean stop, the member may have known of later ones.
	Committed uint64 `json:"committed"`
	// Last is the last entry that the member has, committed or not.
	Last uint64 `json:"last"`
	// Clean says that etcd closed its log in good order, which saves the commit
	// index. It applies all that it knows to be committed before it does so.
	Clean bool `json:"clean"`
}

func (s *logSummary) position(clean bool) Position {
	p := Position{Committed: max(s.commit, s.db.Index), Clean: clean}
	p.Last = max(s.last, p.Committed)
	p.Applied = p.Committed
	// etcd 3.4, which records no term, moves its index only when keys change. A
	// request that failed then looks like one that was never applied.
	if clean && s.db.Term == 0 {
		return p
	}
	// The entries that a snapshot from the leader stands for are not in the log.
	if s.first > s.db.Index+1 || s.last < p.Committed {
		p.Applied = s.db.Index
		return p
	}
	committed := slices.DeleteFunc(slices.Clone(s.doubts), func(d doubt) bool { return d.index > p.Committed })
	if index, lost := firstLost(committed); lost {
		p.Applied = index - 1
	}
	for _, c := range s.changes {
		if c.index > s.db.Index && !clean {
			p.Applied = min(p.Applied, c.index-1)
		}
	}
	return p
}
