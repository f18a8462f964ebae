package archive

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/archive/target"
)

// cutoff returns the oldest time that must stay restorable.
func (r *runner) cutoff() time.Time {
	if r.Retention == 0 {
		return time.Time{}
	}
	return time.Now().Add(-r.Retention)
}

// expire deletes what no point since cutoff needs, and returns the segments that are left.
//
// The oldest base that stays is the last before cutoff that is whole and not
// suspect, so there is always one. The last verified base stays too, with its segments.
func (c *Catalog) expire(ctx context.Context, t target.Target, cutoff time.Time) (segmentFiles, error) {
	var oldest, newest, verified, verifiedEnd uint64
	for _, span := range c.Spans {
		for i, base := range span.Bases {
			if !base.Time.After(cutoff) && !hasNumber(c.suspect, base.Segment) {
				oldest = base.Segment
			}
			if hasNumber(c.verified, base.Segment) {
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
		return expiredBase(f) || !hasNumber(c.baseFiles, f.first) && f.first < newest
	}
	// A base goes before what it needs, so that an interruption leaves no base that is half there.
	needless := slices.Concat(
		filter(c.baseFiles, expiredBase), filter(c.verified, expiredBase), filter(c.suspect, expiredBase),
		filter(c.parts, needlessPart), filter(c.segments, expiredSegment), c.covered)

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
