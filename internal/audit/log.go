// Package audit writes a member's audit log: one line of JSON for each thing
// that removes data, changes who may do what, or was refused permission.
//
// No line holds a value or a password. Recording never waits for the disk: lines
// wait in a bounded queue, and those that do not fit are counted, and their
// number is written where they would have been. A nil *Log records nothing.
package audit

import (
	"bytes"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// queueBytes bounds the lines that wait, besides those being written.
	queueBytes = 8 << 20
	// writeBytes is the size of one write, which must fit the smallest file that rotates.
	writeBytes = 64 << 10
	// The writer rests between batches, so that many lines share a system call.
	writeInterval = 50 * time.Millisecond
	retryInterval = time.Second
	// closePatience is how long a member that stops waits for the log's disk.
	closePatience = 2 * time.Second
)

// Options configures a Log.
type Options struct {
	// Member is the name that each line bears.
	Member string
	// Puts asks for puts to be recorded too.
	Puts bool
	// Logger is told when the file cannot be written.
	Logger *slog.Logger
	// Metrics receives the package's series. Nil exports none.
	Metrics prometheus.Registerer
}

// Log is an audit log. It is safe for concurrent use.
type Log struct {
	opts   Options
	ending []byte

	// These three belong to the writer.
	file  io.WriteCloser
	text  []byte
	clock clock

	mu    sync.Mutex
	queue batch
	// dropped counts the lines that were dropped after those in the queue.
	dropped int64

	filled        wake.Signal
	closing, done chan struct{}

	written, drops, failures prometheus.Counter
}

// Start returns a log that writes to file, and closes it when it is closed.
func Start(file io.WriteCloser, o Options) *Log {
	l := &Log{opts: o, ending: lineEnding(o.Member), file: file, filled: wake.NewSignal(), closing: make(chan struct{}), done: make(chan struct{})}
	metrics := promauto.With(o.Metrics)
	counter := func(name, help string) prometheus.Counter {
		return metrics.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	l.written = counter("tenure_audit_lines_written_total", "Lines written to the audit log.")
	l.drops = counter("tenure_audit_lines_dropped_total", "Lines of the audit log that were dropped, because its disk was slow or full.")
	l.failures = counter("tenure_audit_write_failures_total", "Writes to the audit log that failed, and will be tried again.")
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_audit_queue_bytes", Help: "Size of the lines that wait for the audit log's disk.",
	}, func() float64 {
		l.mu.Lock()
		defer l.mu.Unlock()
		return float64(l.queue.bytes)
	})
	go l.run()
	return l
}

// Record queues or drops an event, and gives it the time if it has none. It keeps neither key.
func (l *Log) Record(e *Event) {
	if l == nil {
		return
	}
	if e.time.IsZero() {
		e.time = time.Now()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue.events) == 0 {
		l.filled.Raise()
	}
	// After one drop all are dropped until the queue is taken, so the gap is in one place.
	if l.dropped > 0 || !l.queue.add(e) {
		l.dropped++
		l.drops.Inc()
	}
}

// Close writes what is queued, unless the disk does not take it in time. The
// writer is then left behind, since a write that hangs cannot be interrupted.
func (l *Log) Close() {
	close(l.closing)
	select {
	case <-l.done:
	case <-time.After(closePatience):
		l.opts.Logger.Warn("the audit log's last lines are lost, because its disk does not answer")
	}
}

func (l *Log) run() {
	defer close(l.done)
	var taken batch
	for last := false; !last; {
		select {
		case <-l.filled:
		case <-l.closing:
		}
		last = !l.rest(writeInterval)
		taken = l.take(taken)
		if unwritten, err := l.writeEvents(taken.events); err != nil {
			l.opts.Logger.Warn("the audit log's last lines are lost", "lines", unwritten+len(l.take(batch{}).events), "error", err)
			last = true
		}
		taken = taken.emptied()
	}
	if err := l.file.Close(); err != nil {
		l.opts.Logger.Warn("the audit log could not be closed", "error", err)
	}
}

// rest waits for a while, and reports whether the log is still open.
func (l *Log) rest(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-l.closing:
		return false
	}
}

// take swaps the queue for an empty one, and adds a note of any drops.
func (l *Log) take(empty batch) batch {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken := l.queue
	if l.dropped > 0 {
		taken.events = append(taken.events, Event{Kind: "dropped", Automatic: true, Count: l.dropped, time: time.Now()})
	}
	l.queue = empty
	l.dropped = 0
	return taken
}

// writeEvents writes whole lines at a time, so that no rotation splits one.
func (l *Log) writeEvents(events []Event) (unwritten int, err error) {
	for len(events) > 0 {
		l.text = l.text[:0]
		for len(events) > 0 && len(l.text) < writeBytes {
			l.text = events[0].appendLine(l.text, &l.clock, l.ending)
			events = events[1:]
		}
		if rest, err := l.write(l.text); err != nil {
			return lines(rest) + len(events), err
		}
	}
	return 0, nil
}

// write goes on from where a write failed, and gives up only when the log is closed.
func (l *Log) write(text []byte) (unwritten []byte, err error) {
	failing := false
	open := true
	for len(text) > 0 {
		n, err := l.file.Write(text)
		l.written.Add(float64(lines(text[:n])))
		text = text[n:]
		if err == nil {
			continue
		}
		l.failures.Inc()
		if !open {
			return text, err
		}
		if !failing {
			l.opts.Logger.Warn("the audit log cannot be written; its lines wait, and are dropped when too many do", "error", err)
		}
		failing = true
		open = l.rest(retryInterval)
	}
	if failing {
		l.opts.Logger.Info("the audit log can be written again")
	}
	return nil, nil
}

func lines(text []byte) int { return bytes.Count(text, []byte{'\n'}) }
