package archive

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// ErrNoSuchPoint means that no span holds what was asked for.
var ErrNoSuchPoint = errors.New("the backup does not hold that point")

// Goal is a point to restore. The zero value is the newest.
type Goal struct {
	// At most one of these is set. A time means the last mark at or before it.
	Revision int64
	Time     time.Time
	// Timeline chooses among histories that have the same revision.
	Timeline int
}

func (g Goal) isNewest() bool { return g.Revision == 0 && g.Time.IsZero() }

// compare returns how far a point is after the goal, in revisions or nanoseconds.
// Every point is before the newest.
func (g Goal) compare(p Point) int64 {
	switch {
	case g.Revision != 0:
		return p.Revision - g.Revision
	case !g.Time.IsZero():
		return p.Time.Sub(g.Time).Nanoseconds()
	}
	return -1
}

func (g Goal) String() string {
	switch {
	case g.Revision != 0:
		return fmt.Sprint("revision ", g.Revision)
	case !g.Time.IsZero():
		return g.Time.UTC().Format(TimeLayout)
	}
	return "the newest point"
}

// withNearest adds to an error the good points on either side of the goal. They are in order of age.
func (g Goal) withNearest(err error, good []Point) error {
	var before, after *Point
	for _, p := range good {
		switch distance := g.compare(p); {
		case distance < 0 && (before == nil || distance >= g.compare(*before)):
			before = &p
		case distance > 0 && (after == nil || distance < g.compare(*after)):
			after = &p
		}
	}
	switch {
	case before != nil && after != nil:
		return fmt.Errorf("%w; the nearest good points are %s and %s", err, before, after)
	case before != nil:
		return fmt.Errorf("%w; the nearest good point is %s", err, before)
	case after != nil:
		return fmt.Errorf("%w; the nearest good point is %s", err, after)
	}
	return fmt.Errorf("%w; no good point is known", err)
}

// ends returns the first and last points of the spans, less one of them.
func ends(spans []Span, except *Span) (points []Point) {
	for _, span := range spans {
		if except == nil || span.Bases[0] != except.Bases[0] {
			points = append(points, span.From, span.To)
		}
	}
	return points
}

// find returns the span that holds the goal.
func (c *Catalog) find(g Goal) (*Span, error) {
	spans := slices.DeleteFunc(slices.Clone(c.Spans), func(s Span) bool { return g.Timeline != 0 && s.Timeline != g.Timeline })
	var found *Span
	for _, span := range spans {
		if !g.isNewest() && (g.compare(span.From) > 0 || g.compare(span.To) < 0) {
			continue
		}
		if found != nil && g.Revision != 0 && found.Timeline != span.Timeline {
			return nil, fmt.Errorf("the source was restored, so %s is in timelines %d and %d: choose one with --timeline, or give --time", g, found.Timeline, span.Timeline)
		}
		found = &span
	}
	// An older point must not pass for the newest because what followed it is lost.
	if found != nil && (!g.isNewest() || g.Timeline != 0 || c.problemAfter(found.lastSegment) == nil) {
		return found, nil
	}
	return nil, g.withNearest(c.explain(g, spans), ends(spans, nil))
}

func (c *Catalog) problemAfter(segment uint64) *Problem {
	for _, problem := range c.Problems {
		if problem.Segment > segment {
			return &problem
		}
	}
	return nil
}

// explain says why no span holds the goal.
func (c *Catalog) explain(g Goal, spans []Span) error {
	next := slices.IndexFunc(spans, func(s Span) bool { return g.compare(s.From) > 0 })
	var last uint64
	if len(spans) > 0 {
		last = spans[len(spans)-1].lastSegment
	}
	var reason string
	switch problem := c.problemAfter(last); {
	case len(spans) < len(c.Spans) && len(spans) == 0:
		reason = fmt.Sprint("there is no timeline ", g.Timeline)
	case next == 0:
		reason = fmt.Sprint(g, " is before its oldest")
	case next > 0:
		reason = fmt.Sprintf("%s is in a gap, because %s", g, spans[next].Gap)
	case problem != nil:
		reason = problem.Text
	case len(spans) > 0:
		reason = fmt.Sprint(g, " is after its newest")
	case c.Pending != "":
		reason = "it has no base yet"
	default:
		reason = "it is empty"
	}
	return fmt.Errorf("%w: %s", ErrNoSuchPoint, reason)
}
