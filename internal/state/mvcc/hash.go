package mvcc

import (
	"encoding/binary"
	"errors"
	"hash/crc32"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Hash is a checksum of the history between two revisions.
type Hash struct {
	Sum                 uint32
	Revision, Compacted int64
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// HashKV returns etcd's checksum of the history up to a revision, or up to the
// view's own if that is zero. It does not depend on how far the sweep has got.
func (v *View) HashKV(revision int64) (Hash, error) {
	if revision == 0 {
		revision = v.Revision()
	}
	h := Hash{Sum: crc32.Checksum([]byte("key"), castagnoli), Revision: revision, Compacted: v.Compacted()}
	if revision < 0 {
		return h, nil
	}
	if err := v.checkRevision(revision); err != nil {
		return Hash{}, err
	}
	sum, err := v.checksum(h.Sum, revision)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return Hash{}, ErrStale
	}
	h.Sum = sum
	return h, err
}

func (v *View) checksum(sum uint32, revision int64) (uint32, error) {
	// Of the changes up to the compaction point, etcd counts those still live
	// at the revision or, if no key at all is, those that compaction kept.
	var kept tree
	if v.Compacted() > 0 {
		var err error
		if kept, err = v.treeAt(revision, span{}); err == nil && kept.Len() == 0 {
			kept, err = v.treeAt(v.Compacted(), span{})
		}
		if err != nil {
			return 0, err
		}
	}
	// A snapshot of the rows is taken when the scan starts, so that is the moment
	// to confirm them: a long scan must survive compactions that come later.
	var rowKey []byte
	var stale error
	err := scanEvents(v.store, position{}, revision, func(row *eventRow) bool {
		if rowKey == nil {
			stale = confirm(v.store, v.Compacted())
		}
		rowKey = appendEtcdRowKey(rowKey[:0], row)
		if row.at.revision <= v.Compacted() {
			if r, _ := kept.Get(row.kv.key); r.summary().at != row.at {
				return stale == nil
			}
		}
		sum = crc32.Update(crc32.Update(sum, castagnoli, rowKey), castagnoli, row.encoded)
		return stale == nil
	})
	if rowKey == nil {
		stale = confirm(v.store, v.Compacted())
	}
	return sum, errors.Join(err, stale)
}

func appendEtcdRowKey(b []byte, row *eventRow) []byte {
	b = binary.BigEndian.AppendUint64(b, uint64(row.at.revision))
	b = binary.BigEndian.AppendUint64(append(b, '_'), uint64(row.at.sub))
	if row.deleted {
		b = append(b, 't')
	}
	return b
}
