package feed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/wake"
)

// The pause before connecting again doubles between these while attempts fail at once.
const (
	shortestPause = 50 * time.Millisecond
	longestPause  = time.Second
)

// Feed is the changes of a source after some position. One goroutine at a time
// may call Next, and any may call the other methods.
type Feed struct {
	source *Source
	spool  *spool
	stop   context.CancelFunc
	done   chan struct{}

	// These belong to the reader.
	after   int64 // Revisions up to this one are in the snapshot.
	pending []byte
	// pendingBytes is the length of pending, for other goroutines.
	pendingBytes atomic.Int64

	clusterID uint64
	// spooled is the last revision in the spool, and digest is that revision's.
	// Only the watch changes them.
	spooled  atomic.Int64
	digest   uint64
	advanced wake.Broadcast

	// marked holds the leases and the compaction point of the last mark. Marks
	// begin when begun is closed, and from then on only they use it.
	marked    Position
	unchecked []int64 // The leases that recheck has yet to reach in this round.
	begun     chan struct{}
	serial    atomic.Uint64
	requested wake.Signal
}

// open starts to spool the revisions after a position.
func (s *Source) open(from Position) (*Feed, error) {
	file, err := CreateUnnamed(s.options.Dir)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	f := &Feed{
		source:    s,
		spool:     &spool{file: file, limit: s.options.SpoolBytes},
		stop:      stop,
		done:      make(chan struct{}),
		clusterID: from.ClusterID,
		digest:    from.Digest,
		begun:     make(chan struct{}),
		requested: wake.NewSignal(),
	}
	f.spooled.Store(max(from.Revision, 1))
	go func() {
		defer close(f.done)
		f.spool.end(f.run(ctx))
	}()
	return f, nil
}

// begin says where the reader is, which may be past where the feed was opened.
func (f *Feed) begin(at Position) {
	f.after = at.Revision
	f.marked = at
	f.marked.Leases = maps.Clone(at.Leases)
	close(f.begun)
}

// Next waits for the next update. It fails only if ctx ends, which loses
// nothing, or once it has delivered all that came before ErrCompacted,
// ErrDiverged, ErrDenied or a failure of the spool's disk.
func (f *Feed) Next(ctx context.Context) (Update, error) {
	defer func() { f.pendingBytes.Store(int64(len(f.pending))) }()
	for {
		u, rest, err := CutUpdate(f.pending)
		f.pending = rest
		if errors.Is(err, io.ErrUnexpectedEOF) {
			f.pending, err = f.spool.appendTo(ctx, f.pending)
		} else if err == nil && (u.Mark != nil || u.Revision.Number > f.after) {
			return u, nil
		}
		if err != nil {
			return Update{}, err
		}
	}
}

// Backlog returns how many bytes have come from the source and are yet to be taken.
func (f *Feed) Backlog() int64 { return f.spool.unread() + f.pendingBytes.Load() }

// RequestMark asks for a mark without waiting for the interval. Every mark with
// at least the returned Serial begins after the call.
func (f *Feed) RequestMark() uint64 {
	serial := f.serial.Load() + 1
	f.requested.Raise()
	return serial
}

// Close stops the feed, and discards what it holds.
func (f *Feed) Close() {
	f.stop()
	<-f.done
	_ = f.spool.file.Close() // Nobody will read it.
}

// run follows one member after another, until none could do better.
func (f *Feed) run(ctx context.Context) error {
	pause := shortestPause
	for {
		began := time.Now()
		err := f.follow(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		for _, final := range []error{ErrCompacted, ErrDiverged, ErrDenied, errSpool} {
			if errors.Is(err, final) {
				return err
			}
		}
		f.source.options.Logger.Warn("cannot read from the source, and will try again", "error", err)
		pause = min(2*pause, longestPause)
		if time.Since(began) > longestPause {
			pause = shortestPause
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// follow spools revisions and marks from one member, until either fails. The
// marks' reads are also what notices a member that is silent or cut off.
func (f *Feed) follow(ctx context.Context) error {
	m, err := f.source.connect(ctx)
	if err != nil {
		return err
	}
	defer m.close()
	if err := f.checkHeader(m.greeting, f.spooled.Load()); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return f.spoolRevisions(ctx, m) })
	group.Go(func() error { return f.spoolMarks(ctx, m) })
	return m.blame(group.Wait())
}

// checkHeader checks the answer to a linearizable read that began after a revision was seen.
func (f *Feed) checkHeader(header *pb.ResponseHeader, seen int64) error {
	if f.clusterID != 0 && header.GetClusterId() != f.clusterID {
		return fmt.Errorf("%w: its cluster ID is %x, and was %x", ErrDiverged, header.GetClusterId(), f.clusterID)
	}
	if header.GetRevision() < seen {
		return fmt.Errorf("%w: it is at revision %d, and was at %d", ErrDiverged, header.GetRevision(), seen)
	}
	return nil
}
