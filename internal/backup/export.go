package backup

import (
	"errors"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// pauseEveryBytes is about a millisecond's worth of building.
const pauseEveryBytes = 512 << 10

// export writes the store, as it is now, as an etcd database. It calls pause
// regularly, and stops if that fails.
func export(s store.Store, w *etcdfile.Writer, pause func() error) (err error) {
	view := s.Snapshot()
	defer closeInto(&err, view)
	contents, err := state.Export(view)
	if err != nil {
		return err
	}
	var nextPause int64
	err = contents.Rows(func(row mvcc.Row) error {
		err := w.Add(etcdfile.Change{Revision: row.Revision, Sub: row.Sub, Delete: row.Deleted, KeyValue: row.KV})
		if w.Size() >= nextPause {
			nextPause = w.Size() + pauseEveryBytes
			return errors.Join(err, pause())
		}
		return err
	})
	if err != nil {
		return err
	}
	authState, err := auth.Load(view)
	if err != nil {
		return err
	}
	a := authState.Export()
	rest := etcdfile.Contents{
		Index: contents.Index, Term: contents.Term, Compacted: max(contents.Compacted, 0),
		AuthEnabled: a.Enabled, AuthRevision: a.Revision, Users: a.Users, Roles: a.Roles,
	}
	err = contents.Leases(func(l lease.Lease) error {
		rest.Leases = append(rest.Leases, etcdfile.Lease{ID: l.ID, TTL: l.TTL()})
		return nil
	})
	if err != nil {
		return err
	}
	return w.Finish(rest)
}
