package mvcc

// Counts is what a Writer has done, for metrics. It is no part of the state.
type Counts struct {
	// Puts and Deletes include the operations of transactions. The end of a lease
	// counts as a delete for each of its keys.
	Puts, Deletes, Txns int64
	// PutBytes is the size of the keys and values that were put.
	PutBytes int64
	// Swept is the versions that compaction has removed.
	Swept int64
}

// TakeCounts returns what has been done since it was last called.
func (w *Writer) TakeCounts() Counts {
	taken := w.counts
	w.counts = Counts{}
	return taken
}

// HistoryBytes returns the part of LogicalBytes that compacting up to the current
// revision would give back.
func (v *View) HistoryBytes() int64 { return v.totals.superseded - v.totals.freed }
