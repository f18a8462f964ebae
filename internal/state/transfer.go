package state

import (
	"fmt"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// importBatchBytes is how much an Importer gathers before it commits.
const importBatchBytes = 1 << 20

// Importer fills an empty store from a backup. Bootstrap completes the job. It
// holds the live keys and the leases in memory, but no values.
type Importer struct {
	store      store.Store
	keys       *mvcc.Importer
	leases     lease.Table
	batch      store.Batch
	batchBytes int
}

// NewImporter starts an import.
func NewImporter(s store.Store) (*Importer, error) {
	keys, err := mvcc.NewImporter(s)
	if err != nil {
		return nil, err
	}
	return &Importer{store: s, keys: keys, batch: s.NewBatch()}, nil
}

// Row adds a change. Changes must come in order of revision.
func (im *Importer) Row(row mvcc.Row) error {
	if err := im.keys.Add(im.batch, row); err != nil {
		return err
	}
	return im.grow(putCostBytes + len(row.KV))
}

// Lease adds a lease, which starts with the whole of its TTL.
func (im *Importer) Lease(id, ttl int64) error {
	if _, err := im.leases.Grant(id, lease.Micros(ttl), 0); err != nil {
		return fmt.Errorf("lease %016x with a TTL of %d s: %w", uint64(id), ttl, err)
	}
	return im.grow(leaseCostBytes)
}

// Finish sets the current revision, which may be past the last change, and the
// compaction point, if that is positive.
func (im *Importer) Finish(revision, compacted int64) error {
	im.leases.Save(im.batch)
	if err := im.batch.Commit(); err != nil {
		return err
	}
	b := im.store.NewBatch()
	if err := im.keys.Finish(b, revision, compacted); err != nil {
		return err
	}
	return b.Commit()
}

func (im *Importer) grow(bytes int) error {
	im.batchBytes += bytes
	if im.batchBytes < importBatchBytes {
		return nil
	}
	full := im.batch
	im.leases.Save(full)
	im.batch = im.store.NewBatch()
	im.batchBytes = 0
	return full.Commit()
}

// Contents is the keys and leases of a store, for a backup.
type Contents struct {
	Index, Term uint64
	*mvcc.History

	store store.Reader
}

// Export reads a store that does not change meanwhile, such as a snapshot. It
// loads no keys into memory.
func Export(r store.Reader) (*Contents, error) {
	at, err := loadProgress(r.Get)
	if err != nil {
		return nil, err
	}
	move, err := loadMove(r)
	if err != nil {
		return nil, err
	}
	if move.Partial() {
		return nil, refusef("this cluster is loading its source, and has only some of the keys")
	}
	history, err := mvcc.ReadHistory(r)
	if err != nil {
		return nil, err
	}
	return &Contents{Index: at.index, Term: at.term, History: history, store: r}, nil
}

// Leases visits every lease.
func (c *Contents) Leases(visit func(lease.Lease) error) error { return lease.Scan(c.store, visit) }
