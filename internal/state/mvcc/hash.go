package mvcc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Hash is a checksum of the history between two revisions.
type Hash struct {
	Sum                 uint32
	Revision, Compacted int64
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// HashKV returns etcd's checksum of the history up to a revision, or up to the
// view's own if that is zero. It does not depend on how far the sweep has got.
func (v *View) HashKV(revision int64) (Hash, error) { return v.HashKVWithBump(revision, 0) }

// HashKVWithBump is HashKV as an etcd has it that a restore raised to the revision
// bump, unless that is zero. It keeps an empty row there for ever, and hashes it.
func (v *View) HashKVWithBump(revision, bump int64) (Hash, error) {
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
	sum, err := v.checksum(h.Sum, revision, bump)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return Hash{}, ErrStale
	}
	h.Sum = sum
	return h, err
}

func (v *View) checksum(sum uint32, revision, bump int64) (_ uint32, err error) {
	// Of the changes up to the compaction point, etcd counts those still live
	// at the revision or, if no key at all is, those that compaction kept.
	keptAt := revision
	if v.Compacted() > 0 && bump == 0 {
		all, err := v.Select(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Revision: revision, CountOnly: true})
		if err != nil {
			return 0, err
		}
		if all.Count == 0 {
			keptAt = v.Compacted()
		}
	}
	keyRows, err := openKeyRows(v.store, span{})
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, keyRows.Close()) }()

	passBump := func() {
		if bump != 0 {
			sum = crc32.Update(sum, castagnoli, appendEtcdRowKey(nil, &eventRow{at: Position{Revision: bump}}))
			bump = 0
		}
	}

	// A snapshot of the rows is taken when the scan starts, so that is the moment
	// to confirm them: a long scan must survive compactions that come later.
	var rowKey []byte
	var stale error
	err = scanEvents(v.store, Position{}, revision, func(row *eventRow) bool {
		if rowKey == nil {
			stale = confirm(v.store, v.Compacted())
		}
		if row.at.Revision > bump {
			passBump()
		}
		rowKey = appendEtcdRowKey(rowKey[:0], row)
		if row.at.Revision > v.Compacted() || v.wasLive(row, keptAt, keyRows) {
			sum = crc32.Update(crc32.Update(sum, castagnoli, rowKey), castagnoli, row.encoded)
		}
		return stale == nil
	})
	if rowKey == nil {
		stale = confirm(v.store, v.Compacted())
	}
	passBump()
	return sum, errors.Join(err, stale)
}

// wasLive reports whether a change was still its key's version at a later revision.
func (v *View) wasLive(row *eventRow, revision int64, keyRows store.Iterator) bool {
	if row.deleted {
		return false
	}
	current, _ := v.live.Get(row.kv.key)
	if now := current.metadata(); now.at == row.at || revision == v.Revision() {
		return now.at == row.at
	}
	return keyRows.SeekGE(appendKeyRowKey(nil, row.kv.key, endOf(revision))) &&
		bytes.Equal(keyRows.Key(), appendKeyRowKey(nil, row.kv.key, row.at))
}

func appendEtcdRowKey(b []byte, row *eventRow) []byte {
	b = binary.BigEndian.AppendUint64(b, uint64(row.at.Revision))
	b = binary.BigEndian.AppendUint64(append(b, '_'), uint64(row.at.Sub))
	if row.deleted {
		b = append(b, 't')
	}
	return b
}
