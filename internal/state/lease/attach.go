package lease

import (
	"iter"
	"slices"
	"strings"
)

// Move records that a key left one lease for another. Zero means no lease.
func (t *Table) Move(key []byte, from, to int64) {
	if from == to {
		return
	}
	t.published = nil
	if from != 0 {
		t.now.keys.Delete(attachment{from, string(key)})
		t.weigh(from, -keyWeight(len(key)))
	}
	if to != 0 {
		t.now.keys.Set(attachment{to, string(key)})
		t.weigh(to, keyWeight(len(key)))
	}
}

// Detach records that some keys left their leases. For many keys it costs far
// less than Move.
func (t *Table) Detach(keys iter.Seq2[[]byte, int64]) {
	var count, bytes int
	for key := range keys {
		count++
		bytes += len(key)
	}
	// One allocation holds all the names.
	var names strings.Builder
	names.Grow(bytes)
	gone := make([]attachment, 0, count)
	for key, id := range keys {
		names.Write(key)
		gone = append(gone, attachment{id, names.String()[names.Len()-len(key):]})
	}
	slices.SortFunc(gone, attachment.Compare)

	t.published = nil
	t.now.keys.DeleteSorted(gone, func(attachment) {})
	var lost int64
	for i, a := range gone {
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
	}
}
