package mvcc

import (
	"slices"
	"sync"
)

// A window ends at so many records, or once it lacks so many bytes.
const (
	windowRecords = 1024
	windowBytes   = 1 << 20
)

// A window is a run of records whose values are fetched together.
type window struct {
	records []record
	missing int
}

// windowBuffers spares the collector the values of a large read.
var windowBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Each shows visit all the encoded mvccpb.KeyValues that are left, until it returns
// false. One that is borrowed is valid only during the call. Each must be the last
// use of the selection.
func (s *Selection) Each(visit func(kv []byte, borrowed bool) bool) error {
	var w window
	for r := range s.records() {
		if s.keysOnly {
			r = s.keyOnlyRecord(r)
		}
		more := true
		if len(w.records) == 0 && r.isWhole() {
			more = visit(r.encoded(), false)
		} else if w.add(r) {
			more = w.show(&s.values, visit)
		}
		if !more {
			break
		}
	}
	if len(w.records) > 0 {
		w.show(&s.values, visit)
	}
	return s.values.close()
}

func (w *window) add(r record) (full bool) {
	w.records = append(w.records, r)
	w.missing += r.missingBytes()
	return len(w.records) == windowRecords || w.missing >= windowBytes
}

// show empties the window, and reports whether to go on.
func (w *window) show(values *loader, visit func(kv []byte, borrowed bool) bool) bool {
	buffer := windowBuffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], w.missing)
	if cap(*buffer) <= 2*windowBytes {
		defer windowBuffers.Put(buffer)
	}
	records := w.records
	kvs := values.fetch(records, (*buffer)[:w.missing])
	*w = window{records: records[:0]}
	for i, kv := range kvs {
		if values.err != nil || !visit(kv, !records[i].isWhole()) {
			return false
		}
	}
	return true
}
