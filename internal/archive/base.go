package archive

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// partBytes is how much of a snapshot goes into one file.
	partBytes = 4 << 20
	// After a failed base or hash, the pause doubles between these numbers of
	// intervals, because each attempt has a member read its whole store.
	shortestRestIntervals = 5
	longestRestIntervals  = 600
	// hashTimeout ends the wait for a member that is connected and does not answer.
	hashTimeout = 10 * time.Minute
)

// takeBasesAndHashes looks at each new segment, and does what is due.
func (w *writer) takeBasesAndHashes(ctx context.Context, after uint64) {
	hashedAt := time.Now()
	rest := shortestRestIntervals * w.interval
	for {
		stored, err := w.awaitStored(ctx, func(h segmentHeader) bool { return h.Number > after })
		if err != nil {
			return
		}
		after = stored.Number
		var what string
		switch reason := w.whyBaseIsDue(stored); {
		case reason != "":
			what = "take a base"
			err = w.takeBase(ctx, stored, reason)
			hashedAt = time.Time{}
		case w.HashInterval > 0 && time.Since(hashedAt) > w.HashInterval:
			what = "get a hash from the source"
			err = w.takeHash(ctx)
			if err == nil {
				hashedAt = time.Now()
			}
		}
		if err == nil || ctx.Err() != nil {
			rest = shortestRestIntervals * w.interval
			continue
		}
		w.metrics.failures.Inc()
		w.log.Error("cannot "+what+", and will try again", "error", err, "in", rest)
		_ = wake.Sleep(ctx, rest)
		rest = min(2*rest, longestRestIntervals*w.interval)
	}
}

func (w *writer) whyBaseIsDue(stored segmentHeader) string {
	switch base := w.base.Load(); {
	case base == nil:
		return "the newest segments need one"
	case base.Recipients != w.recipients:
		return "the recipients have changed"
	case stored.Auth.Known && stored.Auth != base.Auth && stored.Marked.After(base.Time):
		return "users or roles have changed"
	case time.Since(base.Time) > w.BaseInterval:
		return "the last one is older than the base interval"
	}
	return ""
}

// takeBase stores a snapshot that is newer than a stored segment.
func (w *writer) takeBase(ctx context.Context, after segmentHeader, reason string) error {
	w.log.Info("taking a base", "because", reason)
	snapshot, err := w.source.Snapshot(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = snapshot.Close() }() // It was only read.
	base := Base{
		Segment: after.Number, Point: Point{Revision: snapshot.Position.Revision, Time: roundUp(snapshot.Time)},
		Span: after.Span, Timeline: after.Timeline, ClusterID: after.ClusterID, Auth: snapshot.Auth, Bytes: snapshot.Reader().Size(),
		Recipients: w.recipients,
	}
	base.Parts, err = w.storeParts(ctx, base, snapshot.Reader())
	if err != nil {
		return err
	}
	if err := w.confirm(ctx, base.Point); err != nil {
		return err
	}
	w.snapshotAt.Store(&feed.Position{Revision: base.Revision, Digest: snapshot.Position.Digest})
	data, _, err := encodeRecord(base, nil, nil)
	if err != nil {
		return err
	}
	if err := w.create(ctx, fileName(basesFolder, base.Segment), data); err != nil {
		return err
	}
	w.base.Store(&base)
	w.upkeepDue.Raise()
	w.log.Info("stored a base", "revision", base.Revision, "bytes", base.Bytes)
	return nil
}

func (w *writer) storeParts(ctx context.Context, base Base, snapshot io.Reader) (parts int, err error) {
	progress := backup.Progress(func(step string, done, total int64) {
		w.log.Info(step, "done-bytes", done, "total-bytes", total)
	}).Every(10 * time.Second)
	buffer := make([]byte, min(base.Bytes, partBytes))
	for done := int64(0); done < base.Bytes; parts++ {
		plain := buffer[:min(base.Bytes-done, partBytes)]
		if _, err := io.ReadFull(snapshot, plain); err != nil {
			return 0, err
		}
		data, _, err := encodeRecord(partHeader{Base: base.Segment, Part: parts}, plain, w.Recipients)
		if err != nil {
			return 0, err
		}
		if err := errors.Join(w.create(ctx, pairName(partsFolder, base.Segment, uint64(parts)), data), ctx.Err()); err != nil {
			return 0, err
		}
		done += int64(len(plain))
		progress("storing a base", done, base.Bytes)
	}
	return parts, nil
}

// confirm waits until the segments have passed a point that the source reported
// on another connection. Had the source been restored in between, the feed
// would end first, and the point would not be mistaken for one of this span.
func (w *writer) confirm(ctx context.Context, p Point) error {
	_, err := w.awaitStored(ctx, func(h segmentHeader) bool { return h.Revision >= p.Revision && h.Marked.After(p.Time) })
	return err
}

// takeHash returns once the hash is in the target, so that it precedes the next base.
func (w *writer) takeHash(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, hashTimeout)
	defer cancel()
	hash, err := w.source.HashKV(asking, 0)
	if err != nil {
		return err
	}
	if err := w.confirm(ctx, Point{Revision: hash.Revision, Time: time.Now()}); err != nil {
		return err
	}
	w.hash.Store(&hash)
	_, err = w.awaitStored(ctx, func(segmentHeader) bool { return w.hash.Load() == nil })
	return err
}
