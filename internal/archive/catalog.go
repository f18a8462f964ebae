package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/tenure-db/tenure/internal/archive/target"
)

// Catalog is what a target holds. It comes from the files' names and a few
// headers, so it needs no key, and does not see damage inside other files.
type Catalog struct {
	// Spans are in order of age.
	Spans []Span `json:"spans"`
	// Pending is set while the newest segments have no base, and says why they need one.
	Pending string `json:"pending,omitempty"`
	// Problems are files that are missing or damaged.
	Problems []Problem `json:"problems,omitempty"`
	// Suspect are the bases in which, or in whose segments, damage was found earlier.
	Suspect []Point `json:"suspect,omitempty"`
	Bytes   int64   `json:"bytes"`

	segments segmentFiles
	covered  []numberedFile
	// bases holds those that are whole, and the rest are the folders' files.
	bases                                        []Base
	baseFiles, parts, verified, suspect, expired []numberedFile
	// last is the newest segment that can be read, if there is one.
	last *segment
}

// Span is a stretch of history in which every point can be restored.
type Span struct {
	// Gap says why the points just before From cannot be restored. It is empty for the oldest span.
	Gap       string `json:"gap,omitempty"`
	Timeline  int    `json:"timeline"`
	ClusterID uint64 `json:"cluster"`
	From      Point  `json:"from"`
	To        Point  `json:"to"`
	Bases     []Base `json:"bases"`

	// lastSegment is below the first base's if that base is all that is left.
	lastSegment uint64
}

// endOfBase returns the last segment that belongs with one of the bases.
func (s Span) endOfBase(i int) uint64 {
	if i+1 < len(s.Bases) {
		return s.Bases[i+1].Segment
	}
	return s.lastSegment
}

// Problem is a fault at or from a segment.
type Problem struct {
	Segment uint64 `json:"segment"`
	Text    string `json:"text"`
}

// listAttempts bounds how often a listing is repeated because the target changed under it.
const listAttempts = 10

// List reads a target's catalog. It is safe while a runner writes.
//
// A listing is not atomic, so it can miss both a new pack and the files that went
// into it, or name a file that has just gone. A problem counts once it is seen twice running.
func List(ctx context.Context, t target.Target) (c *Catalog, err error) {
	var seen []Problem
	for range listAttempts {
		c, err = readCatalog(ctx, t)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil || len(c.Problems) == 0 || slices.Equal(c.Problems, seen) {
			break
		}
		seen = c.Problems
	}
	return c, err
}

func readCatalog(ctx context.Context, t target.Target) (c *Catalog, err error) {
	c = &Catalog{Spans: []Span{}}
	// A base is written after its parts and segments, so it is listed before them.
	for _, folder := range []struct {
		name  string
		files *[]numberedFile
	}{
		{basesFolder, &c.baseFiles}, {partsFolder, &c.parts},
		{verifiedFolder, &c.verified}, {suspectFolder, &c.suspect}, {expiredFolder, &c.expired},
	} {
		*folder.files, err = listNumbered(ctx, t, folder.name, 0)
		if err != nil {
			return nil, err
		}
	}
	c.segments, c.covered, err = listSegments(ctx, t)
	if err != nil {
		return nil, err
	}
	for _, file := range slices.Concat(c.baseFiles, c.parts, c.segments, c.covered) {
		c.Bytes += file.size
	}
	if err := c.readBases(ctx, t); err != nil {
		return nil, err
	}
	var before uint64
	for _, run := range c.segments.runs() {
		if err := c.addRun(ctx, t, run, before); err != nil {
			return nil, err
		}
		before = run.head()
	}
	c.addLoneBases()
	slices.SortFunc(c.Spans, func(a, b Span) int { return cmp.Compare(a.Bases[0].Segment, b.Bases[0].Segment) })
	if len(c.Spans) > 0 {
		c.Spans[0].Gap = ""
	}
	return c, nil
}

// note records damage as a problem, and returns any other error.
func (c *Catalog) note(segment uint64, err error) error {
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	c.Problems = append(c.Problems, Problem{Segment: segment, Text: err.Error()})
	return nil
}

func (c *Catalog) readBases(ctx context.Context, t target.Target) error {
	parts := map[string]bool{}
	for _, part := range c.parts {
		parts[part.name] = true
	}
	for _, file := range c.baseFiles {
		data, err := t.Read(ctx, file.name)
		if errors.Is(err, fs.ErrNotExist) {
			continue // Retention has just deleted it.
		}
		if err != nil {
			return err
		}
		var base Base
		_, _, err = cutRecord(file.name, data, &base)
		if err == nil && base.Segment != file.first {
			err = damagedf("%s holds base %d", file.name, base.Segment)
		}
		for i := 0; err == nil && i < base.Parts; i++ {
			if name := pairName(partsFolder, base.Segment, uint64(i)); !parts[name] {
				err = damagedf("%s is missing", name)
			}
		}
		if err == nil {
			c.bases = append(c.bases, base)
		}
		if err == nil && hasNumber(c.suspect, base.Segment) {
			c.Suspect = append(c.Suspect, base.Point)
		}
		if err := c.note(file.first, err); err != nil {
			return err
		}
	}
	return nil
}

// addRun adds the spans in files whose numbers are consecutive, and follow the
// segment before. Each header says where its span began, so it reads backwards,
// one file for each span.
func (c *Catalog) addRun(ctx context.Context, t target.Target, run segmentFiles, before uint64) error {
	start := run[0].first
	hole := "retention has deleted the segments between"
	if before > 0 && !slices.ContainsFunc(c.expired, func(f numberedFile) bool { return f.first >= start }) {
		hole = describeMissing(before+1, start-1)
		_ = c.note(before+1, damagedf("%s", hole))
	}
	for number := run.head(); number >= max(start, 1); {
		file := run.from(number)[0]
		data, err := t.Read(ctx, file.name)
		if err != nil {
			return err
		}
		segments, err := parseSegments(file, data)
		if good := file.first + uint64(len(segments)) - 1; good < number {
			if err := c.note(good+1, err); err != nil {
				return err
			}
			number = good
			continue
		}
		end := segments[number-file.first]
		gap := end.Gap
		if end.Span < start {
			gap = hole
		}
		c.addSpan(max(end.Span, start), end, gap)
		number = max(end.Span, 1) - 1
	}
	return nil
}

func describeMissing(first, last uint64) string {
	if first == last {
		return fmt.Sprintf("segment %d is missing", first)
	}
	return fmt.Sprintf("segments %d to %d are missing", first, last)
}

// addSpan adds the segments from first to end, if they have a base.
func (c *Catalog) addSpan(first uint64, end segment, gap string) {
	span := Span{Gap: gap, Timeline: end.Timeline, ClusterID: end.ClusterID, lastSegment: end.Number}
	for _, base := range c.bases {
		if base.Span == end.Span && first <= base.Segment && base.Segment <= end.Number && base.Revision <= end.Revision {
			span.Bases = append(span.Bases, base)
		}
	}
	if c.last == nil || end.Number > c.last.Number {
		end.body = nil
		c.last = &end
		c.Pending = ""
		if len(span.Bases) == 0 {
			c.Pending = cmp.Or(gap, "the backup has just begun")
		}
	}
	if len(span.Bases) == 0 {
		return
	}
	span.From = span.Bases[0].Point
	span.To = Point{Revision: end.Revision, Time: end.Marked}
	if newest := span.Bases[len(span.Bases)-1]; span.To.Time.Before(newest.Time) {
		span.To.Time = newest.Time
	}
	c.Spans = append(c.Spans, span)
}

// addLoneBases makes a span of one point from each base that has lost its segments.
func (c *Catalog) addLoneBases() {
	for _, base := range c.bases {
		if slices.ContainsFunc(c.Spans, func(s Span) bool { return slices.Contains(s.Bases, base) }) {
			continue
		}
		const gap = "a base has lost its segments"
		_ = c.note(base.Segment, damagedf("segments that %s needs are missing", fileName(basesFolder, base.Segment)))
		c.Spans = append(c.Spans, Span{
			Gap: gap, Timeline: base.Timeline, ClusterID: base.ClusterID, From: base.Point, To: base.Point,
			Bases: []Base{base}, lastSegment: base.Segment - 1,
		})
	}
}

// currentBase returns the newest base from which the last segment can be restored, or nil.
func (c *Catalog) currentBase() *Base {
	for _, span := range c.Spans {
		base := &span.Bases[len(span.Bases)-1]
		if span.lastSegment == c.segments.head() && !hasNumber(c.suspect, base.Segment) {
			return base
		}
	}
	return nil
}

// basesNeeding returns the bases that a segment belongs with. The one that names a base belongs with two.
func (c *Catalog) basesNeeding(segment uint64) (bases []Base) {
	for _, span := range c.Spans {
		for i, base := range span.Bases {
			if base.Segment <= segment && segment <= span.endOfBase(i) {
				bases = append(bases, base)
			}
		}
	}
	return bases
}
