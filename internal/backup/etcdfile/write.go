package etcdfile

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"
)

// Writer writes a database: first the key history, then the rest. The database
// followed by its SHA-256 is a snapshot.
type Writer struct {
	bolt *boltWriter
	name []byte
}

// NewWriter starts a database in an empty file.
func NewWriter(file io.WriterAt) *Writer { return &Writer{bolt: newBoltWriter(file)} }

// Add appends a change to the history, and keeps none of its bytes. Changes must ascend.
func (w *Writer) Add(c Change) error {
	w.name = c.appendName(w.name[:0])
	w.bolt.put(w.name, c.KeyValue)
	return w.bolt.err
}

// Size returns how much has been laid out. After Finish it is the file's size.
func (w *Writer) Size() int64 { return w.bolt.size() }

// Finish completes the file. The history must hold no row that the compaction
// at c.Compacted removes.
func (w *Writer) Finish(c Contents) error {
	w.bolt.endBucket(keyBucket)
	w.writeMeta(c)
	w.writeLeases(c.Leases)
	w.writeAuth(c)
	if err := writeNamed(w.bolt, usersBucket, c.Users); err != nil {
		return err
	}
	if err := writeNamed(w.bolt, rolesBucket, c.Roles); err != nil {
		return err
	}
	// These describe the old cluster, and a restore makes a new one.
	for _, empty := range []string{alarmBucket, clusterBucket, membersBucket, removedBucket} {
		w.bolt.endBucket(empty)
	}
	return w.bolt.finish()
}

func (w *Writer) writeMeta(c Contents) {
	w.bolt.put([]byte(indexRow), be.AppendUint64(nil, c.Index))
	if c.Compacted > 0 {
		revision := Change{Revision: c.Compacted}.appendName(nil)
		w.bolt.put([]byte(finishedCompactRow), revision)
		w.bolt.put([]byte(scheduledCompactRow), revision)
	}
	w.bolt.put([]byte(storageVersionRow), []byte(StorageVersion))
	w.bolt.put([]byte(termRow), be.AppendUint64(nil, c.Term))
	w.bolt.endBucket(metaBucket)
}

// writeLeases leaves out the time remaining: etcd would cut every later
// renewal short to it.
func (w *Writer) writeLeases(leases []Lease) {
	byID := func(a, b Lease) int { return cmp.Compare(uint64(a.ID), uint64(b.ID)) }
	var key, value []byte
	for _, l := range slices.SortedFunc(slices.Values(leases), byID) {
		key = be.AppendUint64(key[:0], uint64(l.ID))
		value = appendIntField(appendIntField(value[:0], leaseID, l.ID), leaseTTL, l.TTL)
		w.bolt.put(key, value)
	}
	w.bolt.endBucket(leaseBucket)
}

func (w *Writer) writeAuth(c Contents) {
	enabled := []byte{0}
	if c.AuthEnabled {
		enabled[0] = 1
	}
	w.bolt.put([]byte(authEnabledRow), enabled)
	w.bolt.put([]byte(authRevisionRow), be.AppendUint64(nil, c.AuthRevision))
	w.bolt.endBucket(authBucket)
}

// named is a user or a role.
type named interface {
	proto.Message
	GetName() []byte
}

func writeNamed[T named](w *boltWriter, bucket string, rows []T) error {
	byName := func(a, b T) int { return bytes.Compare(a.GetName(), b.GetName()) }
	for _, row := range slices.SortedFunc(slices.Values(rows), byName) {
		value, err := proto.Marshal(row)
		if err != nil {
			return fmt.Errorf("encode %s: %w", bucket, err)
		}
		w.put(row.GetName(), value)
	}
	w.endBucket(bucket)
	return nil
}
