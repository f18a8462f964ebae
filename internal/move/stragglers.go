package move

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
)

const (
	// claimTime is how long members have to own up to a revision or a renewal.
	claimTime = 1500 * time.Millisecond
	// A straggler's write is remembered for quietTime.
	quietTime = 10 * time.Second
	// maxSuspects bounds the revisions that wait to be claimed. Later ones go unjudged.
	maxSuspects = 1 << 17
	// sampledLeases is how many leases each survey asks the source about.
	sampledLeases = 256
	// The source gives whole seconds, so a smaller gain need not be a renewal.
	renewalGain   = 1500 * time.Millisecond
	shownKeyBytes = 128
)

// stragglers finds the clients that still use the source directly. Their writes are
// the revisions that no member has passed on, and their leases are those that gain
// time although no member renewed them. It only warns: the fence and the guard are
// what keeps a cutover safe.
type stragglers struct {
	// since is when the search began, and heard the index of the last Passed taken.
	since time.Time
	heard uint64

	suspects []suspect
	claimed  map[int64]bool
	// direct has a count for each recent survey that found any.
	direct []directWrites

	leases map[int64]*sample
	// The next sample starts at the lease with this place in the view's order.
	cursor     int
	sourceTerm uint64
}

type suspect struct {
	revision int64
	at       time.Time
	key      []byte
}

type directWrites struct {
	last  suspect
	count int
}

// sample is what is known of one lease. Zero times are unknown.
type sample struct {
	passedAt time.Time
	// ends is when the source said that it would. It has gained time so often, last
	// at gainedAt. A single gain may be a renewal that a member is yet to tell of.
	ends, gainedAt time.Time
	gains          int
}

// noteRevision takes a revision that is about to be applied to a view. The end of a
// lease is nobody's write, and looks like any deletion of a leased key.
func (s *stragglers) noteRevision(now time.Time, view *state.View, r *feed.Revision) {
	if s.since.IsZero() || len(s.suspects) >= maxSuspects || view.Move.Mode != state.Following {
		return
	}
	for change := range r.Changes() {
		key, _ := protowire.ConsumeBytes(change.KeyValue[min(1, len(change.KeyValue)):])
		if change.Delete {
			found, err := view.KV.Range(&pb.RangeRequest{Key: key})
			if err != nil || len(found.Kvs) == 0 || found.Kvs[0].Lease != 0 {
				return
			}
		}
		s.suspects = append(s.suspects, suspect{r.Number, now, bytes.Clone(key[:min(len(key), shownKeyBytes)])})
		return
	}
}

func (s *stragglers) hear(now time.Time, view *state.View) {
	if s.since.IsZero() {
		*s = stragglers{since: now, claimed: map[int64]bool{}, leases: map[int64]*sample{}}
	}
	for _, passed := range view.Passed {
		if passed.Index <= s.heard {
			continue
		}
		for _, revision := range passed.Revisions {
			s.claimed[revision] = true
		}
		for _, id := range passed.Renewed {
			s.leases[id] = &sample{passedAt: now}
		}
	}
	s.heard = view.Index
}

func (s *stragglers) judgeWrites(now time.Time, view *state.View) {
	var found directWrites
	for len(s.suspects) > 0 && now.Sub(s.suspects[0].at) >= claimTime {
		if !s.claimed[s.suspects[0].revision] {
			found = directWrites{s.suspects[0], found.count + 1}
		}
		s.suspects = s.suspects[1:]
	}
	if found.count > 0 {
		s.direct = append(s.direct, found)
	}
	s.direct = slices.DeleteFunc(s.direct, func(d directWrites) bool { return now.Sub(d.last.at) > quietTime })
	needed := view.KV.Revision() + 1
	if len(s.suspects) > 0 {
		needed = min(needed, s.suspects[0].revision)
	}
	maps.DeleteFunc(s.claimed, func(revision int64, _ bool) bool { return revision < needed })
}

// choose returns the next leases to ask about. It passes over those that a member
// has renewed lately.
func (s *stragglers) choose(now time.Time, view *state.View) (ids []int64) {
	// The copy waits while this runs, so leases that have ended are forgotten in bulk.
	if len(s.leases) > 2*view.Leases.Len() {
		maps.DeleteFunc(s.leases, func(id int64, _ *sample) bool {
			_, live := view.Leases.Get(id)
			return !live
		})
	}
	start := s.cursor
	s.cursor = 0
	place := 0
	for l := range view.Leases.All() {
		known := s.leases[l.ID]
		if place >= start && (known == nil || now.Sub(known.passedAt) > halfLife(l.TTL())) {
			if len(ids) == sampledLeases {
				s.cursor = place
				break
			}
			ids = append(ids, l.ID)
		}
		place++
	}
	return ids
}

// halfLife is a time in which the holder of a lease renews it.
func halfLife(ttl int64) time.Duration { return time.Duration(ttl)*time.Second/2 + 2*claimTime }

func (s *stragglers) judgeLeases(now time.Time, ids, seconds []int64, term uint64) {
	if term != s.sourceTerm {
		// An election on etcd fills every lease.
		s.sourceTerm = term
		for _, known := range s.leases {
			known.ends = time.Time{}
		}
	}
	for i, id := range ids {
		if s.leases[id] == nil {
			s.leases[id] = new(sample)
		}
		known := s.leases[id]
		ends := now.Add(time.Duration(seconds[i]) * time.Second)
		switch {
		case known.ends.IsZero():
			known.ends = ends
		case seconds[i] > 0 && ends.Sub(known.ends) > renewalGain:
			known.ends = ends
			known.gains++
			known.gainedAt = now
		}
	}
}

func (s *stragglers) summary(now time.Time, view *state.View) state.Stragglers {
	summary := state.Stragglers{Known: now.Sub(s.since) >= claimTime+surveyInterval}
	for _, d := range s.direct {
		summary.Writes += d.count
		summary.Key = d.last.key
	}
	for id, known := range s.leases {
		if known.gains == 0 {
			continue
		}
		l, live := view.Leases.Get(id)
		age := now.Sub(known.gainedAt)
		if live && age <= halfLife(l.TTL()) && (known.gains > 1 || age >= surveyInterval) {
			summary.Leases++
			summary.Lease = max(summary.Lease, id)
		}
	}
	return summary
}

func (l *Leader) findStragglers(ctx context.Context, view *state.View) error {
	var ids []int64
	l.locked(func() {
		now := l.member.Now()
		view = l.member.View()
		l.stragglers.hear(now, view)
		l.stragglers.judgeWrites(now, view)
		l.report.Stragglers = l.stragglers.summary(now, view)
		ids = l.stragglers.choose(now, view)
	})
	if len(ids) == 0 {
		return nil
	}
	ctx, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := l.member.Now()
	seconds, term, err := l.member.Source(view.Move).TimesToLive(ctx, ids)
	// Slow answers would look like time gained.
	if err == nil && l.member.Now().Sub(began) < renewalGain-time.Second {
		l.locked(func() { l.stragglers.judgeLeases(began, ids, seconds, term) })
	}
	return err
}

// checkStragglers waits until this leader has looked for long enough.
func (l *Leader) checkStragglers(ctx context.Context) error {
	ctx, cancel := l.member.WithTimeout(ctx, quietTime)
	defer cancel()
	const remedy = "move it over first, or use --ignore-stragglers"
	for {
		var found state.Stragglers
		l.locked(func() { found = l.report.Stragglers })
		switch {
		case found.Writes > 0:
			return fmt.Errorf("a client has written to the source directly in the last %v, last to the key %q; %s", quietTime, found.Key, remedy)
		case found.Leases > 0:
			return fmt.Errorf("a client renews the lease %x on the source directly; %s", found.Lease, remedy)
		case found.Known:
			return nil
		case l.member.Sleep(ctx, idleInterval) != nil:
			return fmt.Errorf("cannot tell whether a client still uses the source directly; %s", remedy)
		}
	}
}
