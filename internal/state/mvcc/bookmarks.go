package mvcc

import (
	"bytes"
	"sync"
)

const (
	maxBookmarks = 1024
	// maxCachedKeyBytes bounds the keys in one bookmark or trail.
	maxCachedKeyBytes = 4 << 10
)

// bookmarks remember where the latest pages of past revisions ended. Each page
// reports how many keys its range has, and without a bookmark would have to count
// them all again. The oldest makes way for the newest.
type bookmarks struct {
	mu    sync.Mutex
	marks []bookmark
	added int
}

// A bookmark says that at a revision, count keys followed last and came before
// end, and that next was the first of them.
type bookmark struct {
	revision        int64
	last, next, end []byte
	count           int
}

// add notes the end of a selection's page.
func (b *bookmarks) add(s *Selection, last, next []byte) {
	if len(last)+len(next)+len(s.keys.to) > maxCachedKeyBytes {
		return
	}
	mark := bookmark{s.values.revision, bytes.Clone(last), bytes.Clone(next), bytes.Clone(s.keys.to), int(s.Count) - s.Len()}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.marks) < maxBookmarks {
		b.marks = append(b.marks, mark)
	} else {
		b.marks[b.added%maxBookmarks] = mark
	}
	b.added++
}

// find returns the number of keys in a range that starts where a page ended.
func (b *bookmarks) find(revision int64, s span) (count int, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.marks {
		m := &b.marks[i]
		if m.revision == revision && bytes.Equal(m.end, s.to) && bytes.Compare(m.last, s.from) < 0 && bytes.Compare(s.from, m.next) <= 0 {
			return m.count, true
		}
	}
	return 0, false
}

func (b *bookmarks) len() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.marks)
}
