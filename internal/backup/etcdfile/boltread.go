package etcdfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
)

// maxTreeDepth is far more than any real file needs, and bounds our stack.
const maxTreeDepth = 64

// boltReader reads a bbolt file. The bbolt library maps the file and trusts it,
// so a bad page is a fault and a large file counts as resident memory. This
// reader checks every offset and holds one node for each level of a tree.
type boltReader struct {
	file io.ReaderAt
	boltHeader
	names   []string // of the buckets, ascending
	buckets map[string][]byte
}

func openBolt(file io.ReaderAt, size int64) (*boltReader, error) {
	header, err := readBoltHeader(file)
	if err != nil {
		return nil, err
	}
	if header.pages > uint64(size)/header.pageBytes {
		return nil, fmt.Errorf("%w: it has %d bytes, too few for its %d pages of %d", ErrTruncated, size, header.pages, header.pageBytes)
	}
	r := &boltReader{file: file, boltHeader: header, buckets: map[string][]byte{}}
	w := r.newWalk(func(name, ref []byte) error {
		if len(ref) < bucketRefBytes {
			return corruptf("bucket %q has no root", name)
		}
		r.names = append(r.names, string(name))
		r.buckets[string(name)] = bytes.Clone(ref)
		return nil
	})
	w.wantBuckets = true
	return r, w.page(header.root, 0)
}

// readBoltHeader returns the newer of the file's two headers. Both must be
// whole: falling back on the older, as bbolt does, would silently drop writes.
func readBoltHeader(file io.ReaderAt) (boltHeader, error) {
	var buf [headerBytes]byte
	if err := readAt(file, buf[:], nodeHeaderBytes); err != nil && !errors.Is(err, ErrTruncated) {
		return boltHeader{}, err
	}
	first, ok := decodeBoltHeader(buf[:])
	if !ok && le.Uint32(buf[:]) != boltMagic {
		return boltHeader{}, ErrNotSnapshot
	} else if !ok {
		return boltHeader{}, corruptf("its first header is invalid")
	}
	if err := readAt(file, buf[:], first.pageBytes+nodeHeaderBytes); err != nil {
		return boltHeader{}, err
	}
	second, ok := decodeBoltHeader(buf[:])
	if !ok || second.pageBytes != first.pageBytes {
		return boltHeader{}, corruptf("its second header is invalid")
	}
	if second.txID > first.txID {
		return second, nil
	}
	return first, nil
}

func readAt(file io.ReaderAt, dst []byte, offset uint64) error {
	n, err := file.ReadAt(dst, int64(offset))
	switch {
	case n == len(dst):
		return nil
	case errors.Is(err, io.EOF):
		return ErrTruncated
	}
	return err
}

// each visits a bucket's rows in order. A missing bucket has none. The slices
// are valid only during the call.
func (r *boltReader) each(bucket string, visit func(key, value []byte) error) error {
	ref, ok := r.buckets[bucket]
	if !ok {
		return nil
	}
	w := r.newWalk(visit)
	if root := le.Uint64(ref); root != 0 {
		return w.page(root, 0)
	}
	inline := node(ref[bucketRefBytes:])
	if len(inline) < nodeHeaderBytes || inline.kind() != leafNode || inline.tableEnd() > uint64(len(inline)) {
		return corruptf("bucket %q has a bad inline node", bucket)
	}
	return w.leaf(inline)
}

// walk is one pass over one tree.
type walk struct {
	*boltReader
	visit       func(key, value []byte) error
	wantBuckets bool
	buffers     [maxTreeDepth][]byte
	lastKey     []byte
	// unread counts down the file's pages, which ends a walk that loops.
	unread uint64
}

func (r *boltReader) newWalk(visit func(key, value []byte) error) *walk {
	return &walk{boltReader: r, visit: visit, unread: r.pages}
}

func (w *walk) page(page uint64, depth int) error {
	if depth == maxTreeDepth {
		return corruptf("page %d is nested too deep", page)
	}
	n, err := w.read(page, &w.buffers[depth])
	if err != nil {
		return err
	}
	if n.len() == 0 && (depth > 0 || n.kind() == branchNode) {
		return corruptf("page %d is empty", page)
	}
	if n.kind() == leafNode {
		return w.leaf(n)
	}
	for i := range n.len() {
		if err := w.page(n.child(i), depth+1); err != nil {
			return err
		}
	}
	return nil
}

// read returns the node that starts at a page, with its whole table.
func (w *walk) read(page uint64, buf *[]byte) (node, error) {
	if page < 2 || page >= w.pages {
		return nil, corruptf("a tree refers to page %d of %d", page, w.pages)
	}
	*buf = (*buf)[:0]
	if err := w.extend(buf, page, w.pageBytes); err != nil {
		return nil, err
	}
	n := node(*buf)
	room := n.pages() * w.pageBytes
	if n.page() != page || (n.kind() != leafNode && n.kind() != branchNode) ||
		n.pages() > min(w.pages-page, w.unread) || n.tableEnd() > room {
		return nil, corruptf("page %d has a bad header", page)
	}
	w.unread -= n.pages()
	if err := w.extend(buf, page, n.tableEnd()); err != nil || n.len() == 0 {
		return *buf, err
	}
	// Reading only as far as the last element means that one bad number cannot
	// make us allocate the size of the file.
	_, _, end := node(*buf).span(n.len() - 1)
	if end > room {
		return nil, corruptf("page %d overruns its space", page)
	}
	err := w.extend(buf, page, end)
	return *buf, err
}

// extend reads more of a node, until buf holds at least size bytes of it.
func (w *walk) extend(buf *[]byte, page, size uint64) error {
	have := uint64(len(*buf))
	if size <= have {
		return nil
	}
	*buf = slices.Grow(*buf, int(size-have))[:size]
	return readAt(w.file, (*buf)[have:], page*w.pageBytes+have)
}

func (w *walk) leaf(n node) error {
	previousEnd := n.tableEnd()
	for i := range n.len() {
		start, split, end := n.span(i)
		if start != previousEnd || end > uint64(len(n)) || n.isBucket(i) != w.wantBuckets {
			return corruptf("page %d has a bad element", n.page())
		}
		previousEnd = end
		key := n[start:split:split]
		if bytes.Compare(key, w.lastKey) <= 0 {
			return corruptf("page %d has keys out of order", n.page())
		}
		w.lastKey = append(w.lastKey[:0], key...)
		if err := w.visit(key, n[split:end:end]); err != nil {
			return err
		}
	}
	return nil
}
