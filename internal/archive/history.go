package archive

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
)

// history is a base and the revisions after it, fetched into temporary files so
// that they can be read again and again.
type history struct {
	base     Base
	db       *etcdfile.DB
	baseFile *os.File
	// log holds the segments' bodies, decrypted but compressed, each after its length.
	log      *os.File
	progress backup.Progress

	// reached is the last revision in the log, with the time of the last mark.
	reached Point
	// bytes is about how much all the rows hold.
	bytes  int64
	hashes []feed.Hash
}

// openHistory fetches a base. The history has no revisions yet.
func (r *Reader) openHistory(ctx context.Context, base Base) (*history, error) {
	h := &history{base: base, progress: r.Progress, reached: base.Point, bytes: base.Bytes}
	if err := h.fetch(ctx, r); err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

func (h *history) fetch(ctx context.Context, r *Reader) (err error) {
	h.baseFile, err = feed.CreateUnnamed(r.Dir)
	if err != nil {
		return err
	}
	h.log, err = feed.CreateUnnamed(r.Dir)
	if err != nil {
		return err
	}
	if err := r.fetchBase(ctx, h.base, h.baseFile); err != nil {
		return err
	}
	h.db, err = etcdfile.Open(h.baseFile, h.base.Bytes)
	if err != nil {
		return damagedf("%s: %v", fileName(basesFolder, h.base.Segment), err)
	}
	return nil
}

// close ignores errors, since the files are only scratch, and either may be nil.
func (h *history) close() {
	_ = h.baseFile.Close()
	_ = h.log.Close()
}

// extend fetches the segments up to last. It shows visit each mark that is not
// older than the base's revision, and stops early if that returns errEnough.
// After a failure, the history is still good as far as it has reached.
func (h *history) extend(ctx context.Context, r *Reader, listed segmentFiles, last uint64, visit func(*feed.Mark) error) error {
	var plain []byte
	return r.walkSegments(ctx, listed, h.base.Segment, last, func(name string, s segment) error {
		body, err := s.decrypt(name, r.Identities)
		if err != nil {
			return err
		}
		plain, err = decompress(name, body, plain)
		if err != nil {
			return err
		}
		if _, err := h.log.Write(slices.Concat(binary.AppendUvarint(nil, uint64(len(body))), body)); err != nil {
			return err
		}
		h.bytes += int64(len(plain))
		if s.Hash != nil {
			h.hashes = append(h.hashes, *s.Hash)
		}
		return eachUpdate(name, plain, func(u feed.Update) error {
			switch {
			case u.Mark != nil && u.Mark.Revision >= h.base.Revision:
				if u.Mark.Time.After(h.reached.Time) {
					h.reached.Time = u.Mark.Time
				}
				return visit(u.Mark)
			case u.Mark != nil || u.Revision.Number <= h.base.Revision:
				return nil
			case u.Revision.Number != h.reached.Revision+1:
				return damagedf("%s has revision %d after %d", name, u.Revision.Number, h.reached.Revision)
			}
			h.reached.Revision++
			return nil
		})
	})
}

func eachUpdate(name string, body []byte, visit func(feed.Update) error) error {
	for len(body) > 0 {
		u, rest, err := feed.CutUpdate(body)
		if err != nil {
			return damagedf("%s: %v", name, err)
		}
		if err := visit(u); err != nil {
			return err
		}
		body = rest
	}
	return nil
}

// rows visits the rows up to a revision that was reached, in order, and numbers
// them from zero. A row's bytes are valid only during the call.
func (h *history) rows(ctx context.Context, step string, through int64, visit func(row int, c etcdfile.Change) error) error {
	var row int
	var done int64
	next := func(c etcdfile.Change) error {
		done += int64(len(c.KeyValue))
		if row%1024 == 0 {
			h.progress(step, done, h.bytes)
			if err := ctx.Err(); err != nil {
				return err
			}
		}
		row++
		return visit(row-1, c)
	}
	if _, err := h.db.History(next); err != nil {
		return err
	}
	if through == h.base.Revision {
		return nil
	}
	err := h.eachLogged(func(u feed.Update) error {
		if u.Mark != nil || u.Revision.Number <= h.base.Revision {
			return nil
		}
		for c := range u.Revision.Changes() {
			if err := next(c); err != nil {
				return err
			}
		}
		if u.Revision.Number == through {
			return errEnough
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		return nil
	}
	return err
}

// eachLogged visits the log's updates until visit fails, which it must before the end.
func (h *history) eachLogged(visit func(feed.Update) error) error {
	const name = "the temporary copy of the segments"
	log := bufio.NewReader(io.NewSectionReader(h.log, 0, math.MaxInt64))
	var body, plain []byte
	for {
		size, err := binary.ReadUvarint(log)
		if err == nil {
			body = slices.Grow(body[:0], int(size))[:size]
			_, err = io.ReadFull(log, body)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		plain, err = decompress(name, body, plain)
		if err != nil {
			return err
		}
		if err := eachUpdate(name, plain, visit); err != nil {
			return err
		}
	}
}
