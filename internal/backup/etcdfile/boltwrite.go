package etcdfile

import (
	"bytes"
	"io"
	"slices"
)

const (
	writtenPageBytes = 4096
	// leafBytes is the size at which a leaf is full. Leaves of several pages
	// waste little space, and bbolt splits them when it first changes them.
	leafBytes = 32 << 10
	// branchFanOut keeps a branch of revisions within one page.
	branchFanOut = 100
	flushBytes   = 256 << 10
)

// boltWriter writes a bbolt file from sorted rows, in one pass and from the
// leaves up. That costs a copy of each row, where the bbolt library would search,
// allocate and rewrite nodes, and hold a whole transaction in memory.
type boltWriter struct {
	file io.WriterAt
	err  error

	pages   uint64 // laid out so far
	pending []byte // the last of those, not yet written

	leaf    leafBuilder
	leaves  []childRef // of the current bucket
	buckets []childRef
}

// childRef is a subtree: its first key, or its bucket's name, and its root.
type childRef struct {
	key  []byte
	page uint64
}

type leafBuilder struct {
	sizes [][2]uint32 // of each key and value
	data  []byte
}

func (l *leafBuilder) add(key, value []byte) {
	l.sizes = append(l.sizes, [2]uint32{uint32(len(key)), uint32(len(value))})
	l.data = append(append(l.data, key...), value...)
}

func (l *leafBuilder) bytes() int { return nodeHeaderBytes + len(l.sizes)*elementBytes + len(l.data) }

func newBoltWriter(file io.WriterAt) *boltWriter {
	return &boltWriter{file: file, pages: 2}
}

// put adds a row to the current bucket. Keys must ascend.
func (w *boltWriter) put(key, value []byte) {
	if len(w.leaf.sizes) > 0 && w.leaf.bytes()+elementBytes+len(key)+len(value) > leafBytes {
		w.endLeaf(0)
	}
	w.leaf.add(key, value)
}

// endBucket gives a name to the rows put since the last bucket ended.
func (w *boltWriter) endBucket(name string) {
	w.endLeaf(0)
	level := w.leaves
	for len(level) > 1 {
		level = w.writeBranches(level)
	}
	w.buckets = append(w.buckets, childRef{[]byte(name), level[0].page})
	w.leaves = nil
}

func (w *boltWriter) endLeaf(flags uint32) {
	l := &w.leaf
	n := w.newNode(leafNode, len(l.sizes), l.bytes())
	copy(n[n.tableEnd():], l.data)
	offset := uint32(len(l.sizes) * elementBytes)
	for i, size := range l.sizes {
		e := n[nodeHeaderBytes+i*elementBytes:]
		le.PutUint32(e, flags)
		le.PutUint32(e[4:], offset)
		le.PutUint32(e[8:], size[0])
		le.PutUint32(e[12:], size[1])
		offset += size[0] + size[1] - elementBytes
	}
	ref := childRef{page: n.page()}
	if len(l.sizes) > 0 {
		ref.key = bytes.Clone(l.data[:l.sizes[0][0]])
	}
	w.leaves = append(w.leaves, ref)
	l.sizes = l.sizes[:0]
	l.data = l.data[:0]
}

// writeBranches writes the level above children. It shares them out evenly,
// because bbolt panics on deleting under a branch that has a single child.
func (w *boltWriter) writeBranches(children []childRef) []childRef {
	parents := make([]childRef, (len(children)+branchFanOut-1)/branchFanOut)
	for i := range parents {
		share := children[i*len(children)/len(parents) : (i+1)*len(children)/len(parents)]
		parents[i] = childRef{share[0].key, w.writeBranch(share)}
	}
	return parents
}

func (w *boltWriter) writeBranch(children []childRef) uint64 {
	size := nodeHeaderBytes
	for _, c := range children {
		size += elementBytes + len(c.key)
	}
	n := w.newNode(branchNode, len(children), size)
	next := int(n.tableEnd())
	for i, c := range children {
		at := nodeHeaderBytes + i*elementBytes
		le.PutUint32(n[at:], uint32(next-at))
		le.PutUint32(n[at+4:], uint32(len(c.key)))
		le.PutUint64(n[at+8:], c.page)
		next += copy(n[next:], c.key)
	}
	return n.page()
}

// newNode lays out a node and returns its bytes, to be filled before the next.
func (w *boltWriter) newNode(kind uint16, elements, size int) node {
	if len(w.pending) >= flushBytes {
		w.flush()
	}
	pages := (size + writtenPageBytes - 1) / writtenPageBytes
	start := len(w.pending)
	w.pending = append(w.pending, make([]byte, pages*writtenPageBytes)...)
	putNodeHeader(w.pending[start:], w.pages, kind, elements, pages)
	w.pages += uint64(pages)
	return w.pending[start:]
}

func (w *boltWriter) flush() {
	if w.err == nil {
		_, w.err = w.file.WriteAt(w.pending, w.size()-int64(len(w.pending)))
	}
	w.pending = w.pending[:0]
}

func (w *boltWriter) size() int64 { return int64(w.pages) * writtenPageBytes }

// finish writes the list of buckets, an empty list of free pages and the headers.
func (w *boltWriter) finish() error {
	slices.SortFunc(w.buckets, func(a, b childRef) int { return bytes.Compare(a.key, b.key) })
	for _, b := range w.buckets {
		var ref [bucketRefBytes]byte
		le.PutUint64(ref[:], b.page)
		w.leaf.add(b.key, ref[:])
	}
	w.endLeaf(bucketElement)
	header := boltHeader{pageBytes: writtenPageBytes, root: w.leaves[0].page}
	header.freelist = w.newNode(freelistNode, 0, nodeHeaderBytes).page()
	header.pages = w.pages
	w.flush()
	if w.err != nil {
		return w.err
	}
	start := make([]byte, 2*writtenPageBytes)
	for page := range uint64(2) {
		header.txID = page
		putNodeHeader(start[page*writtenPageBytes:], page, headerNode, 0, 1)
		header.encode(start[page*writtenPageBytes+nodeHeaderBytes:])
	}
	_, err := w.file.WriteAt(start, 0)
	return err
}
