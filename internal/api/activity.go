package api

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/accounts"
	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/wire"
)

// activityService serves the member's accounts.
type activityService struct {
	*API
	adminpb.UnsafeActivityServer
}

func (s activityService) Accounts(_ context.Context, r *adminpb.AccountsRequest) (*adminpb.AccountsResponse, error) {
	statement := s.accounts.Statement(time.Now(), time.Duration(r.WindowNanos))
	for _, w := range s.watches.list() {
		w.countWatchers(statement)
	}
	if r.CountLeases {
		countLeases(s.node.View().Leases, statement)
	}
	return statement.Proto(), nil
}

// countLeases puts each lease down to whoever granted it, and to its first key.
func countLeases(leases *lease.View, statement *accounts.Statement) {
	e := accounts.Entry{Method: shortName(pb.Lease_LeaseGrant_FullMethodName), Usage: accounts.Usage{Leases: 1}}
	for l := range leases.All() {
		e.Client = share.Identity{}
		if l.Life != nil {
			e.Client = share.Identity(wire.DecodeClient(l.Life.Granted().Client))
		}
		e.Key = nil
		for key := range leases.EachKey(l.ID) {
			e.Key = key
			break
		}
		statement.Add(&e)
	}
}

func (w *watchCall) countWatchers(statement *accounts.Statement) {
	w.grantsMu.Lock()
	defer w.grantsMu.Unlock()
	e := accounts.Entry{Client: w.identity, Method: w.method.shortName, Usage: accounts.Usage{Watchers: 1}}
	for _, g := range w.grants {
		e.Key = g.key
		statement.Add(&e)
	}
}

// openWatches holds the Watch streams that are open, so that their watchers can
// be counted. The zero value is ready for use.
type openWatches struct {
	mu    sync.Mutex
	calls map[*watchCall]bool
}

func (o *openWatches) add(w *watchCall) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.calls == nil {
		o.calls = map[*watchCall]bool{}
	}
	o.calls[w] = true
}

func (o *openWatches) remove(w *watchCall) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.calls, w)
}

func (o *openWatches) list() []*watchCall {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.calls))
}
