package feed

import (
	"context"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

// ttlRequests is how many new leases are asked about at a time.
const ttlRequests = 16

// spoolMarks makes a mark at once, and then at each interval or request.
func (f *Feed) spoolMarks(ctx context.Context, m *member) error {
	ticker := time.NewTicker(f.source.options.Interval)
	defer ticker.Stop()
	// await keeps checking on the member while it waits.
	await := func(event <-chan struct{}) error {
		for {
			select {
			case <-event:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			case <-ticker.C:
				if _, err := m.read(ctx); err != nil {
					return err
				}
			}
		}
	}
	if err := await(f.begun); err != nil {
		return err
	}
	for requested := false; ; {
		mark, err := f.readMark(ctx, m)
		if err == nil && !requested {
			err = f.recheck(ctx, m, mark)
		}
		if err != nil {
			return err
		}
		for advanced := f.advanced.Next(); f.spooled.Load() < mark.Revision; advanced = f.advanced.Next() {
			if err := await(advanced); err != nil {
				return err
			}
		}
		if err := f.spool.write(ctx, AppendUpdate(nil, Update{Mark: mark})); err != nil {
			return err
		}
		f.marked.Advance(Update{Mark: mark})
		select {
		case <-ticker.C:
			requested = false
		case <-f.requested:
			requested = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// readMark asks for the revision last, so that it covers the compaction point
// and the end of every lease that the list lacks.
func (f *Feed) readMark(ctx context.Context, m *member) (mark *Mark, err error) {
	mark = &Mark{Serial: f.serial.Add(1), AllLeases: f.marked.Leases == nil}
	seen := f.spooled.Load()
	mark.Auth, err = m.auth(ctx)
	if err != nil {
		return nil, err
	}
	header, err := m.read(ctx)
	if err != nil {
		return nil, err
	}
	if err := f.checkHeader(header, max(seen, f.marked.Revision)); err != nil {
		return nil, err
	}
	mark.Compacted, err = m.compactionPoint(ctx, f.marked.Compacted)
	if err != nil {
		return nil, err
	}
	list, err := ask(ctx, m, pb.NewLeaseClient(m.conn).LeaseLeases, &pb.LeaseLeasesRequest{})
	if err != nil {
		return nil, err
	}
	mark.Time = time.Now().UTC()
	mark.Revision = max(header.GetRevision(), list.GetHeader().GetRevision(), mark.Compacted)
	mark.Granted, mark.Revoked = compareLeases(f.marked.Leases, list.Leases)
	listed := len(mark.Granted)
	mark.Granted, err = m.fillTTLs(ctx, mark.Granted)
	mark.Unread = listed - len(mark.Granted)
	return mark, err
}

// recheck asks again about a few known leases, in turn. One that ended and was granted
// anew under its ID between two marks is in both lists, but may have another TTL.
func (f *Feed) recheck(ctx context.Context, m *member, mark *Mark) error {
	if len(f.unchecked) == 0 {
		f.unchecked = slices.Collect(maps.Keys(f.marked.Leases))
	}
	leases := make([]etcdfile.Lease, min(len(f.unchecked), ttlRequests))
	for i := range leases {
		leases[i].ID = f.unchecked[i]
	}
	f.unchecked = f.unchecked[len(leases):]
	leases, err := m.fillTTLs(ctx, leases)
	for _, lease := range leases {
		ttl, known := f.marked.Leases[lease.ID]
		if known && ttl != lease.TTL && !slices.Contains(mark.Revoked, lease.ID) {
			mark.Granted = append(mark.Granted, lease)
		}
	}
	return err
}

func compareLeases(known map[int64]int64, list []*pb.LeaseStatus) (granted []etcdfile.Lease, revoked []int64) {
	listed := make(map[int64]bool, len(list))
	for _, lease := range list {
		listed[lease.ID] = true
		if _, ok := known[lease.ID]; !ok {
			granted = append(granted, etcdfile.Lease{ID: lease.ID})
		}
	}
	for id := range known {
		if !listed[id] {
			revoked = append(revoked, id)
		}
	}
	slices.Sort(revoked)
	return granted, revoked
}

// fillTTLs returns the leases with their granted TTLs, less those that have ended meanwhile.
func (m *member) fillTTLs(ctx context.Context, leases []etcdfile.Lease) ([]etcdfile.Lease, error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(ttlRequests)
	for i := range leases {
		group.Go(func() error {
			response, err := ask(ctx, m, pb.NewLeaseClient(m.conn).LeaseTimeToLive, &pb.LeaseTimeToLiveRequest{ID: leases[i].ID})
			leases[i].TTL = response.GetGrantedTTL()
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(leases, func(l etcdfile.Lease) bool { return l.TTL <= 0 }), nil
}
