package accounts

import (
	"cmp"
	"slices"
)

const (
	// tableRows bounds the accounts of a table.
	tableRows = 1024
	// keptRows is how many accounts outlast a full table for each measure, and
	// how many outlast their period.
	keptRows = 128
)

// row is one account.
type row[K comparable] struct {
	key   K
	usage Usage
	// deducted is how much of the usage no longer counts towards keeping the row.
	deducted measures

	// Only a client's account has these.
	connection, method, prefix majority
}

// table holds a bounded number of accounts, by Misra and Gries's method for
// frequent items. In each measure, it loses less than 1/keptRows of the total
// from any one account, in whatever order the entries come.
type table[K comparable] struct {
	rows    map[K]*row[K]
	evicted int64
}

func newTable[K comparable]() table[K] { return table[K]{rows: map[K]*row[K]{}} }

// account returns the row for a key, which is new if there was none.
func (t *table[K]) account(key K) *row[K] {
	r := t.rows[key]
	if r == nil {
		if len(t.rows) >= tableRows {
			t.makeRoom()
		}
		r = &row[K]{key: key}
		t.rows[key] = r
	}
	return r
}

// makeRoom deducts from every row as much as leaves only keptRows with anything,
// in each measure, and evicts the rows that have nothing left in any. To evict
// the lightest with no deduction would let old rows keep out a heavier newcomer.
func (t *table[K]) makeRoom() {
	var deduction measures
	remaining := make([]int64, 0, len(t.rows))
	for m := range deduction {
		remaining = remaining[:0]
		for _, r := range t.rows {
			remaining = append(remaining, r.usage.measures()[m]-r.deducted[m])
		}
		slices.Sort(remaining)
		deduction[m] = remaining[len(remaining)-1-keptRows]
	}
	for key, r := range t.rows {
		used := r.usage.measures()
		for m := range deduction {
			r.deducted[m] = min(r.deducted[m]+deduction[m], used[m])
		}
		if r.deducted == used {
			delete(t.rows, key)
			t.evicted++
		}
	}
}

func (t *table[K]) merge(rows []row[K]) {
	for i := range rows {
		from := &rows[i]
		r := t.account(from.key)
		r.usage.add(&from.usage)
		r.connection.vote(from.connection.value, from.connection.lead)
		r.method.vote(from.method.value, from.method.weight)
		r.prefix.vote(from.prefix.value, from.prefix.weight)
	}
}

func (t *table[K]) copy() []row[K] {
	rows := make([]row[K], 0, len(t.rows))
	for _, r := range t.rows {
		rows = append(rows, *r)
	}
	return rows
}

// heaviest returns the keptRows rows with the largest share of any measure.
func heaviest[K comparable](rows []row[K], total Usage) []row[K] {
	if len(rows) <= keptRows {
		return rows
	}
	type ranked struct {
		row   *row[K]
		share float64
	}
	ranks := make([]ranked, len(rows))
	for i := range rows {
		ranks[i] = ranked{&rows[i], rows[i].usage.largestShare(total.measures())}
	}
	slices.SortFunc(ranks, func(a, b ranked) int { return cmp.Compare(b.share, a.share) })
	kept := make([]row[K], keptRows)
	for i := range kept {
		kept[i] = *ranks[i].row
	}
	return kept
}
