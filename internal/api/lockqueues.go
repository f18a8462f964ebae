package api

import (
	"bytes"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// blockerSearchKeys bounds the keys that one call goes through in search of blockers.
	blockerSearchKeys = 100_000
	// placeValueBytes is how much of an election's value is reported.
	placeValueBytes = 1 << 10
)

// ListLocks reads the index of lock keys, so its cost does not follow the size of the store.
func (s storiesService) ListLocks(ctx context.Context, r *adminpb.ListLocksRequest) (*adminpb.ListLocksResponse, error) {
	var response *adminpb.ListLocksResponse
	err := s.readWithin(callOf(ctx), r.Serializable, func(view *state.View) (err error) {
		response, err = listLocks(view, r)
		return err
	})
	return response, err
}

func listLocks(view *state.View, r *adminpb.ListLocksRequest) (*adminpb.ListLocksResponse, error) {
	response := &adminpb.ListLocksResponse{Header: storiesHeader(view)}
	from := slices.MaxFunc([][]byte{r.Prefix, r.From}, bytes.Compare)
	page := newStoryPage(r.Limit)
	search := blockerSearch{keys: view.KV, budget: blockerSearchKeys}
	for q := range view.Leases.Queues(from) {
		if !bytes.HasPrefix(q.Prefix, r.Prefix) {
			break
		}
		if page.full() {
			response.Next = q.Prefix
			break
		}
		lock, err := describeQueue(view, q, r)
		if err != nil {
			return nil, err
		}
		if err := search.examine(q, lock); err != nil {
			return nil, err
		}
		response.Locks = append(response.Locks, lock)
		page.add(proto.Size(lock))
	}
	return response, nil
}

func describeQueue(view *state.View, q lease.Queue, r *adminpb.ListLocksRequest) (*adminpb.LockQueue, error) {
	lock := &adminpb.LockQueue{Name: q.Prefix[:len(q.Prefix)-1], PlaceCount: int64(q.Len)}
	page := newStoryPage(max(r.PlaceLimit, 1))
	for k := range q.Keys {
		if page.full() {
			break
		}
		l, _ := view.Leases.Get(k.Lease)
		place := &adminpb.LockPlace{
			Key: k.Key, CreateRevision: k.Created, Lease: liveStory(view, l),
			QueuedUnixMillis: k.QueuedMillis, FirstUnixMillis: k.FirstMillis,
		}
		if r.Values {
			found, err := view.KV.Range(&pb.RangeRequest{Key: k.Key})
			if err != nil {
				return nil, err
			}
			for _, kv := range found.Kvs {
				place.Value = slices.Clone(kv.Value[:min(len(kv.Value), placeValueBytes)])
			}
		}
		lock.Places = append(lock.Places, place)
		page.add(proto.Size(place))
	}
	return lock, nil
}

// blockerSearch finds the keys that keep a lock from its first place. A client
// waits for every older key under the name, whether that is a stray key or one of
// a lock with a longer name.
type blockerSearch struct {
	keys   *mvcc.View
	budget int64
}

func (b *blockerSearch) examine(q lease.Queue, lock *adminpb.LockQueue) error {
	end := slices.Concat(lock.Name, []byte{'/' + 1})
	all, err := b.keys.Range(&pb.RangeRequest{Key: q.Prefix, RangeEnd: end, CountOnly: true})
	if err != nil || all.Count == int64(q.Len) {
		return err
	}
	if all.Count > b.budget {
		lock.Unchecked = true
		return nil
	}
	b.budget -= all.Count
	older, err := b.keys.Range(&pb.RangeRequest{
		Key: q.Prefix, RangeEnd: end, KeysOnly: true, Limit: 1, MaxCreateRevision: lock.Places[0].CreateRevision - 1,
	})
	for _, kv := range older.GetKvs() {
		lock.Blocker = kv.Key
	}
	return err
}
