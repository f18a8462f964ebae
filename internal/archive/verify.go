package archive

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"slices"

	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
)

// Verdict is the result of Verify.
type Verdict struct {
	// Bases are in order of age.
	Bases []BaseVerdict `json:"bases"`
	// Problems is empty if the whole backup is good.
	Problems []string `json:"problems"`
	Warnings []string `json:"warnings,omitempty"`
}

// BaseVerdict says how far a base and its segments could be rebuilt.
type BaseVerdict struct {
	From Point `json:"from"`
	To   Point `json:"to"`
	// Hashes counts the source's hashes that the rebuilt history matches.
	Hashes int  `json:"hashes"`
	Good   bool `json:"good"`
}

// Verify rebuilds each base with the segments up to the next, and compares the
// result with each hash that the source gave meanwhile. Damage is in the verdict,
// and is not an error.
//
// It leaves its findings in the target. Retention keeps the last good base, and a
// runner whose base is bad takes another.
func (r *Reader) Verify(ctx context.Context) (*Verdict, error) {
	catalog, err := List(ctx, r.Target)
	if err != nil {
		return nil, err
	}
	if len(catalog.Spans) == 0 {
		return nil, catalog.explain(Goal{}, nil)
	}
	verdict := &Verdict{Bases: []BaseVerdict{}, Problems: []string{}}
	for _, problem := range catalog.Problems {
		verdict.Problems = append(verdict.Problems, problem.Text)
	}
	if catalog.Pending != "" {
		verdict.Warnings = append(verdict.Warnings, "the newest changes cannot be restored until they have a base, because "+catalog.Pending)
	}
	for _, span := range catalog.Spans {
		if span.Gap != "" {
			verdict.Warnings = append(verdict.Warnings, fmt.Sprintf("there is a gap before %s, because %s", span.From, span.Gap))
		}
		for i, base := range span.Bases {
			result, err := r.verifyBase(ctx, base, catalog.segments, span.endOfBase(i))
			if err != nil && !errors.Is(err, ErrDamaged) {
				return nil, err
			}
			if err != nil && r.hasExpired(ctx, base) {
				continue
			}
			verdict.Bases = append(verdict.Bases, result)
			if err != nil {
				verdict.Problems = append(verdict.Problems, err.Error())
			}
			if err := recordVerdict(ctx, r.Target, base, result.Good); err != nil {
				verdict.Warnings = append(verdict.Warnings, fmt.Sprint("the runner will not learn of this result: ", err))
			}
		}
	}
	return verdict, nil
}

// hasExpired reports whether retention has deleted a base since it was listed. Its description goes first.
func (r *Reader) hasExpired(ctx context.Context, base Base) bool {
	_, err := r.Target.Read(ctx, fileName(basesFolder, base.Segment))
	return errors.Is(err, fs.ErrNotExist)
}

// recordVerdict marks a base as verified or as suspect, and takes away the other mark.
func recordVerdict(ctx context.Context, t target.Target, base Base, good bool) error {
	is, was := suspectFolder, verifiedFolder
	if good {
		is, was = was, is
	}
	if err := t.Delete(ctx, fileName(was, base.Segment)); err != nil {
		return err
	}
	return createOnce(ctx, t, fileName(is, base.Segment), []byte("\n"))
}

func (r *Reader) verifyBase(ctx context.Context, base Base, listed segmentFiles, last uint64) (BaseVerdict, error) {
	result := BaseVerdict{From: base.Point, To: base.Point}
	h, err := r.openHistory(ctx, base)
	if err != nil {
		return result, err
	}
	defer h.close()
	if err := h.db.Verify(); errors.Is(err, etcdfile.ErrCorrupt) {
		return result, damagedf("%s: %v", fileName(basesFolder, base.Segment), err)
	} else if err != nil {
		return result, err
	}
	err = h.extend(ctx, r, listed, last, func(*feed.Mark) error { return nil })
	result.To = h.reached
	if err != nil {
		return result, Goal{}.withNearest(err, []Point{h.reached})
	}
	// A hash from before the base may cover rows that the base has lost to compaction.
	hashes := slices.DeleteFunc(h.hashes, func(want feed.Hash) bool {
		return want.Revision < base.Revision || want.Compacted < h.db.Compacted
	})
	sums, err := h.hash(ctx, hashes)
	if err != nil {
		return result, err
	}
	for i, want := range hashes {
		if sums[i] != want.Sum {
			return result, damagedf("at revision %d it has the hash %d, and the source had %d", want.Revision, sums[i], want.Sum)
		}
		result.Hashes++
	}
	result.Good = true
	return result, nil
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// hash computes what HashKV gives at each of some revisions and compaction points.
func (h *history) hash(ctx context.Context, at []feed.Hash) ([]uint32, error) {
	revisions := []int64{h.reached.Revision}
	for _, point := range at {
		revisions = append(revisions, point.Compacted, point.Revision)
	}
	live, err := h.findLive(ctx, revisions...)
	if err != nil {
		return nil, err
	}
	// Of the rows up to the compaction point, etcd counts those still live at
	// the revision or, if no key at all is, those that compaction kept.
	counted := make([]rowSet, len(at))
	sums := make([]uint32, len(at))
	for i, point := range at {
		counted[i] = live.at[point.Revision]
		if counted[i].empty() {
			counted[i] = live.at[point.Compacted]
		}
		sums[i] = crc32.Checksum([]byte("key"), castagnoli)
	}
	var name []byte
	err = h.rows(ctx, "hashing", h.reached.Revision, func(row int, c etcdfile.Change) error {
		name = binary.BigEndian.AppendUint64(name[:0], uint64(c.Revision))
		name = binary.BigEndian.AppendUint64(append(name, '_'), uint64(c.Sub))
		if c.Delete {
			name = append(name, 't')
		}
		for i, point := range at {
			if c.Revision <= point.Revision && (c.Revision > point.Compacted || counted[i].has(row)) {
				sums[i] = crc32.Update(crc32.Update(sums[i], castagnoli, name), castagnoli, c.KeyValue)
			}
		}
		return nil
	})
	return sums, err
}
