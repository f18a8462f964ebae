// Package rewind puts the keys under one prefix of a live cluster back as they
// once were, by ordinary writes at new revisions, which watchers see.
//
// It never overwrites a key that has changed since it looked. A rewind is not
// atomic, and one that is interrupted can be planned and applied again.
package rewind

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

const (
	// pageKeys is how many keys are read at a time.
	pageKeys = 500
	// writesAtOnce is how many transactions are in flight.
	writesAtOnce = 16
)

// Action is what a rewind does to a key.
type Action string

// The actions.
const (
	Create Action = "create"
	Update Action = "update"
	Delete Action = "delete"
)

// Outcome is how far a change has got.
type Outcome string

// The outcomes. All but the first two say why a key was left alone.
const (
	Planned    Outcome = "planned"
	Applied    Outcome = "applied"
	Leased     Outcome = "leased"
	LeaseEnded Outcome = "lease ended"
	Conflict   Outcome = "changed meanwhile"
)

// Change is what it takes to put one key back.
type Change struct {
	Key     []byte  `json:"key"`
	Action  Action  `json:"action"`
	Outcome Outcome `json:"outcome"`

	// seen is the key's last revision when it was looked at, or zero if it was absent.
	seen  int64
	value []byte
	lease int64
}

// Past visits each key that the prefix held at the point to go back to.
type Past func(ctx context.Context, visit func(*mvccpb.KeyValue)) error

// Rewinder rewinds one prefix.
type Rewinder struct {
	KV     clientv3.KV
	Prefix string
	// IncludeLeased also changes keys that have or had a lease. Those belong to
	// live sessions, such as locks, so by default they are left alone.
	IncludeLeased bool
	// Timeout bounds each request.
	Timeout time.Duration
}

// History is the past as the cluster itself has it.
func (r *Rewinder) History(revision int64) Past {
	return func(ctx context.Context, visit func(*mvccpb.KeyValue)) error {
		err := r.scan(ctx, revision, visit)
		switch {
		case errors.Is(err, rpctypes.ErrCompacted):
			return fmt.Errorf("the cluster has compacted revision %d: take it from a backup, with --from", revision)
		case errors.Is(err, rpctypes.ErrFutureRev):
			return fmt.Errorf("the cluster has not reached revision %d", revision)
		}
		return err
	}
}

// scan visits the prefix as of one revision. Zero means the newest.
func (r *Rewinder) scan(ctx context.Context, revision int64, visit func(*mvccpb.KeyValue)) error {
	end := clientv3.GetPrefixRangeEnd(r.Prefix)
	for from := r.Prefix; ; {
		request, cancel := context.WithTimeout(ctx, r.Timeout)
		page, err := r.KV.Get(request, from, clientv3.WithRange(end), clientv3.WithRev(revision), clientv3.WithLimit(pageKeys))
		cancel()
		if err != nil {
			return fmt.Errorf("read the cluster: %w", err)
		}
		for _, kv := range page.Kvs {
			visit(kv)
		}
		if !page.More {
			return nil
		}
		if revision == 0 {
			revision = page.Header.Revision
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
	}
}

// Plan compares the prefix with its past, and returns the differences in order
// of key. It holds every key in memory, and the old values that differ.
func (r *Rewinder) Plan(ctx context.Context, past Past) ([]Change, error) {
	type current struct {
		revision, lease int64
		digest          [sha256.Size]byte
	}
	now := map[string]current{}
	err := r.scan(ctx, 0, func(kv *mvccpb.KeyValue) {
		now[string(kv.Key)] = current{revision: kv.ModRevision, lease: kv.Lease, digest: sha256.Sum256(kv.Value)}
	})
	if err != nil {
		return nil, err
	}
	changes := []Change{}
	add := func(c Change, is current) {
		c.seen = is.revision
		c.Outcome = Planned
		if (c.lease != 0 || is.lease != 0) && !r.IncludeLeased {
			c.Outcome = Leased
		}
		changes = append(changes, c)
	}
	err = past(ctx, func(was *mvccpb.KeyValue) {
		is, exists := now[string(was.Key)]
		delete(now, string(was.Key))
		switch {
		case !exists:
			add(Change{Key: was.Key, Action: Create, value: was.Value, lease: was.Lease}, is)
		case is.digest != sha256.Sum256(was.Value) || is.lease != was.Lease:
			add(Change{Key: was.Key, Action: Update, value: was.Value, lease: was.Lease}, is)
		}
	})
	if err != nil {
		return nil, err
	}
	for key, is := range now {
		add(Change{Key: []byte(key), Action: Delete}, is)
	}
	slices.SortFunc(changes, func(a, b Change) int { return bytes.Compare(a.Key, b.Key) })
	return changes, nil
}

// Apply makes the planned changes, sets their outcomes, and tells progress how
// many it has got through. After an error, one that is still Planned may have been made.
//
// Each key has a transaction of its own, so one that has changed holds up no
// other. It also gets a revision of its own, as Kubernetes expects of an object.
func (r *Rewinder) Apply(ctx context.Context, changes []Change, progress func(done int)) error {
	group, writing := errgroup.WithContext(ctx)
	group.SetLimit(writesAtOnce)
	var mu sync.Mutex
	var done int
	for i := range changes {
		if changes[i].Outcome != Planned || writing.Err() != nil {
			continue
		}
		group.Go(func() error {
			if err := r.apply(writing, &changes[i]); err != nil {
				return fmt.Errorf("%s %q: %w", changes[i].Action, changes[i].Key, err)
			}
			mu.Lock()
			defer mu.Unlock()
			done++
			progress(done)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

func (r *Rewinder) apply(ctx context.Context, c *Change) error {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	key := string(c.Key)
	write := clientv3.OpDelete(key)
	if c.Action != Delete {
		write = clientv3.OpPut(key, string(c.value), clientv3.WithLease(clientv3.LeaseID(c.lease)))
	}
	response, err := r.KV.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", c.seen)).Then(write).Commit()
	switch {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		c.Outcome = LeaseEnded
	case err != nil:
		return err
	case response.Succeeded:
		c.Outcome = Applied
	default:
		c.Outcome = Conflict
	}
	return nil
}
