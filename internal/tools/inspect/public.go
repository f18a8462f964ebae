package inspect

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// The public API has no index of locks, so they are found among the keys of each
// lease in turn, within these bounds.
const (
	lockSearchLeases = 2000
	lockSearchKeys   = 1_000_000
	placeValueBytes  = 1 << 10
)

// publicAPI gives the answers of Tenure's Leases service as far as etcd's API has them.
type publicAPI struct {
	member *probe.Member
	// notes say what the answers have left out.
	notes []string
}

func publicHeader() *adminpb.LeasesHeader {
	return &adminpb.LeasesHeader{UnixMillis: time.Now().UnixMilli()}
}

func (p *publicAPI) leaseIDs(ctx context.Context) ([]int64, error) {
	ctx, cancel := context.WithTimeout(ctx, p.member.Timeout)
	defer cancel()
	listed, err := pb.NewLeaseClient(p.member.ActiveConnection()).LeaseLeases(ctx, &pb.LeaseLeasesRequest{}, anySize)
	var ids []int64
	for _, l := range listed.GetLeases() {
		ids = append(ids, l.ID)
	}
	slices.Sort(ids)
	return ids, err
}

// story returns a lease with all its keys, or nil if it is gone.
func (p *publicAPI) story(ctx context.Context, id int64) (*adminpb.LeaseStory, error) {
	ctx, cancel := context.WithTimeout(ctx, p.member.Timeout)
	defer cancel()
	l, err := pb.NewLeaseClient(p.member.ActiveConnection()).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true}, anySize)
	if err != nil || l.GrantedTTL == 0 {
		return nil, err
	}
	slices.SortFunc(l.Keys, bytes.Compare)
	return &adminpb.LeaseStory{Id: id, TtlMicros: l.GrantedTTL * 1e6, LeftMicros: l.TTL * 1e6, KeyCount: int64(len(l.Keys)), Keys: l.Keys}, nil
}

func (p *publicAPI) ListLeases(ctx context.Context, r *adminpb.ListLeasesRequest, _ ...grpc.CallOption) (*adminpb.ListLeasesResponse, error) {
	response := &adminpb.ListLeasesResponse{Header: publicHeader()}
	if r.Ended {
		return response, nil
	}
	ids, err := p.leaseIDs(ctx)
	if err != nil {
		return nil, err
	}
	response.Total = int64(len(ids))
	if len(r.From) == 8 {
		start, _ := slices.BinarySearch(ids, int64(binary.BigEndian.Uint64(r.From)))
		ids = ids[start:]
	}
	for _, id := range ids {
		if int64(len(response.Leases)) >= r.Limit {
			response.Next = binary.BigEndian.AppendUint64(nil, uint64(id))
			break
		}
		story, err := p.story(ctx, id)
		if err != nil {
			return nil, err
		}
		if story != nil {
			story.Keys = slices.Clone(story.Keys[:min(len(story.Keys), 1)])
			response.Leases = append(response.Leases, story)
		}
	}
	return response, nil
}

func (p *publicAPI) InspectLease(ctx context.Context, r *adminpb.InspectLeaseRequest, _ ...grpc.CallOption) (*adminpb.InspectLeaseResponse, error) {
	response := &adminpb.InspectLeaseResponse{Header: publicHeader()}
	story, err := p.story(ctx, r.Id)
	if story != nil {
		rest := story.Keys[min(r.SkipKeys, story.KeyCount):]
		story.Keys = rest[:min(r.KeyLimit, int64(len(rest)))]
		response.Leases = append(response.Leases, story)
	}
	return response, err
}

func (p *publicAPI) ListLocks(ctx context.Context, r *adminpb.ListLocksRequest, _ ...grpc.CallOption) (*adminpb.ListLocksResponse, error) {
	queues, err := p.findLockKeys(ctx, r.Prefix)
	if err != nil {
		return nil, err
	}
	response := &adminpb.ListLocksResponse{Header: publicHeader()}
	for _, prefix := range slices.Sorted(maps.Keys(queues)) {
		if prefix < string(r.From) {
			continue
		}
		if int64(len(response.Locks)) >= r.Limit {
			response.Next = []byte(prefix)
			break
		}
		lock, err := p.readQueue(ctx, prefix, queues[prefix], r)
		if err != nil {
			return nil, err
		}
		if lock.PlaceCount > 0 {
			response.Locks = append(response.Locks, lock)
		}
	}
	return response, nil
}

// leasesByKey has the lease of each key of one lock.
type leasesByKey map[string]*adminpb.LeaseStory

// findLockKeys returns the lock keys under a prefix, by name and slash.
func (p *publicAPI) findLockKeys(ctx context.Context, prefix []byte) (map[string]leasesByKey, error) {
	ids, err := p.leaseIDs(ctx)
	if err != nil {
		return nil, err
	}
	queues := map[string]leasesByKey{}
	keysSeen := 0
	for i, id := range ids {
		if i == lockSearchLeases || keysSeen >= lockSearchKeys {
			p.notes = []string{fmt.Sprintf("Only %d of its %d leases were searched, so locks and waiters may be missing.", i, len(ids))}
			break
		}
		story, err := p.story(ctx, id)
		if err != nil {
			return nil, err
		}
		keysSeen += len(story.GetKeys())
		suffix := fmt.Appendf(nil, "/%x", id)
		for _, key := range story.GetKeys() {
			name, isLock := bytes.CutSuffix(key, suffix)
			queue := string(name) + "/"
			if !isLock || !bytes.HasPrefix([]byte(queue), prefix) {
				continue
			}
			if queues[queue] == nil {
				queues[queue] = leasesByKey{}
			}
			queues[queue][string(key)] = &adminpb.LeaseStory{Id: id, TtlMicros: story.TtlMicros, LeftMicros: story.LeftMicros, KeyCount: story.KeyCount}
		}
	}
	return queues, nil
}

// readQueue reads the keys under one name, to put its places in order.
func (p *publicAPI) readQueue(ctx context.Context, prefix string, leases leasesByKey, r *adminpb.ListLocksRequest) (*adminpb.LockQueue, error) {
	ctx, cancel := context.WithTimeout(ctx, p.member.Timeout)
	defer cancel()
	name := prefix[:len(prefix)-1]
	found, err := pb.NewKVClient(p.member.ActiveConnection()).Range(ctx, &pb.RangeRequest{
		Key: []byte(prefix), RangeEnd: append([]byte(name), '/'+1), Serializable: r.Serializable,
		KeysOnly: !r.Values, Limit: 2 * lockSearchLeases,
	}, anySize)
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(found.Kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) })
	lock := &adminpb.LockQueue{Name: []byte(name), Unchecked: found.More}
	for _, kv := range found.Kvs {
		lease := leases[string(kv.Key)]
		switch {
		case lease == nil && lock.PlaceCount == 0:
			lock.Blocker = kv.Key
		case lease == nil:
		case lock.PlaceCount < r.PlaceLimit:
			value := kv.Value[:min(len(kv.Value), placeValueBytes)]
			lock.Places = append(lock.Places, &adminpb.LockPlace{Key: kv.Key, CreateRevision: kv.CreateRevision, Lease: lease, Value: value})
			lock.PlaceCount++
		default:
			lock.PlaceCount++
		}
	}
	return lock, nil
}
