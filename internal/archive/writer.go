package archive

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// segmentBytes ends a segment early. A revision is never split, so it may be exceeded by one.
	segmentBytes = 4 << 20
	// stopTimeout is how long a runner that is told to stop may take to store what it has.
	stopTimeout = 5 * time.Second
)

// writer stores one feed, for as long as that lasts and no other runner takes
// over. One goroutine makes segments, a second bases and hashes, and a third
// does the upkeep, so that slow work never delays a segment.
type writer struct {
	*runner

	// These belong to the goroutine that makes segments.
	feed      *feed.Feed
	position  feed.Position
	next      segmentHeader
	body      []byte
	changed   bool // The body holds more than the passing of time.
	serial    uint64
	storedAt  time.Time // It is zero until this writer has stored a segment.
	storedSum string

	// mu guards stored, the header of the last segment in the target, against other goroutines.
	mu       sync.Mutex
	stored   segmentHeader
	advanced wake.Broadcast

	// base is the newest from which stored can be restored, or nil.
	base atomic.Pointer[Base]
	// These are left for the next segment to record.
	hash       atomic.Pointer[feed.Hash]
	snapshotAt atomic.Pointer[feed.Position]

	upkeepDue wake.Signal
}

func newWriter(r *runner, after segmentHeader, sum string, base *Base) *writer {
	w := &writer{
		runner:    r,
		position:  feed.Position{ClusterID: after.ClusterID, Revision: after.Revision, Digest: after.Digest, Compacted: after.Compacted},
		next:      after,
		stored:    after,
		storedSum: sum,
		upkeepDue: wake.NewSignal(),
	}
	w.base.Store(base)
	return w
}

// run returns why the writer ended.
func (w *writer) run(ctx context.Context) (err error) {
	w.feed, err = w.source.Resume(w.position)
	if err != nil {
		return err
	}
	defer w.feed.Close()
	w.metrics.feed.Store(w.feed)
	defer w.metrics.feed.Store(nil)

	// Segments go on for a little after ctx has ended.
	lingering, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	var others sync.WaitGroup
	defer others.Wait()
	defer giveUp()
	defer stop()
	after := w.stored.Number
	others.Go(func() { w.takeBasesAndHashes(ctx, after) })
	others.Go(func() { w.keepUp(ctx) })
	others.Go(func() {
		<-ctx.Done()
		_ = wake.Sleep(lingering, stopTimeout)
		giveUp()
	})

	for ctx.Err() == nil {
		if err := w.step(lingering); err != nil {
			return err
		}
	}
	return w.finish(lingering)
}

// finish stores every write that was acknowledged before now, and tells other runners not to wait.
func (w *writer) finish(ctx context.Context) error {
	if w.storedAt.IsZero() {
		return nil
	}
	var err error
	for serial := w.feed.RequestMark(); err == nil && w.serial < serial; {
		err = w.step(ctx)
	}
	if err == nil {
		err = w.store(ctx, true)
	}
	if err != nil {
		w.log.Warn("stopped before the last changes were stored", "error", err, "newest-good-point", w.metrics.describeNewest())
		return err
	}
	w.log.Info("stopped", "newest-good-point", w.metrics.describeNewest())
	return nil
}

// step collects about an interval of the feed, and stores it if it is worth a segment.
func (w *writer) step(ctx context.Context) error {
	ended := w.collect(ctx)
	heartbeat := len(w.body) > 0 && time.Since(w.storedAt) > heartbeatIntervals*w.interval-w.interval/2
	if w.changed || heartbeat {
		if err := w.store(ctx, false); err != nil {
			return err
		}
	}
	return ended
}

// collect reads up to a fresh mark, so that a segment has the leases of nearly all its keys.
func (w *writer) collect(ctx context.Context) error {
	waiting, cancel := context.WithTimeout(ctx, w.interval*3/2)
	defer cancel()
	for len(w.body) < segmentBytes && waiting.Err() == nil {
		u, err := w.feed.Next(waiting)
		if waiting.Err() != nil && errors.Is(err, waiting.Err()) {
			break
		}
		if err != nil {
			return err
		}
		w.add(u)
		if u.Mark != nil && time.Since(u.Mark.Time) < w.interval {
			break
		}
	}
	return ctx.Err()
}

func (w *writer) add(u feed.Update) {
	w.position.Advance(u)
	if u.Mark == nil {
		w.changed = true
	} else {
		w.addMark(u.Mark)
	}
	w.body = feed.AppendUpdate(w.body, u)
}

func (w *writer) addMark(mark *feed.Mark) {
	// A lease may have come and gone between two marks and still be in a snapshot,
	// so the next mark after one lists all that are left.
	if at := w.snapshotAt.Swap(nil); at != nil {
		mark.AllLeases = true
		mark.Revoked = nil
		mark.Granted = make([]etcdfile.Lease, 0, len(w.position.Leases))
		for id, ttl := range w.position.Leases {
			mark.Granted = append(mark.Granted, etcdfile.Lease{ID: id, TTL: ttl})
		}
		// Until the span's first write, only the snapshot knows the digest.
		if at.Revision == w.position.Revision && w.position.Digest == 0 {
			w.position.Digest = at.Digest
		}
	}
	if mark.AllLeases || len(mark.Granted)+len(mark.Revoked) > 0 || mark.Compacted != w.next.Compacted ||
		mark.Auth != w.next.Auth || w.hash.Load() != nil {
		w.changed = true
	}
	mark.Time = roundUp(mark.Time)
	w.serial = mark.Serial
	w.next.Compacted = mark.Compacted
	w.next.Auth = mark.Auth
	w.next.Marked = mark.Time
}

// store makes a segment of the body. While the target is away, the feed's spool holds what follows.
func (w *writer) store(ctx context.Context, stopped bool) error {
	h := w.next
	h.Number = w.stored.Number + 1
	h.Previous = w.storedSum
	h.Revision = w.position.Revision
	h.Digest = w.position.Digest
	h.Hash = w.hash.Load()
	h.Interval = w.interval
	h.Restorable = w.base.Load() != nil
	h.Stopped = stopped
	data, sum, err := encodeRecord(h, w.body, w.Recipients)
	if err != nil {
		return err
	}
	if err := w.create(ctx, fileName(segmentsFolder, h.Number), data); err != nil {
		return err
	}
	if err := w.checkStillWriter(ctx, h.Number); err != nil {
		return err
	}
	if w.storedAt.IsZero() {
		w.log.Info("writing the backup", "target", w.Target.String(), "segment", h.Number, "revision", h.Revision)
		w.metrics.writing.Set(1)
	}
	w.metrics.observe(h)
	w.body = w.body[:0]
	if cap(w.body) > 2*segmentBytes {
		w.body = nil
	}
	w.changed = false
	w.storedAt = time.Now()
	w.storedSum = sum
	w.mu.Lock()
	w.stored = h
	w.mu.Unlock()
	w.hash.CompareAndSwap(h.Hash, nil)
	w.advanced.Raise()
	return nil
}

// checkStillWriter looks for later segments, if this runner was silent for long
// enough to be replaced. The number that it has just used may have been free only
// because its successor has packed or expired that segment.
func (w *writer) checkStillWriter(ctx context.Context, number uint64) error {
	// Round(0) selects the wall clock, which also runs while the machine is suspended.
	if time.Since(w.storedAt.Round(0)) < takeoverIntervals*w.interval {
		return nil
	}
	return w.retry(ctx, "read the target", func() error {
		later, err := listNumbered(ctx, w.Target, segmentsFolder, number+1)
		if slices.ContainsFunc(later, func(f numberedFile) bool { return f.last > number }) {
			return errReplaced
		}
		return err
	})
}

// awaitStored waits until the last segment in the target meets a condition.
func (w *writer) awaitStored(ctx context.Context, met func(segmentHeader) bool) (segmentHeader, error) {
	for {
		advanced := w.advanced.Next()
		w.mu.Lock()
		stored := w.stored
		w.mu.Unlock()
		if met(stored) {
			return stored, ctx.Err()
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return stored, ctx.Err()
		}
	}
}
