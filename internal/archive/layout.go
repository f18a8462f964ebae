package archive

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/feed"
)

// The folders of a target, which the package's comment describes.
const (
	segmentsFolder = "segments"
	partsFolder    = "parts"
	basesFolder    = "bases"
	verifiedFolder = "verified"
	suspectFolder  = "suspect"
	expiredFolder  = "expired"
)

// Point is a state of the cluster: a revision, and a time at which it was current.
type Point struct {
	Revision int64     `json:"revision"`
	Time     time.Time `json:"time"`
}

// TimeLayout is RFC 3339 to the millisecond, which is how exactly a backup keeps time.
const TimeLayout = "2006-01-02T15:04:05.000Z07:00"

func (p Point) String() string {
	return fmt.Sprintf("revision %d (%s)", p.Revision, p.Time.UTC().Format(TimeLayout))
}

// roundUp makes a time one that can be printed and typed back. It stays true
// that nothing in its point was written later.
func roundUp(t time.Time) time.Time {
	return t.UTC().Truncate(time.Millisecond).Add(time.Millisecond)
}

// segmentHeader describes a segment, whose body is updates of the feed. It holds
// all that a runner needs to go on from there.
type segmentHeader struct {
	Number uint64 `json:"number"`
	// Previous is the checksum of the segment before.
	Previous string `json:"previous"`

	// Span is the number of the first segment since the feed was last lost, and Gap says why it was.
	Span uint64 `json:"span"`
	Gap  string `json:"gap,omitempty"`
	// Timeline goes up when the source's history changes, after which revisions may repeat.
	Timeline  int    `json:"timeline"`
	ClusterID uint64 `json:"cluster"`

	// These are as of the segment's end. Marked is the time of the last mark.
	Revision  int64     `json:"revision"`
	Digest    uint64    `json:"digest"`
	Compacted int64     `json:"compacted"`
	Auth      feed.Auth `json:"auth"`
	Marked    time.Time `json:"marked"`
	// Hash is one that the source gave for a revision up to Revision.
	Hash *feed.Hash `json:"hash,omitempty"`

	// These tell a runner that stands by how the writer is doing.
	Interval   time.Duration `json:"interval"`
	Restorable bool          `json:"restorable,omitzero"`
	Stopped    bool          `json:"stopped,omitzero"`
}

// Base describes a snapshot in the target.
type Base struct {
	// Segment was stored before the snapshot was asked for. It names the base,
	// and a restore reads the segments from there.
	Segment uint64 `json:"segment"`
	Point
	Span      uint64    `json:"span"`
	Timeline  int       `json:"timeline"`
	ClusterID uint64    `json:"cluster"`
	Auth      feed.Auth `json:"auth"`
	// Bytes is the snapshot's size before compression.
	Bytes int64 `json:"bytes"`
	Parts int   `json:"parts"`
	// Recipients is a fingerprint of the keys that it is encrypted for, if any.
	Recipients string `json:"recipients,omitempty"`
}

// partHeader keeps a part from passing for another.
type partHeader struct {
	Base uint64 `json:"base"`
	Part int    `json:"part"`
}

// digits are padded, so that names sort as their numbers do.
func digits(n uint64) string { return fmt.Sprintf("%012d", n) }

func fileName(folder string, n uint64) string { return folder + "/" + digits(n) }

func pairName(folder string, n, m uint64) string { return fileName(folder, n) + "-" + digits(m) }

// numberedFile is a file named N or N-M. In the first case, both numbers are N.
type numberedFile struct {
	name        string
	first, last uint64
	size        int64
}

func hasNumber(files []numberedFile, n uint64) bool {
	return slices.ContainsFunc(files, func(f numberedFile) bool { return f.first == n })
}

// listNumbered lists a folder from the number from on. It ignores files that are not ours.
func listNumbered(ctx context.Context, t target.Target, folder string, from uint64) ([]numberedFile, error) {
	var after string
	if from > 0 {
		after = digits(from - 1)
	}
	files, err := t.List(ctx, folder, after)
	if err != nil {
		return nil, fmt.Errorf("cannot list %s: %w", t, err)
	}
	var numbered []numberedFile
	for _, file := range files {
		first, last, _ := strings.Cut(file.Name, "-")
		f := numberedFile{name: folder + "/" + file.Name, size: file.Size}
		f.first, _ = strconv.ParseUint(first, 10, 63)
		f.last, _ = strconv.ParseUint(cmp.Or(last, first), 10, 63)
		if f.name == fileName(folder, f.first) || f.name == pairName(folder, f.first, f.last) {
			numbered = append(numbered, f)
		}
	}
	return numbered, nil
}

// segmentFiles lists segments and packs, each reaching further than the one before.
type segmentFiles []numberedFile

// listSegments also returns the files whose segments are all in packs. The packs
// count: such a file is left from packing, or is from a runner that had been
// replaced and found an old number free.
func listSegments(ctx context.Context, t target.Target) (files segmentFiles, covered []numberedFile, err error) {
	all, err := listNumbered(ctx, t, segmentsFolder, 0)
	all = slices.DeleteFunc(all, func(f numberedFile) bool { return f.first == 0 || f.first > f.last })
	slices.SortFunc(all, func(a, b numberedFile) int {
		return cmp.Or(cmp.Compare(a.first, b.first), cmp.Compare(b.last, a.last))
	})
	for _, f := range all {
		if f.last > files.head() {
			files = append(files, f)
		} else {
			covered = append(covered, f)
		}
	}
	return files, covered, err
}

// head returns the last segment's number, or zero.
func (s segmentFiles) head() uint64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1].last
}

// from returns the files from the one that holds a segment on, or none if that segment is missing.
func (s segmentFiles) from(number uint64) segmentFiles {
	i, _ := slices.BinarySearchFunc(s, number, func(f numberedFile, n uint64) int { return cmp.Compare(f.last, n) })
	if i == len(s) || s[i].first > number {
		return nil
	}
	return s[i:]
}

// runs splits the files wherever numbers are missing.
func (s segmentFiles) runs() (runs []segmentFiles) {
	start := 0
	for i := range s {
		if i+1 == len(s) || s[i+1].first > s[i].last+1 {
			runs = append(runs, s[start:i+1])
			start = i + 1
		}
	}
	return runs
}

// segment is a record from the folder of segments.
type segment struct {
	segmentHeader
	record
}

// parseSegments decodes a file. With an error, it returns the segments before the fault.
func parseSegments(file numberedFile, data []byte) (segments []segment, err error) {
	for number := file.first; number <= file.last; number++ {
		var s segment
		s.record, data, err = cutRecord(file.name, data, &s.segmentHeader)
		if err != nil {
			return segments, err
		}
		if s.Number != number || s.Span > number {
			return segments, damagedf("%s holds segment %d in place of %d", file.name, s.Number, number)
		}
		segments = append(segments, s)
	}
	// In a pack, these bytes would spoil the segment that follows.
	if len(data) > 0 {
		return segments[:len(segments)-1], damagedf("%s has extra bytes at its end", file.name)
	}
	return segments, nil
}
