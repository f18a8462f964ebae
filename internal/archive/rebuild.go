package archive

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
)

// GuessedTTL is given, in seconds, to a lease that has keys and is in no mark.
// It lived for less than one interval, or was granted after the last mark.
const GuessedTTL = 60

// Rebuilt is the cluster as it was at one point. Close it to free its temporary files.
type Rebuilt struct {
	// The point's time is that of the last mark at or before its revision.
	Point
	Timeline  int   `json:"timeline"`
	Compacted int64 `json:"compacted"`
	Keys      int   `json:"keys"`
	Leases    int   `json:"leases"`
	// Warnings tell of what the user may not expect.
	Warnings []string `json:"warnings,omitempty"`

	// ClusterID is that of the source at the point.
	ClusterID uint64 `json:"cluster"`
	// Superseded means that the source has since gone on to another timeline.
	Superseded bool `json:"superseded,omitzero"`

	history *history
	live    *liveRows
	leases  map[int64]int64
	// staleAuth means that users or roles changed between the base and the point.
	staleAuth bool
}

// Rebuild fetches and checks all that a point needs. If a base cannot be read,
// it goes on from an earlier one.
func (r *Reader) Rebuild(ctx context.Context, goal Goal) (*Rebuilt, error) {
	catalog, err := List(ctx, r.Target)
	if err != nil {
		return nil, err
	}
	span, err := catalog.find(goal)
	if err != nil {
		return nil, err
	}
	good := ends(catalog.Spans, span)
	var fault error
	for _, base := range slices.Backward(span.Bases) {
		if goal.compare(base.Point) > 0 {
			good = append(good, base.Point)
			continue
		}
		h, err := r.openHistory(ctx, base)
		if isUnreadable(err) {
			fault = cmp.Or(fault, err)
			continue
		}
		if err != nil {
			return nil, err
		}
		b, err := r.replay(ctx, h, catalog.segments, span, goal)
		if err == nil {
			b.Superseded = catalog.last != nil && catalog.last.Timeline > b.Timeline
			b.warn(catalog, goal, fault)
			return b, nil
		}
		h.close()
		if !isUnreadable(err) {
			return nil, err
		}
		return nil, goal.withNearest(cmp.Or(fault, err), append(good, h.reached))
	}
	if errors.Is(fault, ErrKey) {
		// The other spans most likely need the same key.
		return nil, fmt.Errorf("%w; with the right key, the good points are from %s to %s", fault, span.From, span.To)
	}
	return nil, goal.withNearest(fault, good)
}

// isUnreadable tells a fault in one file from a failure to reach the target or to use the disk.
func isUnreadable(err error) bool { return errors.Is(err, ErrDamaged) || errors.Is(err, ErrKey) }

// replay takes a history from its base to the goal.
func (r *Reader) replay(ctx context.Context, h *history, listed segmentFiles, span *Span, goal Goal) (*Rebuilt, error) {
	marked := feed.Position{Compacted: h.db.Compacted, Leases: map[int64]int64{}}
	for _, lease := range h.db.Leases {
		marked.Leases[lease.ID] = lease.TTL
	}
	b := &Rebuilt{Point: h.base.Point, Timeline: span.Timeline, ClusterID: span.ClusterID, history: h}
	// A key at the goal may have a lease that only the next mark knows.
	var next []etcdfile.Lease
	err := h.extend(ctx, r, listed, span.lastSegment, func(mark *feed.Mark) error {
		point := Point{Revision: mark.Revision, Time: mark.Time}
		if goal.compare(point) > 0 {
			next = mark.Granted
			return errEnough
		}
		marked.Advance(feed.Update{Mark: mark})
		b.Point = point
		b.staleAuth = mark.Auth.Known && mark.Auth != h.base.Auth && mark.Time.After(h.base.Time)
		return nil
	})
	// A fault beyond the goal does not matter.
	if err != nil && (!isUnreadable(err) || goal.compare(h.reached) < 0) {
		return nil, err
	}
	if goal.Time.IsZero() {
		b.Revision = cmp.Or(goal.Revision, h.reached.Revision)
	}
	b.Compacted = marked.Compacted
	b.live, err = h.findLive(ctx, b.Compacted, b.Revision)
	if err != nil {
		return nil, err
	}
	b.Keys = b.live.keys
	b.leases = marked.Leases
	b.completeLeases(slices.Concat(h.db.Leases, next))
	return b, nil
}

// completeLeases gives every key its lease, so that none outlives its owner.
func (b *Rebuilt) completeLeases(known []etcdfile.Lease) {
	missing := maps.Clone(b.live.leases)
	maps.DeleteFunc(missing, func(id int64, _ bool) bool { return b.leases[id] != 0 })
	for _, lease := range known {
		if missing[lease.ID] {
			b.leases[lease.ID] = lease.TTL
			delete(missing, lease.ID)
		}
	}
	for id := range missing {
		b.leases[id] = GuessedTTL
	}
	if len(missing) > 0 {
		b.Warnings = append(b.Warnings, fmt.Sprintf("the backup never saw the TTL of %d of the leases, which get %d s", len(missing), GuessedTTL))
	}
	b.Leases = len(b.leases)
}

func (b *Rebuilt) warn(catalog *Catalog, goal Goal, skipped error) {
	if skipped != nil {
		b.Warnings = append(b.Warnings, fmt.Sprintf("an earlier base was used, with its users and roles, because %v", skipped))
	} else if b.staleAuth {
		b.Warnings = append(b.Warnings, fmt.Sprintf("users and roles are as they were at %s, and had changed by this point", b.history.base.Point))
	}
	if goal.isNewest() && catalog.Pending != "" {
		b.Warnings = append(b.Warnings, "later changes cannot be restored until they have a base, because "+catalog.Pending)
	}
	// A source that lost its data and started empty is backed up like any other.
	for _, span := range slices.Backward(catalog.Spans) {
		if goal == (Goal{}) && span.Timeline < b.Timeline {
			b.Warnings = append(b.Warnings, fmt.Sprintf("the source was restored, emptied or replaced after %s: for that point, give --timeline %d", span.To, span.Timeline))
			break
		}
	}
	if behind := goal.Time.Sub(b.Time); !goal.Time.IsZero() && catalog.last != nil && behind > heartbeatIntervals*catalog.last.Interval {
		b.Warnings = append(b.Warnings, fmt.Sprintf("no time was recorded in the %s before %s: any revisions made then can be restored by --revision", behind, goal))
	}
}

// Close frees the temporary files.
func (b *Rebuilt) Close() { b.history.close() }

// EachKey visits the keys that begin with a prefix, in no particular order.
func (b *Rebuilt) EachKey(ctx context.Context, prefix []byte, visit func(*mvccpb.KeyValue)) error {
	live := b.live.at[b.Revision]
	return b.history.rows(ctx, "reading keys", b.Revision, func(row int, c etcdfile.Change) error {
		if key, _ := keyAndLease(c.KeyValue); !live.has(row) || !bytes.HasPrefix(key, prefix) {
			return nil
		}
		kv := new(mvccpb.KeyValue)
		if err := proto.Unmarshal(c.KeyValue, kv); err != nil {
			return damagedf("revision %d: %v", c.Revision, err)
		}
		visit(kv)
		return nil
	})
}

// WriteSnapshot fills an empty file with a snapshot in etcd's format, whose
// history is compacted as the source's was.
func (b *Rebuilt) WriteSnapshot(ctx context.Context, file *os.File) error {
	w := etcdfile.NewWriter(file)
	kept := b.live.at[b.Compacted]
	err := b.history.rows(ctx, "writing the snapshot", b.Revision, func(row int, c etcdfile.Change) error {
		if c.Revision < b.Compacted && !kept.has(row) {
			return nil
		}
		return w.Add(c)
	})
	if err != nil {
		return err
	}
	contents := b.history.db.Contents
	contents.Compacted = b.Compacted
	contents.Leases = nil
	for id, ttl := range b.leases {
		contents.Leases = append(contents.Leases, etcdfile.Lease{ID: id, TTL: ttl})
	}
	if err := w.Finish(contents); err != nil {
		return err
	}
	sum := sha256.New()
	if _, err := io.CopyBuffer(sum, io.NewSectionReader(file, 0, w.Size()), make([]byte, 1<<20)); err != nil {
		return err
	}
	_, err = file.WriteAt(sum.Sum(nil), w.Size())
	return err
}
