package archive

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/archive/target"
)

const (
	// upkeepIntervals is the time between rounds of upkeep. One also follows each base.
	upkeepIntervals = 600
	// A pack is made once it would reach either of these.
	packSegments = 600
	packBytes    = 8 << 20
)

// keepUp applies the retention, packs segments, and notices files that have gone.
func (w *writer) keepUp(ctx context.Context) {
	ticker := time.NewTicker(upkeepIntervals * w.interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-w.upkeepDue:
		case <-ctx.Done():
			return
		}
		if err := w.upkeep(ctx); err != nil && ctx.Err() == nil {
			w.metrics.failures.Inc()
			w.log.Error("cannot tidy the target, and will try again", "error", err)
		}
	}
}

func (w *writer) upkeep(ctx context.Context) error {
	base := w.base.Load()
	catalog, err := List(ctx, w.Target)
	if err != nil {
		return err
	}
	for _, problem := range catalog.Problems {
		w.log.Error(problem.Text)
	}
	if catalog.currentBase() == nil {
		w.base.CompareAndSwap(base, nil)
	}
	var cutoff time.Time
	if w.Retention > 0 {
		cutoff = time.Now().Add(-w.Retention)
	}
	kept, err := catalog.expire(ctx, w.Target, cutoff)
	if err != nil {
		return err
	}
	return pack(ctx, w.Target, kept)
}

// expire deletes what no point since cutoff needs, and returns the segments that are left.
//
// The oldest base that stays is the last whole one before cutoff, so there is
// always one. The last verified base stays too, with its segments.
func (c *Catalog) expire(ctx context.Context, t target.Target, cutoff time.Time) (segmentFiles, error) {
	var oldest, newest, verified, verifiedEnd uint64
	for _, span := range c.Spans {
		for i, base := range span.Bases {
			if !base.Time.After(cutoff) {
				oldest = base.Segment
			}
			if c.Verified(base) {
				verified = base.Segment
				verifiedEnd = span.endOfBase(i)
			}
			newest = base.Segment
		}
	}
	expiredBase := func(f numberedFile) bool { return f.first < oldest && f.first != verified }
	expiredSegment := func(f numberedFile) bool {
		return f.last < oldest && (verified == 0 || f.last < verified || f.first > verifiedEnd)
	}
	// Parts with no base are those of an upload that is going on, unless a later one has finished.
	needlessPart := func(f numberedFile) bool {
		described := slices.ContainsFunc(c.baseFiles, func(base numberedFile) bool { return base.first == f.first })
		return expiredBase(f) || !described && f.first < newest
	}
	// A base goes before what it needs, so that an interruption leaves no base that is half there.
	needless := slices.Concat(
		filter(c.baseFiles, expiredBase), filter(c.verified, expiredBase), filter(c.parts, needlessPart),
		filter(c.segments, expiredSegment), c.covered)

	var unnoted error
	if oldest > 0 {
		// A full target may refuse the note, and then needs the deletions all the more.
		unnoted = createOnce(ctx, t, fileName(expiredFolder, oldest), []byte("\n"))
	}
	if unnoted == nil {
		needless = append(needless, filter(c.expired, func(f numberedFile) bool { return f.first < oldest })...)
	}
	err := errors.Join(unnoted, deleteAll(ctx, t, needless))
	return slices.DeleteFunc(slices.Clone(c.segments), expiredSegment), err
}

func filter(files []numberedFile, wanted func(numberedFile) bool) []numberedFile {
	return slices.DeleteFunc(slices.Clone(files), func(f numberedFile) bool { return !wanted(f) })
}

// createOnce creates a file whose name says what it holds, unless it is there already.
func createOnce(ctx context.Context, t target.Target, name string, data []byte) error {
	if err := t.Create(ctx, name, data); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func deleteAll(ctx context.Context, t target.Target, files []numberedFile) error {
	for _, file := range files {
		if err := errors.Join(t.Delete(ctx, file.name), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// pack joins runs of single segments into larger files, which are quicker to list
// and to fetch. It leaves the last segment alone: that is the name at which a
// runner that was replaced without knowing it is stopped.
func pack(ctx context.Context, t target.Target, files segmentFiles) error {
	var group []numberedFile
	var size int64
	var damage error
	for i, file := range files[:max(len(files)-1, 0)] {
		if file.first != file.last {
			continue
		}
		group = append(group, file)
		size += file.size
		next := files[i+1]
		if len(group) < packSegments && size+next.size <= packBytes && next.last == file.last+1 {
			continue
		}
		err := packGroup(ctx, t, group, size)
		if errors.Is(err, ErrDamaged) {
			damage = err
		} else if err != nil {
			return err
		}
		group = nil
		size = 0
	}
	return damage
}

func packGroup(ctx context.Context, t target.Target, group []numberedFile, size int64) error {
	if len(group) == 1 {
		return nil
	}
	joined := make([]byte, 0, size)
	err := readEach(ctx, t, group, func(_ numberedFile, data []byte) error {
		joined = append(joined, data...)
		return nil
	})
	if err != nil {
		return err
	}
	packed := numberedFile{first: group[0].first, last: group[len(group)-1].last}
	packed.name = pairName(segmentsFolder, packed.first, packed.last)
	if segments, err := parseSegments(packed, joined); err != nil {
		return damagedf("%s cannot be read", group[len(segments)].name)
	}
	if err := createOnce(ctx, t, packed.name, joined); err != nil {
		return err
	}
	return deleteAll(ctx, t, group)
}
