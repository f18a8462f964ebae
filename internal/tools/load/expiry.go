package load

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// Deadline says when a leased key is due to go, and when it went. The server
// starts a TTL at some moment between request and reply, so the true deadline
// lies between two times.
type Deadline struct {
	NotBefore, NotAfter time.Time
	// Seen is when a watcher first saw the deletion, and zero until then.
	Seen time.Time
}

// Deadlines follows leased keys until they go. The zero value is ready, and any
// goroutine may use it.
type Deadlines struct {
	mu   sync.Mutex
	keys map[string]Deadline
}

// Expect starts to follow a key.
func (d *Deadlines) Expect(key string, notBefore, notAfter time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.keys == nil {
		d.keys = map[string]Deadline{}
	}
	d.keys[key] = Deadline{NotBefore: notBefore, NotAfter: notAfter}
}

// Extend records a renewal. One that went unanswered may still have taken
// effect: it passes a zero notBefore.
func (d *Deadlines) Extend(key string, notBefore, notAfter time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	deadline, known := d.keys[key]
	if !known {
		return
	}
	deadline.NotAfter = notAfter
	if !notBefore.IsZero() {
		deadline.NotBefore = notBefore
	}
	d.keys[key] = deadline
}

// Forget stops following a key.
func (d *Deadlines) Forget(key string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.keys, key)
}

// Saw records a deletion, and returns how late it certainly is.
func (d *Deadlines) Saw(key string, now time.Time) (late time.Duration, known bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	deadline, known := d.keys[key]
	if !known {
		return 0, false
	}
	if deadline.Seen.IsZero() {
		deadline.Seen = now
		d.keys[key] = deadline
	}
	return max(now.Sub(deadline.NotAfter), 0), true
}

// LastDue returns the latest deadline among the keys that remain, or false if none does.
func (d *Deadlines) LastDue() (due time.Time, remain bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, deadline := range d.keys {
		if deadline.Seen.IsZero() && deadline.NotAfter.After(due) {
			due = deadline.NotAfter
		}
	}
	return due, !due.IsZero()
}

// Wait returns when every key has gone or is overdue by patience, or when ctx ends.
func (d *Deadlines) Wait(ctx context.Context, patience time.Duration) {
	for {
		due, remain := d.LastDue()
		if !remain || time.Since(due) >= patience || Sleep(ctx, 50*time.Millisecond) != nil {
			return
		}
	}
}

// Take returns every key's deadline, and forgets them all.
func (d *Deadlines) Take() []Deadline {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := slices.Collect(maps.Values(d.keys))
	d.keys = nil
	return all
}

// Lease is a granted lease, and the one key that it is to hold.
type Lease struct {
	ID  int64
	Key string
	TTL time.Duration
}

// Attach puts the key on a lease that has just been granted, and expects it to
// go. The grant's request left at the time sent.
func (d *Deadlines) Attach(ctx context.Context, conn *grpc.ClientConn, lease Lease, sent time.Time) error {
	d.Expect(lease.Key, sent.Add(lease.TTL), time.Now().Add(lease.TTL))
	_, err := pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte(lease.Key), Value: []byte("v"), Lease: lease.ID})
	if err != nil {
		d.Forget(lease.Key)
		return fmt.Errorf("put: %w", rpctypes.Error(err))
	}
	return nil
}

// Renew tries once to renew a lease, and moves its key's deadline to match. It
// returns false if the server says that the lease is gone. Only the timeout
// abandons the attempt, since the server may still apply it.
func (d *Deadlines) Renew(ctx context.Context, conn *grpc.ClientConn, lease Lease, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	sent := time.Now()
	ttl, err := keepAlive(ctx, conn, lease.ID)
	switch {
	case err != nil:
		d.Extend(lease.Key, time.Time{}, time.Now().Add(lease.TTL))
	case ttl <= 0:
		return false
	default:
		d.Extend(lease.Key, sent.Add(ttl), time.Now().Add(ttl))
	}
	return true
}

func keepAlive(ctx context.Context, conn *grpc.ClientConn, id int64) (time.Duration, error) {
	stream, err := pb.NewLeaseClient(conn).LeaseKeepAlive(ctx)
	if err != nil {
		return 0, err
	}
	if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: id}); err != nil {
		return 0, err
	}
	resp, err := stream.Recv()
	return time.Duration(resp.GetTTL()) * time.Second, err
}

// Deletions is a watch of the deletions under a prefix. It is the Go client's,
// so it resumes by itself after a fault.
type Deletions struct {
	responses clientv3.WatchChan
	cancel    context.CancelFunc
}

// WatchDeletions returns once the server has confirmed the watch, which must
// take less than timeout. The watch lasts until ctx ends.
func WatchDeletions(ctx context.Context, client *clientv3.Client, prefix string, timeout time.Duration) (*Deletions, error) {
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(timeout, cancel)
	responses := client.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithCreatedNotify())
	created := <-responses
	if !timer.Stop() {
		return nil, context.DeadlineExceeded
	}
	if err := errors.Join(created.Err(), ctx.Err()); err != nil {
		cancel()
		return nil, err
	}
	return &Deletions{responses: responses, cancel: cancel}, nil
}

// Each calls saw for every deletion until the watch ends, and returns the
// server's reason if it gave one.
func (d *Deletions) Each(saw func(key string, at time.Time)) error {
	defer d.cancel()
	for resp := range d.responses {
		now := time.Now()
		for _, event := range resp.Events {
			saw(string(event.Kv.Key), now)
		}
		if err := resp.Err(); err != nil {
			return err
		}
	}
	return nil
}
