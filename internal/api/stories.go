package api

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// A page of leases, keys or locks ends with the item that takes it past either of these.
	storyPageItems = 10_000
	storyPageBytes = 1 << 20
	// listedKeys is how many of its keys a lease has in a list.
	listedKeys = 1
	// maxLives bounds the leases that one ID is reported to have named.
	maxLives = 10
)

var errBadCursor = status.Error(codes.InvalidArgument, "tenure: the place to continue from did not come from this list")

// storiesService tells operators about leases and locks.
type storiesService struct {
	*API
	adminpb.UnsafeLeasesServer
	// searching lets one call at a time hold the history in memory.
	searching chan struct{}
}

func newStoriesService(a *API) storiesService {
	return storiesService{API: a, searching: make(chan struct{}, 1)}
}

// storyPage counts what a response may still take.
type storyPage struct{ items, bytes int64 }

func newStoryPage(limit int64) *storyPage {
	return &storyPage{items: min(limit, storyPageItems), bytes: storyPageBytes}
}

func (p *storyPage) full() bool { return p.items <= 0 || p.bytes <= 0 }

func (p *storyPage) add(bytes int) {
	p.items--
	p.bytes -= int64(bytes)
}

func storiesHeader(view *state.View) *adminpb.LeasesHeader {
	return &adminpb.LeasesHeader{UnixMillis: time.Now().UnixMilli(), Recording: view.Cluster.Format >= wire.Format2}
}

// ListLeases continues from a lease's ID, or among those that ended from a count.
func (s storiesService) ListLeases(ctx context.Context, r *adminpb.ListLeasesRequest) (*adminpb.ListLeasesResponse, error) {
	from := int64(math.MinInt64)
	if len(r.From) == 8 {
		from = int64(binary.BigEndian.Uint64(r.From))
	} else if len(r.From) > 0 {
		return nil, errBadCursor
	}
	view, err := s.View(ctx, r.Serializable)
	if err != nil {
		return nil, err
	}
	if r.Ended {
		return s.listEnded(ctx, view, max(from, 0), newStoryPage(r.Limit))
	}
	response := &adminpb.ListLeasesResponse{Header: storiesHeader(view), Total: int64(view.Leases.Len())}
	page := newStoryPage(r.Limit)
	for l := range view.Leases.From(from) {
		if page.full() {
			response.Next = binary.BigEndian.AppendUint64(nil, uint64(l.ID))
			break
		}
		story := liveStory(view, l)
		story.Keys = liveKeys(view, l.ID, 0, newStoryPage(listedKeys))
		response.Leases = append(response.Leases, story)
		page.add(proto.Size(story))
	}
	return response, nil
}

func (s storiesService) listEnded(ctx context.Context, view *state.View, from int64, page *storyPage) (*adminpb.ListLeasesResponse, error) {
	all, err := s.findEnded(ctx, func(int64) bool { return true })
	if err != nil {
		return nil, err
	}
	response := &adminpb.ListLeasesResponse{Header: storiesHeader(view), Total: int64(len(all))}
	for i := from; i < int64(len(all)); i++ {
		if page.full() {
			response.Next = binary.BigEndian.AppendUint64(nil, uint64(i))
			break
		}
		story := endedStory(view, &all[i])
		story.Keys = story.Keys[:min(len(story.Keys), listedKeys)]
		response.Leases = append(response.Leases, story)
		page.add(proto.Size(story))
	}
	return response, nil
}

// findEnded reads the store, which has at least what any view has.
func (s storiesService) findEnded(ctx context.Context, wanted func(id int64) bool) ([]lease.Ended, error) {
	select {
	case s.searching <- struct{}{}:
		defer func() { <-s.searching }()
		return lease.FindEnded(s.node.Store(), wanted)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s storiesService) InspectLease(ctx context.Context, r *adminpb.InspectLeaseRequest) (*adminpb.InspectLeaseResponse, error) {
	view, err := s.View(ctx, r.Serializable)
	if err != nil {
		return nil, err
	}
	skipped := min(max(r.SkipKeys, 0), math.MaxInt32)
	response := &adminpb.InspectLeaseResponse{Header: storiesHeader(view)}
	l, live := view.Leases.Get(r.Id)
	if live {
		story := liveStory(view, l)
		story.Keys = liveKeys(view, l.ID, skipped, newStoryPage(r.KeyLimit))
		response.Leases = append(response.Leases, story)
	}
	ended, err := s.findEnded(ctx, func(id int64) bool { return id == r.Id })
	if err != nil {
		return nil, err
	}
	// The store may already have an end that the view has yet to see.
	ended = slices.DeleteFunc(ended, func(e lease.Ended) bool {
		return e.ClockMicros > view.ClockMicros || e.Revision > view.KV.Revision()
	})
	for i := range ended[:min(len(ended), maxLives)] {
		story := endedStory(view, &ended[i])
		if i == 0 && !live {
			story.Keys, err = endedKeys(view.KV, &ended[i], skipped, newStoryPage(r.KeyLimit))
		}
		response.Leases = append(response.Leases, story)
	}
	return response, err
}

func liveKeys(view *state.View, id, skipped int64, page *storyPage) (keys [][]byte) {
	for key := range view.Leases.KeysAfter(id, int(skipped)) {
		if page.full() {
			break
		}
		keys = append(keys, key)
		page.add(len(key))
	}
	return keys
}

// endedKeys lists the keys that went with a lease. Its record has the first few.
// The rest are the deletions of its revision, until that is compacted.
func endedKeys(view *mvcc.View, e *lease.Ended, skipped int64, page *storyPage) ([][]byte, error) {
	var keys [][]byte
	for ; skipped < int64(len(e.Keys)) && !page.full(); skipped++ {
		keys = append(keys, e.Keys[skipped])
		page.add(len(e.Keys[skipped]))
	}
	recorded := len(keys)
	at := mvcc.Position{Revision: e.Revision, Sub: uint32(skipped)}
	for skipped < e.KeyCount && at.Revision == e.Revision && !page.full() {
		var err error
		at, err = view.Events([]byte{0}, nil, at, e.Revision, func(event *mvcc.Event) bool {
			if page.full() {
				return false
			}
			keys = append(keys, slices.Clone(event.Key))
			page.add(len(event.Key))
			return true
		})
		if errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return keys[:recorded], nil
		}
		if err != nil {
			return nil, err
		}
	}
	return keys, nil
}

func liveStory(view *state.View, l lease.Lease) *adminpb.LeaseStory {
	story := storyOf(view, l, view.ClockMicros)
	story.KeyCount = int64(view.Leases.KeyCount(l.ID))
	return story
}

func endedStory(view *state.View, e *lease.Ended) *adminpb.LeaseStory {
	story := storyOf(view, e.Lease, e.ClockMicros)
	story.Ended = actOf(view, e.End)
	story.Expired = e.Expired()
	story.KeyCount = e.KeyCount
	story.Keys = e.Keys
	story.Revision = e.Revision
	return story
}

func storyOf(view *state.View, l lease.Lease, clockMicros int64) *adminpb.LeaseStory {
	story := &adminpb.LeaseStory{Id: l.ID, TtlMicros: l.TTLMicros, LeftMicros: l.DeadlineMicros - clockMicros}
	if life := l.Life; life != nil {
		story.Granted = actOf(view, life.Granted())
		story.Renewed = actOf(view, lease.Act{UnixMillis: life.RenewedMillis, Member: life.RenewedMember})
		story.LeastMicros = life.LeastMicros
		story.LeastUnixMillis = life.LeastMillis
	}
	return story
}

func actOf(view *state.View, a lease.Act) *adminpb.LeaseAct {
	if a.UnixMillis == 0 {
		return nil
	}
	act := &adminpb.LeaseAct{UnixMillis: a.UnixMillis, MemberId: a.Member}
	if m, known := view.Cluster.Get(a.Member); known {
		act.MemberName = m.Name
	}
	if a.Client != "" {
		c := wire.DecodeClient(a.Client)
		act.Client = &adminpb.Identity{User: c.User, Certificate: c.Certificate, Address: c.Address, Agent: c.Agent}
	}
	return act
}
