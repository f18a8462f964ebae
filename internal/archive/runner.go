package archive

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path"
	"time"

	"filippo.io/age"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/wake"
)

// These are in units of the interval, which is normally a second.
const (
	// heartbeatIntervals is the longest time between segments while the source answers.
	heartbeatIntervals = 3
	// takeoverIntervals is how long a runner that stands by lets pass with no new segment.
	takeoverIntervals = 10
	// complaintIntervals is the time between log lines about a lasting failure.
	complaintIntervals = 30
)

// RunOptions configures Run.
type RunOptions struct {
	Source feed.Options
	Target target.Target
	// Recipients can decrypt the backup. With none, it is not encrypted.
	Recipients []age.Recipient
	// Retention is how far back every point stays restorable. Zero means for ever.
	Retention time.Duration
	// BaseInterval is the time between bases.
	BaseInterval time.Duration
	// HashInterval is the time between the hashes that Verify compares, and one
	// also follows each base. Zero means that the source is asked for none.
	HashInterval time.Duration
	// Metrics may be nil.
	Metrics prometheus.Registerer
}

// errReplaced means that another runner created the next segment first.
var errReplaced = errors.New("another runner is writing")

type runner struct {
	RunOptions
	source   *feed.Source
	interval time.Duration
	log      *slog.Logger
	metrics  *metrics
	// recipients is the fingerprint of Recipients.
	recipients string
	// clusterID is the source's, when it was last asked.
	clusterID uint64
}

// Run backs up a source until ctx ends, and then stores what it has and returns
// nil. It fails if the target is unusable at the start, the source refuses its
// credentials, another cluster is being backed up to the same target, or it would
// turn encryption off. It waits out all else. The source's Interval and Logger must be set.
func Run(ctx context.Context, o RunOptions) error {
	r := &runner{
		RunOptions: o,
		source:     feed.NewSource(o.Source),
		interval:   o.Source.Interval,
		log:        o.Source.Logger,
		metrics:    newMetrics(o.Metrics),
		recipients: fingerprint(o.Recipients),
	}
	err := r.run(ctx)
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (r *runner) run(ctx context.Context) error {
	if err := r.checkTarget(ctx); err != nil {
		return err
	}
	catalog, err := r.list(ctx)
	if err != nil {
		return err
	}
	if catalog.last != nil && catalog.last.encoding == encrypted && len(r.Recipients) == 0 {
		return fmt.Errorf("the backup in %s is encrypted, and this runner would add to it in the clear: give --recipients-file, or another target", r.Target)
	}
	// A runner that stands by should learn of a wrong password before it is needed.
	if _, err := r.sourceHead(ctx); err != nil {
		return err
	}
	// A mistake about the last segment's age, through another machine's clock, only
	// makes two runners race for the next.
	busy := catalog.last != nil && !catalog.last.Stopped && time.Since(catalog.last.Marked) < takeoverIntervals*catalog.last.Interval
	for {
		if busy {
			catalog, err = r.standBy(ctx, catalog.segments.head())
			if err != nil {
				return err
			}
		}
		if err := r.write(ctx, catalog); !errors.Is(err, errReplaced) {
			return err
		}
		busy = true
	}
}

// checkTarget applies the retention to a target that fails its check, because a
// full one would otherwise stay full however short the retention was made.
func (r *runner) checkTarget(ctx context.Context) error {
	refusal := target.Check(ctx, r.Target)
	if refusal == nil {
		return nil
	}
	catalog, err := r.list(ctx)
	if err != nil || len(catalog.Spans) == 0 {
		return refusal
	}
	_, _ = catalog.expire(ctx, r.Target, r.cutoff()) // The second check tells whether it has helped.
	if err := target.Check(ctx, r.Target); err != nil {
		return fmt.Errorf("%w; the newest good point is %s", err, r.metrics.describeNewest())
	}
	return nil
}

// list reads the catalog, and takes the newest point from it.
func (r *runner) list(ctx context.Context) (*Catalog, error) {
	catalog, err := List(ctx, r.Target)
	if err == nil && len(catalog.Spans) > 0 {
		r.metrics.newest.Store(&catalog.Spans[len(catalog.Spans)-1].To)
	}
	return catalog, err
}

func (r *runner) sourceHead(ctx context.Context) (head feed.Position, err error) {
	err = r.retry(ctx, "reach the source", func() (err error) {
		head, err = r.source.Head(ctx)
		return err
	})
	r.clusterID = head.ClusterID
	return head, err
}

// standBy waits until the writer has stopped or fallen silent.
func (r *runner) standBy(ctx context.Context, head uint64) (catalog *Catalog, err error) {
	r.log.Info("standing by, because another runner has written recently")
	interval := r.interval
	for moved := time.Now(); time.Since(moved) < takeoverIntervals*interval; {
		var last *segment
		err := r.retry(ctx, "read the target", func() (err error) {
			last, err = r.lastSegment(ctx, head)
			return err
		})
		if err != nil {
			return nil, err
		}
		if last == nil || last.Stopped {
			break
		}
		if last.Number > head {
			if err := r.checkSameCluster(ctx, last.ClusterID); err != nil {
				return nil, err
			}
			head = last.Number
			moved = time.Now()
		}
		interval = last.Interval
		r.metrics.observe(last.segmentHeader)
		if err := wake.Sleep(ctx, 2*interval); err != nil {
			return nil, err
		}
	}
	err = r.retry(ctx, "read the target", func() (err error) {
		catalog, err = r.list(ctx)
		return err
	})
	return catalog, err
}

// checkSameCluster keeps a runner from standing by for ever, with healthy
// metrics, while its own cluster has no backup.
func (r *runner) checkSameCluster(ctx context.Context, written uint64) error {
	if written == r.clusterID {
		return nil
	}
	// The source may have been restored since it was last asked.
	if _, err := r.sourceHead(ctx); err != nil || written == r.clusterID {
		return err
	}
	return fmt.Errorf("another runner is backing up cluster %x to %s, and this one's source is cluster %x: give each cluster a target of its own",
		written, r.Target, r.clusterID)
}

// lastSegment returns the newest segment from a number on, or nil if that is missing or damaged.
func (r *runner) lastSegment(ctx context.Context, from uint64) (*segment, error) {
	files, err := listNumbered(ctx, r.Target, segmentsFolder, from)
	if err != nil || len(files) == 0 {
		return nil, err
	}
	file := files[len(files)-1]
	data, err := r.Target.Read(ctx, file.name)
	if err != nil {
		return nil, err
	}
	segments, err := parseSegments(file, data)
	if errors.Is(err, ErrDamaged) {
		return nil, nil //nolint:nilnil // The writer's state is unknown, which is not a failure to read.
	}
	if err != nil {
		return nil, err
	}
	return &segments[len(segments)-1], nil
}

// write goes on from the catalog's last segment, and begins a new span whenever the feed is lost.
func (r *runner) write(ctx context.Context, catalog *Catalog) error {
	defer r.metrics.writing.Set(0)
	at := segmentHeader{Timeline: 1}
	var sum string
	if catalog.last != nil {
		at = catalog.last.segmentHeader
		sum = catalog.last.sum
	}
	var lost error
	if head := catalog.segments.head(); at.Number != head {
		lost = fmt.Errorf("segment %d was damaged", head)
		at.Number = head
		// With that segment went the means to tell whether the history is the same.
		at.Timeline++
	}
	base := catalog.currentBase()
	for {
		if lost != nil || at.Number == 0 {
			var err error
			at, err = r.beginSpan(ctx, at, lost)
			if err != nil {
				return err
			}
			base = nil
		}
		w := newWriter(r, at, sum, base)
		lost = w.run(ctx)
		if !errors.Is(lost, feed.ErrCompacted) && !errors.Is(lost, feed.ErrDiverged) {
			return lost
		}
		at = w.stored
		sum = w.storedSum
	}
}

// beginSpan returns what stands for the header before a span's first segment.
func (r *runner) beginSpan(ctx context.Context, after segmentHeader, lost error) (segmentHeader, error) {
	head, err := r.sourceHead(ctx)
	at := segmentHeader{Number: after.Number, Span: after.Number + 1, Timeline: after.Timeline, ClusterID: head.ClusterID, Revision: head.Revision}
	if err != nil || lost == nil {
		return at, err
	}
	at.Gap = lost.Error()
	if errors.Is(lost, feed.ErrDiverged) {
		at.Timeline++
	}
	r.metrics.gaps.Inc()
	r.log.Warn("the backup has a gap, and goes on from a new base", "cause", lost, "timeline", at.Timeline)
	return at, nil
}

// create stores a file, however long that takes. It fails with errReplaced if another runner has taken the name.
func (r *runner) create(ctx context.Context, name string, data []byte) error {
	err := r.retry(ctx, "write to the target", func() error {
		err := r.Target.Create(ctx, name, data)
		if !errors.Is(err, fs.ErrExist) {
			return err
		}
		// An earlier attempt may have succeeded and lost its answer.
		existing, err := r.Target.Read(ctx, name)
		if err == nil && !bytes.Equal(existing, data) {
			return errReplaced
		}
		return err
	})
	if err == nil {
		r.metrics.stored.WithLabelValues(path.Dir(name)).Add(float64(len(data)))
	}
	return err
}

// retry calls try each interval, until it succeeds or fails in a way that waiting cannot mend.
func (r *runner) retry(ctx context.Context, what string, try func() error) error {
	for failures := 0; ; failures++ {
		err := try()
		if err == nil && failures > 0 {
			r.log.Info("can " + what + " again")
		}
		if err == nil || ctx.Err() != nil || errors.Is(err, errReplaced) || errors.Is(err, feed.ErrDenied) || errors.Is(err, ErrNewerFormat) {
			return err
		}
		r.metrics.failures.Inc()
		if failures%complaintIntervals == 0 {
			r.log.Error("cannot "+what+", and will keep trying", "error", err, "newest-good-point", r.metrics.describeNewest())
		}
		if err := wake.Sleep(ctx, r.interval); err != nil {
			return err
		}
	}
}
