package state

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"io"
	"slices"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// A mirror's body is the leader's term, the epoch of a load or zero, a byte that
// says whether the rest is compressed, and the rows. A row is its revision, twice
// its place in the revision plus one if it is a deletion, and its KeyValue after
// its length. Numbers are varints.

// A revision cannot be split over entries. One that is very large is a deletion of
// many keys, whose names compress well.
const compressAboveBytes = 4 << 20

// Mirror gathers the source's rows for one command.
type Mirror struct{ rows []byte }

// Add appends a row.
func (m *Mirror) Add(row mvcc.Row) {
	place := uint64(row.Sub) << 1
	if row.Deleted {
		place |= 1
	}
	for _, n := range [...]uint64{uint64(row.Revision), place, uint64(len(row.KV))} {
		m.rows = binary.AppendUvarint(m.rows, n)
	}
	m.rows = append(m.rows, row.KV...)
}

// Bytes returns the size of the rows so far.
func (m *Mirror) Bytes() int { return len(m.rows) }

// Take empties m, and returns the command that applies its rows. With the epoch of
// a load, they are the snapshot's rows up to its compaction point. With zero, they
// are whole revisions.
func (m *Mirror) Take(term, loadEpoch uint64) wire.Command {
	body := binary.AppendUvarint(make([]byte, 0, 32+min(len(m.rows), compressAboveBytes)), term)
	body = binary.AppendUvarint(body, loadEpoch)
	if len(m.rows) <= compressAboveBytes {
		body = append(append(body, 0), m.rows...)
		m.rows = m.rows[:0]
	} else {
		// The level is valid, and a buffer takes every write.
		buffer := bytes.NewBuffer(append(body, 1))
		w, _ := flate.NewWriter(buffer, flate.BestSpeed)
		_, _ = w.Write(m.rows)
		_ = w.Close()
		body = buffer.Bytes()
		m.rows = nil
	}
	return wire.Command{Kind: wire.Mirror, Caller: wire.Caller{System: true}, Body: body}
}

// cutUvarints fills in values from the start of b, and returns the rest.
func cutUvarints(b []byte, values ...*uint64) (rest []byte, ok bool) {
	for _, v := range values {
		n, size := binary.Uvarint(b)
		if size <= 0 {
			return nil, false
		}
		*v = n
		b = b[size:]
	}
	return b, true
}

func parseRows(b []byte, compressed bool) (rows []mvcc.Row, ok bool) {
	if compressed {
		var err error
		b, err = io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(b)), maxEntryBytes))
		if err != nil {
			return nil, false
		}
	}
	for len(b) > 0 {
		var revision, place, size uint64
		b, ok = cutUvarints(b, &revision, &place, &size)
		if !ok || size > uint64(len(b)) {
			return nil, false
		}
		rows = append(rows, mvcc.Row{Revision: int64(revision), Sub: int64(place >> 1), Deleted: place&1 == 1, KV: b[:size]})
		b = b[size:]
	}
	return rows, true
}

// mirror is subject to no quota or alarm, since the source has already decided.
// If it refuses a revision, those before it stay applied.
func (m *Machine) mirror(c call) error {
	var term, loadEpoch, compressed uint64
	rest, ok := cutUvarints(c.Body, &term, &loadEpoch, &compressed)
	if !ok {
		return errMalformed
	}
	if m.move.Mode == Loading {
		m.leases.Attribute(lease.Act{}) // These changes were made at some unknown time.
	}
	rows, ok := parseRows(rest, compressed == 1)
	switch {
	case !ok:
		return errMalformed
	case term != m.progress.term || !m.move.Mode.Follows() || m.move.Diverged != "":
		return ErrOvertaken
	case loadEpoch == 0 && m.move.Consistent:
		return m.mirrorRevisions(rows)
	case loadEpoch == m.move.Epoch && !m.move.Consistent:
		return m.loadRows(rows)
	}
	return ErrOvertaken
}

func (m *Machine) loadRows(rows []mvcc.Row) error {
	for _, row := range rows {
		change, err := m.keys.Load(m.batch, row)
		if err != nil {
			return err
		}
		m.standIn(change.Lease)
		m.followKey(&change)
	}
	return nil
}

// mirrorRevisions skips the revisions that it has, which a command that seemed to
// time out may have brought.
func (m *Machine) mirrorRevisions(rows []mvcc.Row) error {
	for len(rows) > 0 {
		revision := rows[0].Revision
		size := slices.IndexFunc(rows, func(row mvcc.Row) bool { return row.Revision != revision })
		if size < 0 {
			size = len(rows)
		}
		if revision > m.keys.Revision()+1 {
			return ErrOvertaken
		}
		if revision > m.keys.Revision() {
			if err := m.keys.Mirror(m.batch, rows[:size]); err != nil {
				return err
			}
			for _, change := range m.keys.Pending()[m.followed:] {
				m.standIn(change.Lease)
			}
			m.followKeys()
		}
		rows = rows[size:]
	}
	return nil
}

// standIn makes sure of a lease that a mirrored key names. Grants take no revision,
// so the key can come before the lease is listed.
func (m *Machine) standIn(id int64) {
	if id != 0 && !m.leases.Has(id) {
		m.leases.Inherit(id, lease.UnknownTTLMicros, m.progress.clockMicros)
	}
}
