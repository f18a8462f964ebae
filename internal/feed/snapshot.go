package feed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

// Snapshot is a verified snapshot of the source, in a temporary file. It holds
// every write that was acknowledged before it was asked for.
type Snapshot struct {
	*etcdfile.DB
	Position Position
	// Auth was read just before the snapshot, so a mark with the same Auth proves
	// that the snapshot's users and roles are still current.
	Auth Auth
	// Time is when the download ended.
	Time time.Time

	file *os.File
	size int64
}

// Snapshot downloads a snapshot from one member.
func (s *Source) Snapshot(ctx context.Context) (*Snapshot, error) {
	m, err := s.connect(ctx)
	if err != nil {
		return nil, err
	}
	defer m.close()
	file, err := CreateUnnamed(s.options.Dir)
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{file: file}
	if err := snapshot.download(ctx, m); err != nil {
		return nil, errors.Join(m.blame(err), file.Close())
	}
	if err := snapshot.locate(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("the snapshot from %s: %w", m.endpoint, err), file.Close())
	}
	return snapshot, nil
}

// Reader returns the bytes of the file, checksum included.
func (s *Snapshot) Reader() *io.SectionReader { return io.NewSectionReader(s.file, 0, s.size) }

// Close gives back the file's space.
func (s *Snapshot) Close() error { return s.file.Close() }

func (s *Snapshot) download(ctx context.Context, m *member) (err error) {
	s.Auth, err = m.auth(ctx)
	if err != nil {
		return err
	}
	header, err := m.read(ctx)
	if err != nil {
		return err
	}
	s.Position.ClusterID = header.GetClusterId()
	s.size, err = backup.Download(ctx, pb.NewMaintenanceClient(m.conn), s.file, func(string, int64, int64) {})
	s.Time = time.Now()
	return err
}

// locate reads the position from the file, since no header says where it is.
func (s *Snapshot) locate(ctx context.Context) (err error) {
	s.DB, err = etcdfile.Open(s.file, s.size)
	if err != nil {
		return err
	}
	var last Revision
	s.Position.Revision, err = s.History(func(c etcdfile.Change) error {
		if c.Revision != last.Number {
			last = Revision{Number: c.Revision, changes: last.changes[:0]}
		}
		last.Add(c.Delete, c.KeyValue)
		return ctx.Err()
	})
	if last.Number == s.Position.Revision && last.Number > s.Compacted {
		s.Position.Digest = last.Digest()
	}
	s.Position.Compacted = s.Compacted
	s.Position.Leases = make(map[int64]int64, len(s.Leases))
	for _, lease := range s.Leases {
		s.Position.Leases[lease.ID] = lease.TTL
	}
	return err
}
