package mvcc

import (
	"bytes"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// scanEvents visits the changes from a position through a revision, until visit
// returns false. The row is valid only during the call.
func scanEvents(r store.Reader, from Position, through int64, visit func(*eventRow) bool) error {
	if from.Revision > through {
		return nil
	}
	it, err := r.Scan(appendEventKey(nil, from), appendEventKey(nil, startOf(through+1)))
	if err != nil {
		return err
	}
	var row eventRow
	for ok := it.First(); ok; ok = it.Next() {
		err = row.parse(it.Key(), it.Value())
		if err != nil || !visit(&row) {
			break
		}
	}
	return errors.Join(err, it.Close())
}

// scanKeys visits, in order, the keys of a range that were live at a revision,
// until visit returns false. Its arguments are valid only during the call.
func scanKeys(r store.Reader, s span, revision int64, visit func(key []byte, version *metadata) bool) error {
	it, err := openKeyRows(r, s)
	if err != nil {
		return err
	}
	return errors.Join(walkKeys(it, revision, visit), it.Close())
}

func openKeyRows(r store.Reader, s span) (store.Iterator, error) {
	to := []byte{store.KeyRows + 1}
	if s.to != nil {
		to = appendKeyPrefix(nil, s.to)
	}
	return r.Scan(appendKeyPrefix(nil, s.from), to)
}

func walkKeys(it store.Iterator, revision int64, visit func([]byte, *metadata) bool) error {
	var key, prefix []byte
	var version metadata
	for more := it.First(); more; {
		var at Position
		var ok bool
		key, at, ok = parseKeyRowKey(key[:0], it.Key())
		if !ok {
			return damaged(it.Key())
		}
		prefix = append(prefix[:0], it.Key()[:len(it.Key())-positionBytes]...)
		if at.Revision > revision {
			more = it.SeekGE(endOf(revision).inverted().appendTo(prefix))
			continue
		}
		if len(it.Value()) > 0 {
			version, _, ok = parseMetadata(it.Value())
			if !ok || version.at != at {
				return damaged(it.Key())
			}
			if !visit(key, &version) {
				return nil
			}
		}
		more = skipPrefix(it, prefix)
	}
	return nil
}

// skipPrefix moves past the older rows of one key. Most keys have few, and a
// step costs much less than a seek.
func skipPrefix(it store.Iterator, prefix []byte) bool {
	for range 8 {
		if !it.Next() {
			return false
		}
		if !bytes.HasPrefix(it.Key(), prefix) {
			return true
		}
	}
	prefix[len(prefix)-1]++
	return it.SeekGE(prefix)
}

// confirm checks that a read which needed the history from a revision on saw
// all of it. It must follow the read: the compaction point only grows, and is
// stored before any row goes. Asking the store, and not the writer, also covers
// a store whose content was replaced.
func confirm(r store.Reader, revision int64) error {
	t, err := loadTotals(r)
	if err == nil && t.compacted > revision {
		return rpctypes.ErrGRPCCompacted
	}
	return err
}
