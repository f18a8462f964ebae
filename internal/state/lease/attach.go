package lease

import (
	"bytes"
	"iter"
	"slices"
)

// Move records that a key left one lease for another. Zero means no lease.
func (t *Table) Move(key []byte, from, to int64) {
	if from == to {
		return
	}
	t.published = nil
	if from != 0 {
		t.now.keys.Delete(attachment{from, key})
		t.dequeue(attachment{from, key})
		t.weigh(from, -keyWeight(len(key)))
	}
	if to != 0 {
		t.now.keys.Set(attachment{to, bytes.Clone(key)})
		t.weigh(to, keyWeight(len(key)))
	}
}

// Detach records that some keys left the leases that they were attached to. For
// many keys it costs far less than Move.
func (t *Table) Detach(keys iter.Seq2[[]byte, int64], atMost int) {
	var gone []attachment
	for key, id := range keys {
		if gone == nil {
			gone = make([]attachment, 0, atMost)
		}
		gone = append(gone, attachment{id, key})
	}
	slices.SortFunc(gone, attachment.Compare)

	t.published = nil
	t.now.keys.DeleteSorted(gone, func(attachment) {})
	var lost int64
	for i, a := range gone {
		t.dequeue(a)
		lost += keyWeight(len(a.key))
		if i+1 == len(gone) || gone[i+1].id != a.id {
			t.weigh(a.id, -lost)
			lost = 0
		}
	}
}

// detachAll forgets the keys of one lease.
func (t *Table) detachAll(id int64) {
	if _, had := t.weights.Delete(id); had {
		t.now.keys.DeleteSlice(t.now.attached(id))
		t.dequeueAll(id)
	}
}
