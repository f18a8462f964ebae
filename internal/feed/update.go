package feed

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

// Update is what a feed delivers. Exactly one field is set.
type Update struct {
	Revision *Revision
	Mark     *Mark
}

// Revision is all the changes of one revision. They are kept encoded, so that a
// deletion of a million keys takes little more memory than the keys.
type Revision struct {
	Number  int64
	changes []byte
}

// The numbers of the protobuf fields in which changes and updates are encoded.
// Backups store them, so they never change.
const (
	putField      = 1
	deletionField = 2
	revisionField = 3
	markField     = 4
)

// Add appends a change, whose keyValue is as in etcdfile.Change.
func (r *Revision) Add(deleted bool, keyValue []byte) {
	field := protowire.Number(putField)
	if deleted {
		field = deletionField
	}
	r.changes = appendField(r.changes, field, keyValue)
}

// Changes returns the rows that the source stores for the revision, in order.
func (r *Revision) Changes() iter.Seq[etcdfile.Change] {
	return func(yield func(etcdfile.Change) bool) {
		rest := r.changes
		for sub := int64(0); len(rest) > 0; sub++ {
			field, keyValue, size := cutField(rest)
			if size < 0 || !yield(etcdfile.Change{Revision: r.Number, Sub: sub, Delete: field == deletionField, KeyValue: keyValue}) {
				return
			}
			rest = rest[size:]
		}
	}
}

// Size returns about how many bytes the changes hold.
func (r *Revision) Size() int { return len(r.changes) }

// Digest tells this revision from one of the same number in another history. It is never zero.
func (r *Revision) Digest() uint64 {
	sum := sha256.Sum256(r.changes)
	return binary.BigEndian.Uint64(sum[:]) | 1
}

// Mark is what a linearizable read found. It is delivered after its revision,
// and perhaps after some later ones.
//
// Leases are only sampled. One that ends soon after it is granted may be in no
// mark, so a key may name a lease that is unknown.
type Mark struct {
	// Serial counts the marks that one feed has begun. See Feed.RequestMark.
	Serial uint64 `json:"serial"`
	// Revision holds every write that was acknowledged before the mark began,
	// and none that was made after Time, which is by the local clock.
	Revision int64     `json:"revision"`
	Time     time.Time `json:"time"`
	// Compacted is the compaction point, or zero. It is at most Revision.
	Compacted int64 `json:"compacted,omitzero"`
	Auth      Auth  `json:"auth"`
	// Granted and Revoked are the differences from the last mark. By Revision, a
	// revoked lease has lost its keys. With AllLeases, Granted is the whole list.
	Granted   []etcdfile.Lease `json:"granted,omitempty"`
	Revoked   []int64          `json:"revoked,omitempty"`
	AllLeases bool             `json:"allLeases,omitzero"`
	// Unread counts the new leases that were listed, but had no TTL. Either they had
	// just ended, or the leader had yet to apply their grants, and a later mark has them.
	Unread int `json:"unread,omitzero"`
}

// Auth changes whenever users, roles or the switch do. What they have become is
// found only in a snapshot.
type Auth struct {
	// Known is false on etcd 3.4, which cannot be asked.
	Known    bool   `json:"known"`
	Enabled  bool   `json:"enabled"`
	Revision uint64 `json:"revision"`
}

// Position says how far a copy has got.
type Position struct {
	// ClusterID is checked against the source's, unless it is zero.
	ClusterID uint64
	Revision  int64
	// Digest is that of Revision, or zero if it is unknown. Without it, a source
	// that was restored and has passed Revision again may go unnoticed.
	Digest    uint64
	Compacted int64
	// Leases maps IDs to granted TTLs. If it is nil, the first mark lists them all.
	Leases map[int64]int64
}

// Advance moves the position past an update.
func (p *Position) Advance(u Update) {
	if u.Revision != nil {
		p.Revision = u.Revision.Number
		p.Digest = u.Revision.Digest()
		return
	}
	p.Compacted = max(p.Compacted, u.Mark.Compacted)
	if u.Mark.AllLeases || p.Leases == nil {
		p.Leases = make(map[int64]int64, len(u.Mark.Granted))
	}
	for _, id := range u.Mark.Revoked {
		delete(p.Leases, id)
	}
	for _, lease := range u.Mark.Granted {
		p.Leases[lease.ID] = lease.TTL
	}
}

// AppendUpdate appends an update's encoding, which says where it ends.
func AppendUpdate(dst []byte, u Update) []byte {
	if u.Mark != nil {
		text, _ := json.Marshal(u.Mark) // It fails only for a year beyond 9999.
		return appendField(dst, markField, text)
	}
	dst = protowire.AppendTag(dst, revisionField, protowire.BytesType)
	dst = protowire.AppendVarint(dst, uint64(protowire.SizeVarint(uint64(u.Revision.Number))+len(u.Revision.changes)))
	dst = protowire.AppendVarint(dst, uint64(u.Revision.Number))
	return append(dst, u.Revision.changes...)
}

var errMalformed = errors.New("a malformed update")

// CutUpdate decodes the update at the start of src, and returns what follows it.
// A revision shares src's memory. If src ends too soon, the error is io.ErrUnexpectedEOF.
func CutUpdate(src []byte) (u Update, rest []byte, err error) {
	field, body, size := cutField(src)
	if size < 0 {
		return u, src, protowire.ParseError(size)
	}
	switch field {
	case markField:
		u.Mark = new(Mark)
		err = json.Unmarshal(body, u.Mark)
	case revisionField:
		u.Revision, err = parseRevision(body)
	default:
		err = fmt.Errorf("its kind is %d", field)
	}
	if err != nil {
		return Update{}, src, fmt.Errorf("%w: %s", errMalformed, err.Error())
	}
	return u, src[size:], nil
}

func parseRevision(body []byte) (*Revision, error) {
	number, size := protowire.ConsumeVarint(body)
	if size < 0 {
		return nil, io.ErrUnexpectedEOF
	}
	r := &Revision{Number: int64(number), changes: body[size:len(body):len(body)]}
	for rest := r.changes; len(rest) > 0; rest = rest[size:] {
		_, _, size = cutField(rest)
		if size < 0 {
			return nil, io.ErrUnexpectedEOF
		}
	}
	return r, nil
}

func appendField(dst []byte, field protowire.Number, body []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(dst, field, protowire.BytesType), body)
}

// cutField returns the field at the start of src and its whole size, which is
// one of protowire's negative codes if there is none.
func cutField(src []byte) (field protowire.Number, body []byte, size int) {
	field, _, tagSize := protowire.ConsumeTag(src)
	if tagSize < 0 {
		return 0, nil, tagSize
	}
	body, size = protowire.ConsumeBytes(src[tagSize:])
	if size < 0 {
		return 0, nil, size
	}
	return field, body, tagSize + size
}
